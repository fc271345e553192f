"""Fetches an image from a registry or an archive, less the layers that the cache has. skopeo verifies each digest."""

import asyncio
import json
import logging
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.runtime.aio import cancel, in_thread
from harness.runtime.outages import waiting_out
from loops.images.folders import disk_bytes
from loops.images.image import Image, Source
from loops.images.layers import Stack
from loops.images.tools import ImageFailed, require, run_tool

log = logging.getLogger(__name__)

PROGRAM = "skopeo"
REGISTRY = "docker://"
STALL_S = 300
"""A download that makes no progress for this long is given up."""
SMALL_LAYER_BYTES = 2**20
"""Smaller layers are always fetched, as images often have the same one over different bases."""
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_ON_LOOPBACK = re.compile(r"docker://(localhost|127\.[\d.]+|\[::1\])(:\d+)?/")
_OUTAGE = re.compile(
    r"\b(408|429|50\d) [(A-Z]|(status|StatusCode|code)\b\D{0,16}\b(408|429|50\d)\b|too ?many ?requests"
    r"|connection (refused|reset)|i/o timeout|handshake timeout|server misbehaving|Temporary failure|\"https?:.*EOF"
)
"""skopeo tells an outage from a refusal only in words."""


def blob_path(digest: str) -> str:
    """Returns where an OCI folder has that blob."""
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        raise ImageFailed(f"{digest!r} is no SHA-256 digest")
    return f"blobs/{digest.replace(':', '/')}"


class Pull(Source):
    """This source's `key` is a name as skopeo has them."""

    def check_programs(self) -> None:
        require(PROGRAM, "pulling images")

    def stamp(self) -> str:
        if self.key.startswith(REGISTRY):
            return ""
        path = Path(self.key.split(":")[1])
        file = path / "index.json" if path.is_dir() else path
        return f"{file.stat().st_size} {file.stat().st_mtime_ns}" if file.is_file() else ""

    async def make(self, work: Path, stack: Stack, bases: Sequence[Image]) -> dict[str, Any]:
        held = [layer.blob for layer in await in_thread(stack.store.all) if layer.bytes > SMALL_LAYER_BYTES]
        # The second time is for a layer that the cache has only over another base.
        config = await self._fetch(work / "some", stack, held) or await self._fetch(work / "all", stack, [])
        if not config:
            raise ImageFailed("a layer of it is empty")
        return config

    async def _fetch(self, layout: Path, stack: Stack, held: list[str]) -> dict[str, Any] | None:
        """Returns the config, or None if a layer that it needs was left out."""
        await in_thread(_leave_out, layout, held)
        await waiting_out(
            f"the registry of {self.name}",
            lambda: self._copy(layout),
            lambda error: isinstance(error, ImageFailed) and bool(_OUTAGE.search(str(error))),
        )

        def read(descriptor: dict[str, str]) -> Any:
            return json.loads((layout / blob_path(descriptor["digest"])).read_bytes())

        manifest = read(json.loads((layout / "index.json").read_bytes())["manifests"][0])
        config = read(manifest["config"])
        built_for = f"{config.get('architecture') or ARCHITECTURE} {config.get('os') or 'linux'}"
        if built_for != f"{ARCHITECTURE} linux":
            raise ImageFailed(f"it is built for {built_for}, and this machine is {ARCHITECTURE} linux")
        stack.layers.clear()
        for diff_id, descriptor in zip(config["rootfs"]["diff_ids"], manifest["layers"], strict=True):
            if not stack.take(diff_id):
                with (layout / blob_path(descriptor["digest"])).open("rb") as blob:
                    if not os.fstat(blob.fileno()).st_size:
                        return None
                    await stack.add(diff_id, blob, descriptor["digest"])
        return config

    async def _copy(self, layout: Path) -> None:
        # Converting Docker's config to the OCI's would lose its HEALTHCHECK, SHELL and ONBUILD.
        options = ["--quiet", "--remove-signatures", "--preserve-digests"]
        options += ["--src-tls-verify=false"] * bool(_ON_LOOPBACK.match(self.key))  # As in Docker.
        words = [PROGRAM, "--tmpdir", str(layout.parent), "copy", *options, self.key, f"oci:{layout}:image"]
        copying = asyncio.ensure_future(run_tool(*words))
        try:
            size = -1
            while not (await asyncio.wait([copying], timeout=STALL_S))[0]:
                before, size = size, await in_thread(disk_bytes, layout.parent)
                if size == before:
                    raise ImageFailed(f"nothing arrived for {STALL_S} s")
            copying.result()
        finally:
            await cancel([copying])


def _leave_out(layout: Path, digests: list[str]) -> None:
    """skopeo does not fetch a blob for which its target has a file."""
    (layout / "blobs/sha256").mkdir(parents=True)
    for digest in filter(None, digests):
        (layout / blob_path(digest)).touch()
