import psutil
import pytest

from e2e.job import run_main_job
from harness import read_rollouts
from tests.support import harness, metrics, write_recipe

CPUS = {"rollout_workers": 2, "gpus_per_server": 0, "gpus_per_rank": 0}


def servers_of(model):
    return [
        p
        for p in psutil.process_iter(["cmdline"])
        if model in (p.info["cmdline"] or ()) and "--model-path" in p.info["cmdline"]
    ]


def test_the_localhost_loop_on_a_server_that_the_harness_starts_and_stops(tiny_model, tmp_path):
    before = servers_of(tiny_model)
    run_main_job({"model": tiny_model, "device": "cpu", "engine": {"type": "sglang"}}, "localhost", tmp_path, 1e-3)
    assert servers_of(tiny_model) == before


@pytest.mark.needs("bwrap")
def test_the_sandbox_loop_on_ray_with_two_workers_two_ranks_and_gloo_broadcast(tiny_model, tmp_path):
    run_main_job(
        {"model": tiny_model, "engine": {"type": "sglang"}, "cluster": CPUS | {"trainer_ranks": 2}},
        "sandbox",
        tmp_path,
        1e-3,
    )
    log = (tmp_path / "run/logs/sglang-0.log").read_text()
    assert "backend=gloo" in log and "from disk" not in log


def test_a_worker_that_dies_is_replaced_and_its_tasks_run_again(scripted, tmp_path):
    settings = {
        "cluster": CPUS,
        "rollout_function_path": "plain_rollouts.KillsItsWorkerOnce",
        "custom": {"marker": tmp_path / "died"},
    }
    done = harness("train", write_recipe(tmp_path, scripted | settings), "--output-dir", tmp_path / "run")
    assert done.returncode == 0 and "worker died" in done.stderr, done.stderr
    assert [line["fate/trained"] + line["fate/tied"] for line in metrics(tmp_path / "run")] == [16] * 3
    assert len({sample.metadata["pid"] for sample in read_rollouts(tmp_path / "run")}) == 3
