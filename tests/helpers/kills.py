"""A run that is killed during evals and checkpoints in the background, beside an unbroken one."""

import contextlib
import signal
import time

import torch

from harness import read_rollouts
from harness.cli import main
from harness.store import folder as run_folder
from tests.helpers.engines import Server
from tests.helpers.forking import Forked, finished
from tests.helpers.support import ANY_GAP, metrics, untimed, wait_until, weights, write_recipe

STEPS = 9


def with_a_slow_disk(words):
    commit = run_folder.commit
    run_folder.commit = lambda *args: (time.sleep(1), commit(*args))
    return main(words)


class WeightedServer(Server):
    """What it says depends on its weights. It holds an eval's requests for as long as `holds` names their version."""

    holds = None

    def __init__(self, model):
        super().__init__(model, lambda _, seed: str(hash((seed, *max(self._sums.values()).encode())) % 1000))
        self.has_held = False
        self._fault = self._hang

    def _hang(self, request):
        if len(request["input_ids"]) > 300 and self._label.endswith(f"/{self.holds}"):
            self.has_held = True
            return "hang"


def check_kills_lose_nothing(settings, folder, servers):
    run, whole = folder / "broken", folder / "whole"

    def start(output_dir):
        return Forked(with_a_slow_disk, ["train", str(recipe), "--output-dir", str(output_dir), "--resume"])

    def has(step):
        return (run / f"checkpoints/step-{step}").exists()

    def has_trained(step):
        return any(line["step"] == step for line in metrics(run))

    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(WeightedServer(settings["model"])) for _ in range(servers)]
        held_out = {"taskset": {"salt": "held out", "prompt_bytes": [300]}, "turns": (2, 2)}
        settings = settings | {"env": {"taskset": {"id": "waiting-env"}}, "steps": STEPS, "checkpoint_interval": 1}
        settings |= {"engine": {"urls": [each.url for each in started]}, "trainer": {"lr": 1e-3, **ANY_GAP}}
        recipe = write_recipe(folder, settings | {"eval": {"interval": 3, "n_tasks": 2, "envs": [held_out]}})
        finished(start(whole))
        beyond = servers > 1  # With a server to itself, an eval is overtaken.
        moments = [
            (signal.SIGKILL, None, lambda: (run / "checkpoints/.partial-step-2").exists()),
            (signal.SIGKILL, 3, lambda: started[-1].has_held and has(3 + beyond)),
            (signal.SIGTERM, 6, lambda: started[-1].has_held and has_trained(6 + beyond)),
        ]
        for number, version, has_come in moments:
            started[-1].holds, started[-1].has_held = version, False
            with start(run) as process:
                wait_until(lambda: process.wait(0) is not None or has_come(), 300)  # noqa: B023
                assert process.wait(0) is None, process.stderr
                process.send_signal(number)
                assert process.wait(120) == (75 if number == signal.SIGTERM else -number), process.stderr
            assert version not in [line["step"] for line in metrics(run) if "time/eval" in line]
        started[-1].holds = None
        finished(start(run))
    assert list(read_rollouts(run)) == list(read_rollouts(whole))
    assert untimed(run) == untimed(whole) and len(untimed(run)) == STEPS + 1
    torch.testing.assert_close(*(weights(each / f"checkpoints/step-{STEPS}") for each in (run, whole)), atol=0, rtol=0)
    assert not list(run.rglob(".partial-*")) and not has(3)
