"""SGLang for simulated cards: its real CPU build, which answers to the flags of a CUDA server.

That build has no NCCL. So a broadcast is taken by `receiver.py`, on the server's simulated card, and handed over.
"""

import contextlib
import os
import shlex
import sys
import tempfile
from pathlib import Path

from e2e.simulated import is_simulated
from harness.engines.sglang.install import install

HERE = Path(__file__).parent


@contextlib.contextmanager
def engine_python(forking=None):
    """Yields an `engine.python`, which on real cards is $SGLANG_PYTHON. With `forking`, servers start sooner."""
    if not is_simulated():
        yield os.environ.get("SGLANG_PYTHON")
        return
    with tempfile.TemporaryDirectory() as folder, forking(HERE) if forking else contextlib.nullcontext() as forked:
        paths = ":".join(map(str, (HERE.parent / "site", HERE.parents[2])))
        start = ["env", f"PYTHONPATH={paths}", sys.executable, "-m", f"{__name__}.start", forked or install("cpu")]
        stand_in = Path(folder, "python")
        stand_in.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, start))} "$@"\n')
        stand_in.chmod(0o700)
        yield str(stand_in)
