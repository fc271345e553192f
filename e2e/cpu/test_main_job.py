import pytest

from tests.helpers.families import make_family
from tests.helpers.jobs import run_main_job

CLUSTER = {"rollout_workers": 2, "trainer_ranks": 2, "gpus_per_server": 0, "gpus_per_rank": 0}


def test_the_localhost_loop_on_a_running_server(tiny_model, sglang_url, admin_key, tmp_path):
    run_main_job({"model": tiny_model, "device": "cpu", "engine": {"urls": [sglang_url]}}, "localhost", tmp_path, 1e-3)


@pytest.mark.long
@pytest.mark.needs("bwrap")
def test_a_mixture_in_the_sandbox_loop_on_ray_with_two_workers_two_ranks_and_gloo_broadcast(tmp_path):
    model = make_family(tmp_path / "model", "Qwen3-MoE")
    recipe = {"model": model, "engine": {"type": "sglang"}, "trainer": {"routing_replay": True}, "cluster": CLUSTER}
    run_main_job(recipe, "sandbox", tmp_path, 1e-3)
    log = (tmp_path / "run/logs/sglang-0.log").read_text()
    assert "backend=gloo" in log and "from disk" not in log
