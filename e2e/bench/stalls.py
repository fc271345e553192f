"""The trainer's wait for slow evals and a slow disk, over the same run with both in the foreground.

The job and the trainer are real. The servers are scripted, and each step is padded to a known time.
"""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

from e2e.bench.common import apart, server_process
from harness.testing import ScriptedServer
from tests.helpers.support import ANY_GAP, config, make_tiny_model, metrics

STEPS, EVERY = 30, 6
STEP_S, EVAL_S, DISK_S = 0.5, 2.0, 2.0
"""An eval and a checkpoint each take as long as four steps."""


def reply(prompt, seed):
    return str(seed % 1000)


async def side(model, urls, in_background, steps):
    from harness.jobs.job import Job
    from harness.jobs.train import run_training
    from harness.store import folder as run_folder
    from harness.trainer.learner import Learner
    from harness.trainer.trainer import Trainer

    def slowly(work, seconds):
        return lambda *args: (time.sleep(seconds), work(*args))[1]

    Trainer.backward = slowly(Trainer.backward, STEP_S)
    run_folder.commit = slowly(run_folder.commit, DISK_S)
    if not in_background:
        Job._evaluates_in_the_background = False
        Learner.stage = lambda self: asyncio.sleep(0, False)
    # An eval's episodes call the model until their end, so its version must be served for all that time.
    held_out = {"taskset": {"salt": "held out"}, "turns": (5, 5), "wait_s": EVAL_S / 4}
    with tempfile.TemporaryDirectory() as folder:
        args = config(
            model=model,
            device="cpu",
            env={"taskset": {"id": "waiting-env"}, "turns": (2, 2), "wait_s": STEP_S / 2},
            eval={"interval": EVERY, "n_tasks": 4, "envs": [held_out]},
            engine={"urls": urls},
            trainer=ANY_GAP,
            steps=steps,
            max_staleness=2,
            checkpoint_interval=EVERY,
            output_dir=Path(folder),
        )
        started = time.monotonic()
        await run_training(args)
        seconds, lines = time.monotonic() - started, metrics(folder)
    assert [line["step"] for line in lines if "time/eval" in line] == [*range(0, steps, EVERY), steps]
    # Left out on both sides are the eval before the first step and the one after the last, which come once a run.
    waits = {name: sum(line.get(f"time/{name}", 0) for line in lines[2:-1]) for name in ("eval_wait", "checkpoint")}
    return {"waited_s": sum(waits.values()), **waits, "seconds": seconds}


def compare(tiny):
    global STEP_S, EVAL_S, DISK_S
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        model = make_tiny_model(Path(folder))
        urls = [servers.enter_context(server_process(ScriptedServer, model, reply)) for _ in range(2)]
        if tiny:
            STEP_S = EVAL_S = DISK_S = 0.0
            return {"ours": apart(side, model, urls, True, 1)}
        ours, foreground = (apart(side, model, urls, in_background, STEPS) for in_background in (True, False))
        on_one = apart(side, model, urls[:1], True, STEPS)
    return {
        "ratio": ours["waited_s"] / foreground["waited_s"],
        "ratio_with_one_server": on_one["waited_s"] / foreground["waited_s"],
        "ours": ours,
        "baseline": foreground,
        "with_one_server": on_one,
    }
