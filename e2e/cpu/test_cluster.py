"""What goes wrong on a real Ray cluster."""

import asyncio
import contextlib
import signal

import psutil
import pytest

from harness import read_rollouts
from harness.testing import ScriptedServer
from tests.forking import Forked, finished, start_harness
from tests.run.test_training import saved
from tests.run.test_ways_out import assert_resumes_as_unbroken
from tests.support import metrics, wait_until, write_recipe

CPUS = {"gpus_per_server": 0, "gpus_per_rank": 0}


@pytest.fixture
def plain(scripted, tmp_path):
    """With no environment, so that no worker waits for Verifiers to load."""
    return scripted | {
        "env": [],
        "rollout_function_path": "plain_rollouts.made_up",
        "custom": {"marker": tmp_path / "m"},
    }


def start(command, folder, settings, **variables):
    return start_harness(command, write_recipe(folder, settings), "--output-dir", folder / "run", **variables)


def test_a_worker_that_dies_is_replaced_and_its_tasks_run_again(plain, tmp_path):
    settings = {"cluster": CPUS | {"rollout_workers": 2}, "rollout_function_path": "plain_rollouts.dies_once"}
    assert "worker died" in finished(start("train", tmp_path, plain | settings)).stderr
    assert [line["fate/trained"] + line["fate/tied"] for line in metrics(tmp_path / "run")] == [16] * 3
    assert len({sample.metadata["pid"] for sample in read_rollouts(tmp_path / "run")}) == 3


@pytest.mark.long  # It goes by the whole machine's memory, so no other test may run beside it.
def test_a_worker_that_rays_memory_monitor_kills_is_replaced(plain, tmp_path):
    memory = psutil.virtual_memory()
    threshold = (memory.total - memory.available + 2**31) / memory.total
    settings = {"cluster": CPUS, "rollout_function_path": "plain_rollouts.eats_memory_once", "eval": {"n_tasks": 1}}
    done = finished(start("eval", tmp_path, plain | settings, RAY_memory_usage_threshold=str(threshold)))
    assert "worker died" in done.stderr
    assert [sample.fate for sample in read_rollouts(tmp_path / "run")] == ["evaluated"] * 8


def test_sigterm_while_the_cluster_starts_exits_75(plain, tmp_path):
    class Silent(ScriptedServer):
        asked = False

        async def _info(self, request):
            self.asked = True
            await asyncio.Event().wait()

    with (
        Silent(plain["model"], []) as server,
        start("train", tmp_path, plain | {"cluster": CPUS, "engine": {"urls": [server.url]}}) as process,
    ):
        wait_until(lambda: server.asked)  # Ray is up by now, and has set a SIGTERM handler of its own.
        rays = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        code = process.wait(60)
    for each in rays:  # Ray's two agents would spend a minute trying to report the exit.
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    assert code == 75


def run_out_of_memory_on_rank_1(rank):
    import torch

    def exhaust(gradient):
        if any(state["step"] == 2 for state in rank.trainer.optimizer.state.values()):
            raise torch.OutOfMemoryError

    def watch(layer, inputs, output):
        output.register_hook(exhaust)

    if rank.trainer.rank == 1:
        rank.trainer.model.model.layers[1].mlp.register_forward_hook(watch)


def train_with_a_short_rank(recipe, run):
    from harness.cli import main
    from harness.engines.sglang.engine import SGLangEngine

    adopt = SGLangEngine.adopt

    async def planting(self, learner):
        await learner._run(run_out_of_memory_on_rank_1)
        await adopt(self, learner)

    SGLangEngine.adopt = planting
    return main(["train", str(recipe), "--output-dir", str(run)])


def test_one_of_two_ranks_runs_out_of_memory_while_the_other_waits_for_it(plain, tmp_path):
    recipe = write_recipe(tmp_path, plain | {"cluster": CPUS | {"trainer_ranks": 2}})
    with Forked(train_with_a_short_rank, recipe, tmp_path / "run") as process:
        assert process.wait() == 1
    assert "ran out of GPU memory" in process.stderr.splitlines()[-1], process.stderr
    assert saved(tmp_path) == ["step-2"]
    assert_resumes_as_unbroken(tmp_path, plain, atol=1e-5)
