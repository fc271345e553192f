"""Images, with SGLang's CPU build and with a real model."""

import pytest

from e2e import sight
from e2e.conformance import Bench
from tests.quick_sglang import forking_python
from tests.seeing import make_seeing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bench():
    with forking_python() as python:
        yield Bench("cpu", "float32", 1e-3, python)


@pytest.fixture(scope="module")
def served(bench, tmp_path_factory):
    model = make_seeing(tmp_path_factory.mktemp("model"))
    with bench.server(model, tmp_path_factory.mktemp("server")) as url:
        yield model, url


@pytest.mark.usefixtures("no_warnings", "admin_key")
@pytest.mark.parametrize(
    ("transfer", "train", "rank"), [("disk", False, 0), ("disk", True, 4), ("broadcast", True, 0)], ids=str
)
async def test_sglang_sees_what_the_trainer_sees(bench, served, tmp_path, transfer, train, rank):
    model, url = served
    settings = bench.settings(model, {"urls": [url], "weight_transfer": transfer}, lr=3e-3, lora={"rank": rank})
    await sight.check_training(settings | {"vision": {"train": train}}, tmp_path, bench.tolerance)
