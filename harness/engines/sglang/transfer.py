"""Gets the trainer's weights onto servers, and proves that they arrived."""

import asyncio
import shutil
import uuid
from http import HTTPStatus
from pathlib import Path
from typing import Self

from harness.engines.protocol import Weights
from harness.engines.sglang.http import ServerError
from harness.engines.sglang.server import Server
from harness.errors import RunError, UsageError


class Transfer:
    """Sends one version at a time, in the servers' own dtype."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self._folder, self._dtype = folder, dtype
        self._saved: Path | None = None
        self._expected: dict[int, dict[str, list[str]]] = {}
        self._names: list[str] | None = None
        self._group: tuple[str, list[str]] = ("", [])

    def begin(self, weights: Weights, version: int) -> Self:
        self._weights, self._version, self._saved, self._expected = weights, version, None, {}
        return self

    async def can_resend(self) -> bool:
        """Whether this version can still be had: the trainer may be a step further."""
        try:
            await self.save()
        except RunError:
            if await self._weights.call("version") == self._version:
                raise
        return self._saved is not None

    async def save(self) -> Path:
        if self._saved is None:
            # Off the event loop: deleting a model takes seconds on a network file system.
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
            path = (self._folder / f"version-{self._version}").absolute()
            await self._weights.call("save_model", path, self._dtype, self._version)
            self._saved = path
        return self._saved

    async def from_disk(self, server: Server) -> None:
        path = str(await self.save())
        await server.control("/update_weights_from_disk", model_path=path, weight_version=str(self._version))

    async def broadcast(self, servers: list[Server]) -> None:
        if self._group[1] != [server.url for server in servers]:
            await self._form_group(servers)
        group, self._group = self._group, ("", [])  # A group that fails halfway is of no further use.
        try:
            await asyncio.gather(*(server.control("/begin_weight_update") for server in servers))
            buckets = await self._weights.call("buckets", self._dtype)
            for bucket in buckets:
                body = {
                    "names": list(bucket),
                    "shapes": list(bucket.values()),
                    "dtypes": [self._dtype] * len(bucket),
                    "group_name": group[0],
                    "weight_version": str(self._version),
                    "flush_cache": bucket is buckets[-1],
                }
                posts = [server.control("/update_weights_from_distributed", **body) for server in servers]
                await asyncio.gather(self._weights.call("broadcast", list(bucket), self._dtype), *posts)
        finally:
            await asyncio.gather(*(server.control("/end_weight_update") for server in servers))
        self._group = group

    async def _form_group(self, servers: list[Server]) -> None:
        name, sizes = f"harness-{uuid.uuid4().hex}", [server.info["tp_size"] for server in servers]
        size, device = 1 + sum(sizes), servers[0].info["device"]
        host, port, backend = await self._weights.call("host_group", servers[0].url, device)
        body = {"master_address": host, "master_port": port, "world_size": size, "backend": backend}
        posts = [
            server.control("/init_weights_update_group", **body, group_name=name, rank_offset=1 + sum(sizes[:i]))
            for i, server in enumerate(servers)
        ]
        await asyncio.gather(self._weights.call("join_group", name, size), *posts)
        self._group = name, [server.url for server in servers]

    def leave_group(self) -> None:
        self._group = ("", [])

    async def expect(self, server: Server) -> dict[str, list[str]]:
        if self._names is None:
            self._names = list(await server.checksums(None))
        ranks = server.info["tp_size"]
        if ranks not in self._expected:
            expected = await self._weights.call("checksums", self._names, self._dtype, ranks, self._version)
            if not expected:
                raise UsageError("no tensor of this model can be compared; set engine.verify_weights = false")
            self._expected[ranks] = expected
        return self._expected[ranks]

    async def prove(self, server: Server) -> None:
        """SGLang reports success for tensors that it ignored, so compare bytes: one bf16 step shows."""
        expected = await self.expect(server)
        held = await server.checksums(list(expected))
        if wrong := [name for name in expected if held.get(name) != expected[name]]:
            raise ServerError(
                f"{server.url} holds other weights: {len(wrong)} of {len(expected)} checksums differ ({wrong[0]})",
                HTTPStatus.CONFLICT,
            )
