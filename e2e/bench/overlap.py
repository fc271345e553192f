"""Wall time of the real training loop with `max_staleness` 4, against 0. The trainer and server are scripted."""

import asyncio
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from e2e.bench.common import apart, server_process
from harness.state import FATES
from harness.testing import ScriptedServer, stub_model
from harness.train.learner import Report
from tests.support import config, metrics, probe


class SlowServer(ScriptedServer):
    """64 slots. A task's episodes take the same log-normal times in every run."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.slots, self.seen = asyncio.Semaphore(64), Counter()

    async def _queue(self, body):
        task = tuple(body["input_ids"])
        self.seen[task] += 1
        seconds = 0.25 * random.Random(f"{task}{self.seen[task] % 8}").lognormvariate(0, 1)
        async with self.slots:
            await asyncio.sleep(seconds)


class SlowLearner:
    version, dtype = 0, "float32"

    async def step(self, batch):
        await asyncio.sleep(0.4)
        self.version += 1
        return Report(step=batch.step, metrics={"train/skipped": 0}, updated=True)

    async def save_model(self, folder, dtype, version):
        folder.mkdir(parents=True)
        save_file({"weight": np.zeros(1)}, folder / "model.safetensors")

    async def save(self, folder):
        pass


def reply(prompt, seed):
    return str(seed % 1000)


async def side(url, staleness, steps):
    from harness.jobs import services, setup
    from harness.jobs import train as training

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
        await training.train(
            config(env=probe(taskset={"size": -1}), engine={"urls": [url], "verify_weights": False}, **settings)
        )
        seconds, lines = time.monotonic() - started[0], metrics(folder)
    fates = {fate: sum(line[f"fate/{fate}"] for line in lines) for fate in FATES}
    assert fates["trained"] == steps * 64 and max(line["rollout/staleness_max"] for line in lines) <= staleness
    return {
        "seconds": seconds,
        "stale_or_cancelled": (fates["stale"] + fates["cancelled"]) / sum(fates.values()),
    }


def compare(tiny):
    with server_process(SlowServer, stub_model(), reply) as url:
        mine = apart(side, url, 4, 1 if tiny else 20)
        if tiny:
            return {"ours": mine}
        synchronous = apart(side, url, 0, 20)
    return {"ratio": synchronous["seconds"] / mine["seconds"], "ours": mine, "baseline": synchronous}
