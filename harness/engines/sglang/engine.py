"""The production engine: a router over a fleet of SGLang servers."""

import asyncio
import functools
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from pathlib import Path
from typing import Any, Self

from harness.config.rules import check_server_flags
from harness.config.schema import Config
from harness.engines.protocol import Engine, Listener
from harness.engines.sglang.fleet import Fleet
from harness.engines.sglang.http import Keys, ServerError
from harness.engines.sglang.labels import Labels
from harness.engines.sglang.launcher import LocalProcess, Process, gpus_per_server
from harness.engines.sglang.needs import check_flags, training_flags
from harness.engines.sglang.output_flags import output_flags
from harness.engines.sglang.rope import check_rope, rope_flags
from harness.engines.sglang.router import Router
from harness.engines.sglang.server import Server, find_workers
from harness.errors import UsageError, first_error
from harness.hardware.devices import SHARE_BESIDE_TRAINER, Hardware, takes_turns
from harness.runtime.aio import clean_up
from harness.trainer.learner import Learner

Spawn = Callable[[Path, Keys], list[Process]]
"""(log folder, keys) -> servers to start."""


class SGLangEngine(Router):
    """This engine is the job's own router, with the fleet that starts and updates the servers."""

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
    async def start(
        cls,
        args: Config,
        folder: Path | None,
        *,
        training: bool,
        spawn: Spawn | None = None,
        gpu_share: float = SHARE_BESIDE_TRAINER,
    ) -> Self:
        """`gpu_share` is for the server on whose GPU the trainer will be."""
        engine = cls(args)
        try:
            folder = folder or Path(engine._cleanup.enter_context(tempfile.TemporaryDirectory()))
            engine._cleanup.callback(shutil.rmtree, folder / "weights", ignore_errors=True)
            labels = Labels(folder if training and args.engine.urls else None)
            if args.engine.urls:
                servers = await engine._connect()
                for server in servers if training or args.rope_scaling else ():
                    check_rope(args, server.url, server.info)
                for server in servers if training else ():
                    await engine._claim(server, labels)
            else:
                if training:
                    check_rope(args, "engine.args", args.engine.args | rope_flags(args))
                logs = folder / "logs"
                processes = spawn(logs, engine.keys) if spawn else engine._local(logs, training, gpu_share)
                servers = await engine._launch(processes)
                if training:  # Other flags may imply one that is refused.
                    check_server_flags(servers[0].info, "the server that engine.args start")
            engine.fleet = Fleet(args, servers, folder, labels, training=training)
            engine._cleanup.push_async_callback(engine.fleet.close)
            engine.server_count = len(servers)
            engine.dtype = engine.fleet.dtype
            await engine.fleet.listen(engine.apply_state)
        except BaseException:
            await engine.close()
            raise
        return engine

    async def _connect(self) -> list[Server]:
        config = self._args.engine
        try:
            urls = [worker for url in config.urls for worker in await find_workers(self._http, url.rstrip("/"))]
            servers = [Server(self._http, config.startup_timeout_s, url) for url in dict.fromkeys(urls)]
            await asyncio.gather(*(server.inspect() for server in servers))
        except ServerError as error:
            hint = f"; set ${config.api_key_var} to its --api-key" if error.status in (401, 403) else ""
            raise UsageError(f"engine.urls: {error}{hint}") from None
        return servers

    async def _claim(self, server: Server, labels: Labels) -> None:
        check_server_flags(server.info, server.url)
        check_flags(self._args, server.url, server.info)
        try:
            await labels.claim(server)
        except ServerError as error:
            variable = self._args.engine.admin_key_var
            is_locked = error.status in (401, 403)
            cause = f"training needs the server's --admin-api-key in ${variable}" if is_locked else "engine.urls"
            raise UsageError(f"{cause}: {error}") from None
        self._cleanup.push_async_callback(lambda: clean_up([labels.release(server)]))

    def _local(self, logs: Path, training: bool, gpu_share: float) -> list[Process]:
        args = self._args
        hardware = Hardware.for_server(args)
        processes: list[Process] = []
        for i in range(args.engine.servers):
            flags: dict[str, Any] = training_flags(args, hardware.device) if training else {}
            if hardware.device == "cuda":
                flags["base_gpu_id"] = i * gpus_per_server(args.engine.args)
                if training and i == 0:  # The trainer shares the first GPU.
                    flags["mem_fraction_static"] = gpu_share
            processes.append(LocalProcess(args, hardware, logs / f"sglang-{i}.log", self.keys, flags=flags))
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

    def client_factory(self) -> Callable[[Config], Engine]:
        return functools.partial(Router, keys=self.keys)

    async def listen(self, listener: Listener) -> None:
        await self.fleet.listen(listener)

    async def _load(self, weights: Learner) -> None:
        await self.fleet.publish(weights)

    async def adopt(self, weights: Learner) -> None:
        await self.fleet.adopt(weights)

    async def round_trip(self, weights: Learner) -> None:
        await self.fleet.round_trip(weights)

    async def served_weights(self) -> list[str]:
        return sorted({f"{await each.weights_name()} {output_flags(each.info)}" for each in self.fleet.servers})

    async def reserve_for_eval(self, servers: int) -> bool:
        return await self.fleet.reserve_for_eval(servers)

    async def release_from_eval(self) -> bool:
        return await self.fleet.release_from_eval()

    def offloaded(self, weights: Learner) -> AbstractAsyncContextManager[None]:
        if not takes_turns(self._args):
            return nullcontext()
        all_share = self._args.engine.urls or self._args.cluster
        return self.fleet.released(self.fleet.servers if all_share else self.fleet.servers[:1], weights)

    async def close(self) -> None:
        await self._cleanup.aclose()
        await super().close()
