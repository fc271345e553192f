"""Builds an image from a Dockerfile. buildah runs in a box, so that a build has a box's walls and limits.

The box holds the context and the bases' layers, and nothing else of the user's.
"""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, BinaryIO

import verifiers.v1 as vf

from harness.runtime.digests import folder_digest
from loops.box import layout, seccomp
from loops.box.config import BoxConfig
from loops.box.opening import OpenBox, open_box
from loops.box.output import Pipe
from loops.box.uplink import Uplink
from loops.images import buildah, dockerfile
from loops.images.image import Image, Source
from loops.images.layers import Stack
from loops.images.pull import blob_path
from loops.images.tools import ImageFailed, require, run_tool
from loops.linux.ids import HOW_TO_GET_IDS, host_ids

PROGRAM = "buildah"
TIMEOUT_S = 600
LOG_BYTES = 2000
MIN_PROCESSES = 2048
MAX_JSON_BYTES = 2**24
_PROXIES = re.compile("(https?|ftp|no|all)_proxy", re.I)
_STEP = re.compile(r"^(?:\[\d+/\d+\] )?STEP \d+.{0,80}", re.M)


class Build(Source):
    """This source is a folder with a Dockerfile."""

    is_built = True

    def __init__(self, name: str, context: Path, config: BoxConfig, find_base: Callable[[str], Source]) -> None:
        super().__init__(name, f"dockerfile:{context}")
        self.has_network = bool(config.options.network)
        self._context = context
        self._config = config
        self._find_base = find_base
        self._log: Pipe | None = None

    def check_programs(self) -> None:
        require(PROGRAM, "building a Dockerfile")

    @property
    def _program(self) -> Path:
        return Path(require(PROGRAM, "building a Dockerfile")).resolve()

    def _dockerfile(self) -> dockerfile.Dockerfile:
        path = self._context / "Dockerfile"
        if not path.resolve().is_relative_to(self._context.resolve().parent):
            raise ImageFailed(f"{path} is a link that leads out of its task")
        return dockerfile.parse(path.read_text(encoding="utf-8-sig", errors="surrogateescape"))

    def stamp(self) -> str:
        return folder_digest(self._context)

    def bases(self) -> Sequence[Source]:
        return list(map(self._find_base, self._dockerfile().images))

    @property
    def progress(self) -> str:
        return "".join(_STEP.findall(self._log.output.text())[-1:]) if self._log else ""

    def _box_config(self, work: Path, bases: Sequence[Image]) -> BoxConfig:
        """Its files are in the cache, unless that cannot hold an overlay's changes."""
        options = self._config.options
        is_cache_fit = all(layer.is_diff for base in bases for layer in base.layers)
        changes = {
            "scratch": options.scratch or (work / "box" if is_cache_fit else None),
            "memory_mb": options.build_memory_mb,
            "disk_mb": options.build_disk_mb,
            "max_processes": max(options.max_processes, MIN_PROCESSES),
            "env": {name: value for name, value in options.env.items() if _PROXIES.fullmatch(name)},
        }
        return BoxConfig(options=options.model_copy(update=changes), run_folder=self._config.run_folder)

    async def make(self, work: Path, stack: Stack, bases: Sequence[Image]) -> dict[str, Any]:
        parsed = self._dockerfile()
        config = self._box_config(work, bases)
        given = {"Dockerfile": parsed.text, "seccomp.json": seccomp.run_line_profile(), "apt": layout.APT_AS_ROOT}
        files, mounts = buildah.prepare(self._program, given, bases)
        context = work / "context.tar"
        await run_tool("tar", "-cf", str(context), "-C", str(self._context), "--owner=0", "--group=0", ".")
        try:
            async with AsyncExitStack() as resources:
                opened = await open_box(config, None, resources, to_build_with=mounts)
                for path, content in files.items():
                    with open(await opened.box.open_file("0", "w", path), "wb") as file:
                        file.write(content)
                if config.options.network not in (False, "host"):
                    uplink = Uplink()
                    resources.push_async_callback(uplink.disconnect)
                    await uplink.connect(opened.box)
                with context.open("rb") as packed:
                    await self._run(opened, packed, parsed)
                return await _take_result(opened, stack)
        except vf.SandboxError as error:
            raise ImageFailed(f"the box of its build failed: {error}") from None

    async def _run(self, opened: OpenBox, context: BinaryIO, parsed: dockerfile.Dockerfile) -> None:
        seconds = self._config.options.build_timeout_s or self._config.build_timeout_s or TIMEOUT_S
        log = self._log = Pipe(2 * LOG_BYTES, is_endless=True)
        options = [] if host_ids().has_several else [f"--volume=/build/apt:{layout.APT_SETTINGS}:ro"]
        fields = opened.spawn_fields(["sh", "-ec", buildah.SCRIPT, str(self._program), *options], buildah.VARIABLES)
        try:
            _, ended = await opened.start(fields, log, log, stdin=context.fileno())
            await asyncio.wait([ended], timeout=seconds)
            await opened.box.tell("kill_all")
            end_of_log = log.take().text().strip()[-LOG_BYTES:]
        finally:
            log.close()
        if not ended.done():
            why = f"its build took over {seconds:g} s (its build_timeout_sec, or env.sandbox.build_timeout_s)"
        elif not ended.result().number:
            return
        elif limit := opened.box.limit_met_since(0):
            why = f"its build met the limit on {limit} (see docs/reference/images.md)"
        else:
            why = "its build failed" + "".join(f"; {hint}" for hint in self._hints(parsed, end_of_log))
        raise ImageFailed(f"{why}. Its log ends:\n{end_of_log}")

    def _hints(self, parsed: dockerfile.Dockerfile, log: str) -> list[str]:
        hints = {
            "it had no network, as env.sandbox.network is false": not self.has_network and "at STEP" in log,
            "here-documents need buildah 1.33": parsed.has_here_documents and "Unknown instruction" in log,
            HOW_TO_GET_IDS: not host_ids().has_several and "at STEP" in log,
        }
        return [hint for hint, applies in hints.items() if applies]


async def _take_result(opened: OpenBox, stack: Stack) -> dict[str, Any]:
    """The files are opened inside the box, as nothing that comes out of it is trusted."""

    async def read(path: str) -> Any:
        with open(await opened.box.open_file("0", "r", f"{buildah.RESULT}/{path}"), "rb") as file:
            return json.loads(file.read(MAX_JSON_BYTES))

    config = await read("config.json")
    manifest = await read(blob_path((await read("index.json"))["manifests"][0]["digest"]))
    for diff_id, descriptor in zip(config["rootfs"]["diff_ids"], manifest["layers"], strict=True):
        if not stack.take(diff_id):
            path = f"{buildah.RESULT}/{blob_path(descriptor['digest'])}"
            with open(await opened.box.open_file("0", "r", path), "rb") as blob:
                await stack.add(diff_id, blob)
    return config
