"""We wrap, subclass or mirror these parts of Verifiers. If one changes, read it again, then renew its digest."""

import hashlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

DIGESTS = json.loads(Path(__file__).with_name("patches.json").read_text())


def digest(name):
    return hashlib.sha256(inspect.getsource(pkgutil.resolve_name(f"verifiers.v1.{name}")).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", DIGESTS)
def test_verifiers_is_as_we_read_it(name):
    assert digest(name) == DIGESTS[name]
