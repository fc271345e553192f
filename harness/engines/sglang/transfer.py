"""Gets the learner's weights onto servers, and proves that they arrived."""

import asyncio
import shutil
import uuid
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

from harness.aio import clean_up
from harness.engines.protocol import WeightSource
from harness.engines.sglang.http import ServerError
from harness.engines.sglang.server import Server
from harness.errors import RunError, UsageError


@dataclass
class Update:
    """One version, and what has been prepared of it. A server that comes back later is sent the same."""

    weights: WeightSource
    version: int
    saved: Path | None = None
    checksums: dict[int, dict[str, list[str]]] = field(default_factory=dict)
    """By a server's number of ranks."""


@dataclass(frozen=True)
class _Group:
    name: str
    urls: list[str]


class Transfer:
    """Sends one update at a time, in the servers' own dtype."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self._folder = folder
        self._dtype = dtype
        self._served_names: list[str] | None = None
        self._group: _Group | None = None

    async def can_resend(self, update: Update) -> bool:
        """Whether this version can still be had: the learner may be a step further."""
        try:
            await self.save(update)
        except RunError:
            if update.weights.version == update.version:
                raise
        return update.saved is not None

    async def save(self, update: Update) -> Path:
        if update.saved is None:
            # Off the event loop: deleting a model takes seconds on a network file system.
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
            path = (self._folder / f"version-{update.version}").absolute()
            await update.weights.save_model(path, self._dtype, update.version)
            update.saved = path
        return update.saved

    async def from_disk(self, update: Update, server: Server) -> None:
        path = await self.save(update)
        await server.control("/update_weights_from_disk", model_path=str(path), weight_version=str(update.version))

    async def broadcast(self, update: Update, servers: list[Server]) -> None:
        group = self._group
        self._group = None  # A group that fails halfway is of no further use.
        if group is None or group.urls != [server.url for server in servers]:
            group = await self._form_group(update.weights, servers)
        try:
            await asyncio.gather(*(server.control("/begin_weight_update") for server in servers))
            await self._send_buckets(update, servers, group)
        except BaseException:
            await clean_up(server.control("/end_weight_update") for server in servers)
            raise
        await asyncio.gather(*(server.control("/end_weight_update") for server in servers))
        self._group = group

    async def _send_buckets(self, update: Update, servers: list[Server], group: _Group) -> None:
        buckets = await update.weights.buckets(self._dtype)
        for bucket in buckets:
            body = {
                "names": list(bucket),
                "shapes": list(bucket.values()),
                "dtypes": [self._dtype] * len(bucket),
                "group_name": group.name,
                "weight_version": str(update.version),
                "flush_cache": bucket is buckets[-1],
            }
            receiving = [server.control("/update_weights_from_distributed", **body) for server in servers]
            await asyncio.gather(update.weights.broadcast(list(bucket), self._dtype), *receiving)

    async def _form_group(self, weights: WeightSource, servers: list[Server]) -> _Group:
        """The learner is rank 0, and each server's ranks follow."""
        name = f"harness-{uuid.uuid4().hex}"
        ranks = [server.info["tp_size"] for server in servers]
        size = 1 + sum(ranks)
        host, port, backend = await weights.host_group(servers[0].url, servers[0].info["device"])
        body = {"master_address": host, "master_port": port, "world_size": size, "backend": backend}
        joining = [
            server.control("/init_weights_update_group", **body, group_name=name, rank_offset=1 + sum(ranks[:i]))
            for i, server in enumerate(servers)
        ]
        await asyncio.gather(weights.join_group(name, size), *joining)
        return _Group(name, [server.url for server in servers])

    def leave_group(self) -> None:
        self._group = None

    async def expect(self, update: Update, server: Server) -> dict[str, list[str]]:
        """The checksums that `server` has once it holds `update`."""
        if self._served_names is None:
            self._served_names = list(await server.checksums(None))
        ranks = server.info["tp_size"]
        if ranks not in update.checksums:
            expected = await update.weights.checksums(self._served_names, self._dtype, ranks, update.version)
            if not expected:
                raise UsageError("no tensor of this model can be compared; set engine.verify_weights = false")
            update.checksums[ranks] = expected
        return update.checksums[ranks]

    async def prove(self, update: Update, server: Server) -> None:
        """SGLang reports success for tensors that it ignored, so compare bytes: one bf16 step shows."""
        expected = await self.expect(update, server)
        held = await server.checksums(list(expected))
        if wrong := [name for name in expected if held.get(name) != expected[name]]:
            raise ServerError(
                f"{server.url} holds other weights: {len(wrong)} of {len(expected)} checksums differ ({wrong[0]})",
                HTTPStatus.CONFLICT,
            )
