"""Keeps the servers up and current. Only a server whose weights are proved is routed to."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from harness.aio import cancel
from harness.config.schema import Config
from harness.engines.protocol import Weights
from harness.engines.sglang.http import ServerError
from harness.engines.sglang.router import Routes
from harness.engines.sglang.server import Server
from harness.engines.sglang.transfer import Transfer
from harness.errors import EngineError, describe
from harness.models.files import model_config

log = logging.getLogger(__name__)

HEALTH_INTERVAL_S = 1.0
MISSED_CHECKS = 2
MAX_RESTARTS_IN_A_ROW = 3
REFUSAL_RETRY_S = 5

Listener = Callable[[Routes], Awaitable[None]]


class Fleet:
    def __init__(self, args: Config, servers: list[Server], folder: Path) -> None:
        self.servers = servers
        self._args, self._folder = args, folder
        self._listeners: list[Listener] = []
        self._version = self._abandoned = 0
        self._transfer: Transfer | None = None
        self._behind: list[Server] = []  # Up, but without traffic until the coming update reaches them.
        self._updating = False
        self._control = asyncio.Lock()
        automatic = "broadcast" if args.cluster and not args.engine.urls else "disk"
        self._broadcasts = args.engine.weight_transfer.replace("auto", automatic) == "broadcast"
        for server in servers:
            server.version = 0
        self._watchers = [asyncio.create_task(self._watch(server)) for server in servers]

    @property
    def routes(self) -> Routes:
        limit = min(server.info["max_req_input_len"] for server in self.servers)
        return Routes(
            urls=tuple(s.url for s in self.servers if s.version is not None and s not in self._behind),
            version=self._version if self._transfer else None,
            updating=self._updating,
            abandoned=self._abandoned == len(self.servers),
            context_length=min(limit, self._args.engine.context_length or limit),
        )

    async def listen(self, listener: Listener) -> None:
        self._listeners.append(listener)
        await listener(self.routes)

    async def _announce(self) -> None:
        await asyncio.gather(*(listener(self.routes) for listener in self._listeners))

    @property
    def dtype(self) -> str:
        dtypes = {self._dtype(server) for server in self.servers}
        if len(dtypes) > 1:
            raise EngineError(f"the servers differ in dtype: {sorted(dtypes)}")
        return dtypes.pop()

    def _new_transfer(self) -> Transfer:
        return Transfer(self._folder / "weights", self.dtype)

    def _dtype(self, server: Server) -> str:
        dtype = server.info["dtype"]
        if dtype == "auto":  # SGLang takes the model's, but never float32.
            config = model_config(self._args.model)
            dtype = "bfloat16" if (config.get("dtype") or config.get("torch_dtype")) == "bfloat16" else "half"
        return {"half": "float16", "float": "float32"}.get(dtype, dtype)

    async def adopt(self, weights: Weights, version: int) -> None:
        """Fresh servers of ours hold version 0 already. Others hold whatever they were left with."""
        if version or not all(server.process for server in self.servers):
            return await self.publish(weights, version)
        self._transfer = self._new_transfer().begin(weights, 0)
        await self._announce()

    async def publish(self, weights: Weights, version: int) -> None:
        async with self._control:
            transfer = self._transfer = (self._transfer or self._new_transfer()).begin(weights, version)
            servers = [server for server in self.servers if server.version is not None]
            # The slow parts come first, while the servers still generate.
            if not self._broadcasts:
                await transfer.save()
            errors = await self._on_each(servers[:1] if self._args.engine.verify_weights else [], transfer.expect)
            self._updating, self._version = True, version
            try:
                await self._announce()
                errors += await self._update(servers, transfer)
            finally:
                self._updating = False
                await self._announce()
        await self._wait_for_any(errors)

    async def round_trip(self, weights: Weights) -> None:
        """Only if every server is proved to hold `weights` already, and keeping the label that it has."""
        transfer = self._new_transfer().begin(weights, 0)
        labels = [await server.label() for server in self.servers]
        for server in self.servers if self._args.engine.verify_weights else ():
            await transfer.prove(server)
        try:
            await self.publish(weights, 0)
            if lost := [server.url for server in self.servers if server.version is None]:
                raise EngineError(f"{lost[0]} did not take the update")
        finally:
            self._transfer = None
            for server, label in zip(self.servers, labels, strict=True):
                await server.control("/update_weight_version", new_version=label, abort_all_requests=False)
            await self._announce()

    async def _update(self, servers: list[Server], transfer: Transfer) -> list[ServerError]:
        try:
            errors = await self._on_each(servers, lambda s: s.control("/pause_generation", mode="retract"))
            if self._broadcasts and (paused := [server for server in servers if server.version is not None]):
                try:
                    await transfer.broadcast(paused)
                except RuntimeError as error:
                    log.warning("broadcast failed, so this update goes by disk: %s", describe(error))
                    await transfer.save()
                    errors += await self._on_each(servers, transfer.from_disk)
            else:
                errors += await self._on_each(servers, transfer.from_disk)
            if self._args.engine.verify_weights:
                errors += await self._on_each(servers, transfer.prove)
            for server in servers:
                server.version = None if server.version is None else self._version
            self._behind.clear()
            await self._announce()  # Takes requests off a server that failed, before it goes on with them.
            return errors + await self._on_each(servers, lambda s: s.control("/continue_generation"))
        except BaseException:
            # Servers that are not ours outlive the run, and must not stay paused.
            resumed = asyncio.gather(*(s.control("/continue_generation") for s in servers), return_exceptions=True)
            await asyncio.wait([resumed], timeout=10)
            raise

    async def _on_each(self, servers: list[Server], act: Callable[[Server], Awaitable[object]]) -> list[ServerError]:
        """A server for which `act` fails gets no traffic until its watcher has mended it."""
        errors = []

        async def attempt(server: Server) -> None:
            try:
                await act(server)
            except ServerError as error:
                server.version = None
                errors.append(error)
                log.warning("a server is out of the pool: %s", error)

        await asyncio.gather(*(attempt(server) for server in servers if server.version is not None))
        return errors

    async def _wait_for_any(self, errors: list[ServerError]) -> None:
        """A server that is down may come back. One that refused the update gets only a few more tries."""
        refused = errors and all(error.status for error in errors)
        deadline = time.monotonic() + (REFUSAL_RETRY_S if refused else self._args.engine.startup_timeout_s)
        while not self.routes.urls:
            if time.monotonic() > deadline or self.routes.abandoned:
                raise EngineError(f"no server holds version {self._version}: {errors[0] if errors else 'all are down'}")
            await asyncio.sleep(0.1)

    async def _watch(self, server: Server) -> None:
        missed = failures = 0
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_S * 2 ** min(failures, 5))
            try:
                if server.version is None:
                    await self._mend(server)
                    failures = 0
                elif not self._control.locked() and server not in self._behind:
                    missed = 0 if await self._is_healthy(server) else missed + 1
                    if missed >= MISSED_CHECKS and not self._control.locked():
                        log.warning("%s is down or lost its weights; its requests move on", server.url)
                        server.version, missed = None, 0
                        await self._announce()
            except Exception as error:
                failures += 1
                log.warning("%s is still out of the pool: %s", server.url, describe(error))
                if server.process and failures >= MAX_RESTARTS_IN_A_ROW:
                    self._abandoned += 1
                    await server.process.stop()
                    return await self._announce()

    async def _is_healthy(self, server: Server) -> bool:
        try:
            return await server.label() == str(self._version) or self._transfer is None
        except ServerError:
            return False

    async def _mend(self, server: Server) -> None:
        if server.process and (await server.process.failure() or not await server.answers()):
            log.warning("restarting the server at %s", server.url)
            await server.launch()
        await server.inspect()
        async with self._control:
            if transfer := self._transfer:
                transfer.leave_group()
                await server.control("/abort_request", abort_all=True)
                await server.control("/continue_generation")
                if not await transfer.can_resend():
                    self._behind.append(server)
                    server.version = self._version
                    return
                await transfer.from_disk(server)
                if self._args.engine.verify_weights:
                    await transfer.prove(server)
            server.version = self._version
            await self._announce()
        log.info("%s is back in the pool, at version %d", server.url, self._version)

    async def close(self) -> None:
        await cancel(self._watchers)
