import tomllib
from pathlib import Path

import pytest

from e2e.simulated.sglang import engine_python
from tests.helpers.gpu import make_gpu_family
from tests.helpers.jobs import run_main_job
from tests.helpers.kills import check_kills_lose_nothing

pytestmark = pytest.mark.gpus(2)


@pytest.mark.silicon("it trains the real Qwen3-0.6B")
@pytest.mark.parametrize("loop", ["localhost", pytest.param("sandbox", marks=pytest.mark.needs("bwrap"))])
def test_the_2xh200_job(loop, tmp_path):
    recipe = tomllib.loads((Path(__file__).parents[2] / "recipes/2xh200.toml").read_text())
    run_main_job(recipe, loop, tmp_path, tolerance=5e-2)


@pytest.mark.gpus(3)
def test_a_mixture_on_two_ranks_with_routing_replay(tmp_path):
    """Shards loaded onto GPUs, FSDP over NCCL, and a broadcast beside it."""
    recipe = {
        "model": make_gpu_family(tmp_path / "model", "Qwen3-MoE"),
        "engine": {"type": "sglang", "weight_transfer": "broadcast"},
        "trainer": {"routing_replay": True},
        "cluster": {"trainer_ranks": 2},
    }
    with engine_python() as python:
        recipe["engine"] |= {"python": python} if python else {}
        run_main_job(recipe, "localhost", tmp_path, tolerance=5e-2, lr=1e-2)


def test_kills_during_an_eval_or_a_checkpoint_in_the_background_lose_nothing(tmp_path, admin_key):
    """Two ranks copy their shards from the cards, and write them over gloo while NCCL trains on."""
    settings = {"model": make_gpu_family(tmp_path / "model", "Qwen3"), "device": "cuda", "dtype": "float32"}
    check_kills_lose_nothing(settings | {"cluster": {"trainer_ranks": 2}}, tmp_path, servers=2)
