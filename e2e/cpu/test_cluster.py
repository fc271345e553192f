"""What goes wrong on a real Ray cluster."""

import asyncio
import contextlib
import shutil
import signal
from collections import Counter

import psutil
import pytest

from harness import read_rollouts
from harness.testing import ScriptedServer
from tests.helpers.forking import Forked, finished, start_harness
from tests.helpers.support import ADMIN_KEY, ANY_GAP, wait_until, write_recipe
from tests.helpers.training import assert_resumes_as_unbroken, saved
from tests.helpers.unruly import Culprits, served, unruly

pytestmark = pytest.mark.long

CPUS = {"gpus_per_server": 0, "gpus_per_rank": 0}


@pytest.fixture
def plain(scripted, tmp_path):
    """With no environment."""
    return scripted | {
        "env": [],
        "rollout_function_path": "plain_rollouts.made_up",
        "custom": {"marker": tmp_path / "m"},
    }


def start(command, folder, settings, **variables):
    return start_harness(command, write_recipe(folder, settings), "--output-dir", folder / "run", **variables)


def test_a_worker_that_rays_memory_monitor_kills_is_replaced(plain, tmp_path):
    """It goes by the whole machine's memory, so no other test may run beside it."""
    memory = psutil.virtual_memory()
    threshold = (memory.total - memory.available + 2**31) / memory.total
    settings = {"cluster": CPUS, "rollout_function_path": "plain_rollouts.eats_memory_once", "eval": {"n_tasks": 1}}
    done = finished(start("eval", tmp_path, plain | settings, RAY_memory_usage_threshold=str(threshold)))
    assert "worker died" in done.stderr
    assert [sample.fate for sample in read_rollouts(tmp_path / "run")] == ["evaluated"] * 8


def test_on_ray_too_only_the_guilty_fail_and_a_lost_actor_costs_nothing(tiny_model, tmp_path):
    script = Culprits("segfault", "power")
    lost = []

    def reply(prompt, seed):
        if "Task 7" in prompt and not lost:
            family = psutil.Process(process.pid).children(recursive=True)
            lost.append(next(each for each in family if "HostActor" in each.name() and each.children()))
            lost[0].kill()
        return script(prompt, seed)

    with served(tiny_model, reply) as settings:
        settings |= {"env": unruly(), "cluster": CPUS | {"rollout_workers": 2}, "worker_freeze_timeout_s": 2}
        process = start("eval", tmp_path, settings | {"max_in_flight": 16})
        assert "lost with its Ray actor" in finished(process).stderr
    samples = list(read_rollouts(tmp_path / "run"))
    assert [sample.cause for sample in samples if sample.fate == "failed"] == ["worker", "frozen"]
    assert sum(sample.reward >= 1 for sample in samples if sample.fate == "evaluated") == 62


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
        if any(count == 2 for count in rank.trainer.optimizer.steps.values()):
            raise torch.OutOfMemoryError

    def watch(layer, inputs, output):
        output.register_hook(exhaust)

    if rank.trainer.mesh.rank == 1:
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


@pytest.fixture(scope="module")
def troubled(tiny_model, tmp_path_factory):
    """One run, in which a worker dies in step 2, and one of two ranks runs out of memory in step 3."""
    folder = tmp_path_factory.mktemp("troubled")
    with ScriptedServer(tiny_model, lambda prompt, seed: str(seed % 1000), admin_key=ADMIN_KEY) as server:
        settings = {
            "model": tiny_model,
            "steps": 3,
            "trainer": {"lr": 1e-3, **ANY_GAP},
            "engine": {"urls": [server.url]},
            "rollout_function_path": "plain_rollouts.dies_once",
            "custom": {"marker": folder / "died"},
        }
        recipe = write_recipe(folder, settings | {"cluster": CPUS | {"rollout_workers": 2, "trainer_ranks": 2}})
        with Forked(train_with_a_short_rank, recipe, folder / "run", SGLANG_ADMIN_API_KEY=ADMIN_KEY) as process:
            assert process.wait() == 1, process.stderr
        yield folder, settings, process.stderr


def test_a_worker_that_dies_is_replaced_and_its_tasks_run_again(troubled):
    folder, _, said = troubled
    samples = list(read_rollouts(folder / "run"))
    # The first two, the replacement, and the one that the suspect had to itself.
    assert "worker died" in said and len({sample.metadata["pid"] for sample in samples}) == 4
    assert Counter(s.step for s in samples if s.fate in ("trained", "tied")) == {1: 16, 2: 16, 3: 16}


def test_a_rank_that_runs_out_of_memory_while_the_other_waits_costs_no_step(troubled, tmp_path, admin_key):
    folder, settings, said = troubled
    assert "ran out of GPU memory" in said.splitlines()[-1] and saved(folder) == ["step-2"]
    shutil.copytree(folder / "run", tmp_path / "run")
    assert_resumes_as_unbroken(tmp_path, settings | {"rollout_function_path": "plain_rollouts.sampled"}, atol=1e-5)
