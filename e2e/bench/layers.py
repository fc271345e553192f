"""Disk and time for the images of 50 tasks on one base, over those for one task."""

import asyncio
import random
import tempfile
import time
from pathlib import Path

from e2e.bench.common import apart
from e2e.bench.image import MB, build
from harness.config.load import load_config
from harness.jobs.images import pull_images
from harness.testing import stub_model
from loops.images.folders import disk_bytes, remove
from tests.helpers.harbor import write_task

DOCKERFILE = """FROM task-base
WORKDIR /app
COPY data .
RUN echo 'user{0}:*:1000:1000::/app:/bin/sh' >> /etc/passwd && gzip data
RUN echo {0} > /etc/task
"""
OWN_BYTES = 2**18


def prepare(folder, count):
    """As `harness images pull` does, with an empty cache."""
    tasks, cache = Path(folder, f"tasks-{count}"), Path(folder, f"cache-{count}")
    for number in range(count):
        write_task(tasks / str(number), files={"environment/Dockerfile": DOCKERFILE.format(number)})
        (tasks / f"{number}/environment/data").write_bytes(random.Random(number).randbytes(OWN_BYTES))
    sandbox = {"image_cache": cache, "images": {"task-base": f"oci:{folder}/oci"}}
    env = {"loop": "sandbox", "taskset": {"id": "harbor", "dataset": str(tasks)}, "sandbox": sandbox}
    args = load_config({"model": str(stub_model()), "env": env})
    began = time.monotonic()
    try:
        asyncio.run(pull_images(args))
        return {"tasks": count, "seconds": time.monotonic() - began, "mb": disk_bytes(cache) / MB}
    finally:
        remove(cache)


def compare(tiny):
    with tempfile.TemporaryDirectory() as folder:
        apart(build, f"{folder}/oci", 1 if tiny else 100)
        one, many = (apart(prepare, folder, count) for count in (1, 2 if tiny else 50))
    further_s = (many["seconds"] - one["seconds"]) / (many["tasks"] - 1)
    times = {"time_ratio": many["seconds"] / one["seconds"], "seconds_per_further_task": further_s}
    return {"ratio": many["mb"] / one["mb"], **times, "ours": many, "baseline": one}
