"""CPU per rollout over a large image against one without, and the memory of 256 boxes that read one of its files."""

import asyncio
import functools
import statistics
import sysconfig
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import psutil

from e2e.bench.agents import APPEND, ours, script
from e2e.bench.common import apart, server_process, tool_tokenizer
from loops.images.folders import disk_bytes
from tests.helpers.images import layer, system_layer, write_image
from tests.helpers.stock import TwoWireServer
from tests.helpers.support import probe

MB = 2**20


def build(folder, megabytes):
    """The host's bash, cat and locale, so that commands do the same work, and then this environment's packages."""
    locale = {str(path)[1:]: path.read_bytes() for path in Path("/usr/lib/locale/C.utf8").rglob("*") if path.is_file()}
    packages = {}
    size = 0
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*")):
        if size < megabytes * MB and path.is_file():
            packages[f"opt{path}"] = path.read_bytes()
            size += path.stat().st_size
    largest = max(packages, key=lambda name: len(packages[name]))
    layers = system_layer("bash", "cat"), layer(locale), layer(packages)
    write_image(folder, *layers, Env=["LANG=C.UTF-8"], WorkingDir="/workspace")
    return {"files": len(packages), "largest": f"/{largest}", "largest_mb": len(packages[largest]) / MB}


async def crowd(sandbox, file, count):
    """The first box pulls the image."""
    from tests.helpers.boxes import box

    async with AsyncExitStack() as boxes:

        async def start_and_read():
            runtime = await boxes.enter_async_context(box(**sandbox))
            assert not (await runtime.run(["sh", "-c", 'cat "$0" >/dev/null', file], {})).exit_code

        began = time.monotonic()
        await start_and_read()
        pull_s = time.monotonic() - began
        before = psutil.virtual_memory()
        await asyncio.gather(*(start_and_read() for _ in range(count - 1)))
        after = psutil.virtual_memory()
    return {
        "pull_s": pull_s,
        "boxes": count,
        "mb_per_box": (before.available - after.available) / MB / (count - 1),
        "file_cache_mb_per_box": (after.cached - before.cached) / MB / (count - 1),
    }


def compare(tiny):
    with (
        tempfile.TemporaryDirectory() as folder,
        tool_tokenizer() as model,
        server_process(TwoWireServer, model, functools.partial(script, APPEND, 3)) as url,
    ):
        image = apart(build, f"{folder}/oci", 1 if tiny else 520)
        sandbox = {"image": f"oci:{folder}/oci", "image_cache": f"{folder}/cache"}
        sharing = apart(crowd, sandbox, image.pop("largest"), 2 if tiny else 256)
        image["mb"] = disk_bytes(Path(folder, "cache")) / MB

        def cpu_ms(sandbox):
            table = probe({"reward": "lines"}, taskset={"size": -1}, sandbox=sandbox)
            return apart(ours, model, url, table, "sandbox", 1 if tiny else 50, 4)["cpu_ms"]

        if tiny:
            return {"ours": cpu_ms(sandbox)}
        rounds = [(cpu_ms(sandbox), cpu_ms({})) for _ in range(3)]
    with_image, without = (statistics.median(side) for side in zip(*rounds, strict=True))
    sides = {"ours": {"cpu_ms": with_image}, "baseline": {"cpu_ms": without}}
    return {"ratio": with_image / without, **sides, "image": image, "sharing": sharing}
