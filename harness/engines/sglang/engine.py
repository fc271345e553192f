"""The production engine: a router over a fleet of SGLang servers."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

from harness.config.schema import Config
from harness.engines.protocol import WeightSource
from harness.engines.sglang.fleet import Fleet
from harness.engines.sglang.http import Keys, ServerError
from harness.engines.sglang.launcher import LocalProcess, Process
from harness.engines.sglang.router import Router
from harness.engines.sglang.server import Server, find_workers
from harness.errors import UsageError, first_error
from harness.models.hardware import Hardware

Spawn = Callable[[Path, Keys], list[Process]]
"""(log folder, keys) -> servers to start."""


class SGLangEngine(Router):
    fleet: Fleet

    def __init__(self, args: Config) -> None:
        if args.engine.urls:
            self.keys = Keys.from_environment(args.engine)
        else:  # A cluster's servers may listen beyond loopback, so they guard generation too.
            self.keys = Keys(api=secrets.token_hex(24) if args.cluster else "", admin=secrets.token_hex(24))
        super().__init__(args, self.keys)
        self._args = args
        self._cleanup = AsyncExitStack()

    @classmethod
    async def start(cls, args: Config, folder: Path | None, *, training: bool, spawn: Spawn | None = None) -> Self:
        engine = cls(args)
        try:
            folder = folder or Path(engine._cleanup.enter_context(tempfile.TemporaryDirectory()))
            engine._cleanup.callback(shutil.rmtree, folder / "weights", ignore_errors=True)
            if args.engine.urls:
                servers = await engine._connect(training)
            else:
                logs = folder / "logs"
                processes = spawn(logs, engine.keys) if spawn else engine._local(logs, training)
                servers = await engine._launch(processes)
            engine.fleet = Fleet(args, servers, folder)
            engine._cleanup.push_async_callback(engine.fleet.close)
            engine.dtype = engine.fleet.dtype
            await engine.fleet.listen(engine.set_routes)
        except BaseException:
            await engine.close()
            raise
        return engine

    async def _connect(self, training: bool) -> list[Server]:
        config = self._args.engine
        try:
            urls = [worker for url in config.urls for worker in await find_workers(self._http, url.rstrip("/"))]
            servers = [Server(self._http, config.startup_timeout_s, url) for url in dict.fromkeys(urls)]
            await asyncio.gather(*(server.inspect() for server in servers))
        except ServerError as error:
            hint = f"; set ${config.api_key_var} to its --api-key" if error.status in (401, 403) else ""
            raise UsageError(f"engine.urls: {error}{hint}") from None
        try:
            # Aborting a request that does not exist is the one control call that changes nothing.
            for server in servers if training else ():
                await server.control("/abort_request", rid=secrets.token_hex(16))
        except ServerError as error:
            raise UsageError(
                f"training needs the server's --admin-api-key in ${config.admin_key_var}: {error}"
            ) from None
        return servers

    def _local(self, logs: Path, training: bool) -> list[Process]:
        args = self._args
        hardware = Hardware.for_server(args)
        processes: list[Process] = []
        for i in range(args.engine.servers):
            flags: dict[str, Any] = {"base_gpu_id": i * args.engine.args.get("tp_size", 1)}
            if training and i == 0:  # The trainer shares the first GPU.
                flags["mem_fraction_static"] = 0.35
            processes.append(LocalProcess(args, hardware, logs / f"sglang-{i}.log", self.keys, cuda_flags=flags))
        return processes

    async def _launch(self, processes: list[Process]) -> list[Server]:
        servers = [Server(self._http, self._args.engine.startup_timeout_s, process=p) for p in processes]
        for process in processes:
            self._cleanup.push_async_callback(process.stop)
        try:
            async with asyncio.TaskGroup() as launching:
                for server in servers:
                    launching.create_task(server.launch())
        except ExceptionGroup as errors:
            raise first_error(errors) from None
        return servers

    async def _load(self, weights: WeightSource) -> None:
        await self.fleet.publish(weights)

    async def adopt(self, weights: WeightSource) -> None:
        await self.fleet.adopt(weights)

    async def round_trip(self, weights: WeightSource) -> None:
        await self.fleet.round_trip(weights)

    async def close(self) -> None:
        await self._cleanup.aclose()
        await super().close()
