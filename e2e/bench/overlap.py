"""Wall time of the real training loop with `max_staleness` 4, against 0, and at 1, 2 and 4 against the ideal.

The trainer and the server are scripted.
"""

import asyncio
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from e2e.bench.common import apart, server_process
from e2e.bench.ideal import ideal_seconds
from harness.chat.format import chat_format
from harness.state import FATES
from harness.testing import ScriptedServer, stub_model
from harness.trainer.learner import Report
from tests.helpers.support import config, metrics, probe

SLOTS, STEP_SECONDS = 64, 0.4


def episode_seconds(prompt, number):
    return 0.25 * random.Random(f"{tuple(prompt)}{number % 8}").lognormvariate(0, 1)


class SlowServer(ScriptedServer):
    """A task's episodes take the same log-normal times in every run."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.slots, self.seen = asyncio.Semaphore(SLOTS), Counter()

    async def _queue(self, body):
        task = tuple(body["input_ids"])
        self.seen[task] += 1
        seconds = episode_seconds(task, self.seen[task])
        async with self.slots:
            await asyncio.sleep(seconds)


class SlowLearner:
    version, dtype = 0, "float32"

    async def step(self, batch):
        await asyncio.sleep(STEP_SECONDS)
        self.version += 1
        return Report(step=batch.step, metrics={"train/skipped": 0}, updated=True)

    async def save_model(self, folder, dtype, version):
        folder.mkdir(parents=True)
        save_file({"weight": np.zeros(1)}, folder / "model.safetensors")

    async def wait_to_update(self):
        pass

    async def stage(self):
        return False

    async def save(self, folder):
        pass


def reply(prompt, seed):
    return str(seed % 1000)


async def side(url, staleness, steps):
    from harness.jobs import services, setup
    from harness.jobs.train import run_training

    async def slow_learner(self, args):
        started.append(time.monotonic())
        return SlowLearner()

    started = []
    services.LocalServices.learner = slow_learner
    setup.check_trainable_model = lambda model: None
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "steps": steps,
            "rollout_batch_size": 8,
            "max_staleness": staleness,
            "output_dir": Path(folder),
        }
        await run_training(
            config(env=probe(taskset={"size": -1}), engine={"urls": [url], "verify_weights": False}, **settings)
        )
        seconds, lines = time.monotonic() - started[0], metrics(folder)
    fates = {fate: sum(line[f"fate/{fate}"] for line in lines) for fate in FATES}
    assert fates["trained"] == steps * 64 and max(line["rollout/staleness_max"] for line in lines) <= staleness
    prompts = (
        chat_format(config()).render_now([{"role": "user", "content": f"Task {i}"}], None) for i in range(steps * 8)
    )
    groups = [[episode_seconds(prompt, number) for number in range(1, 9)] for prompt in prompts]
    ideal = ideal_seconds(groups, per_step=8, staleness=staleness, slots=SLOTS, step_seconds=STEP_SECONDS)
    return {
        "seconds": seconds,
        "ideal_seconds": ideal,
        "share_of_ideal": ideal / seconds,
        "stale_or_cancelled": (fates["stale"] + fates["cancelled"]) / sum(fates.values()),
    }


def compare(tiny):
    with server_process(SlowServer, stub_model(), reply) as url:
        mine = apart(side, url, 4, 1 if tiny else 20)
        if tiny:
            return {"ours": mine}
        synchronous = apart(side, url, 0, 20)
        by_staleness = {1: apart(side, url, 1, 20), 2: apart(side, url, 2, 20), 4: mine}
    for case in by_staleness.values():
        case["ratio"] = synchronous["seconds"] / case["seconds"]
    return {"ratio": mine["ratio"], "ours": mine, "baseline": synchronous, "by_staleness": by_staleness}
