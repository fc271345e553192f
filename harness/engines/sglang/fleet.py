"""Keeps the servers up and current. Only a server whose weights are proved is routed to."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from harness.aio import cancel, clean_up
from harness.config.schema import Config
from harness.engines.protocol import WeightSource
from harness.engines.sglang.http import ServerError
from harness.engines.sglang.router import Routes
from harness.engines.sglang.server import Server, Standing
from harness.engines.sglang.transfer import Transfer, Update
from harness.errors import EngineError, describe

log = logging.getLogger(__name__)

HEALTH_INTERVAL_S = 1.0
MISSED_CHECKS = 2
MAX_RESTARTS_IN_A_ROW = 3
REFUSAL_RETRY_S = 5

Listener = Callable[[Routes], Awaitable[None]]


class Fleet:
    def __init__(self, args: Config, servers: list[Server], folder: Path) -> None:
        self.servers = servers
        self._config = args.engine
        dtypes = {server.dtype(args.model) for server in servers}
        if len(dtypes) > 1:
            raise EngineError(f"the servers differ in dtype: {sorted(dtypes)}")
        self.dtype = dtypes.pop()
        self._transfer = Transfer(folder / "weights", self.dtype)
        # Only a cluster's own servers are sure to have GPUs apart from the trainer's, as a broadcast needs.
        automatic = "broadcast" if args.cluster and not args.engine.urls else "disk"
        self._broadcasts = args.engine.weight_transfer.replace("auto", automatic) == "broadcast"
        self._update: Update | None = None
        """What the servers in the pool hold, or are being sent. None while their weights are not ours to manage."""
        self._updating = False
        self._control = asyncio.Lock()  # Held while any server's weights are changed.
        self._listeners: list[Listener] = []
        self._watchers = [asyncio.create_task(self._watch(server)) for server in servers]

    @property
    def routes(self) -> Routes:
        limit = min(server.info["max_req_input_len"] for server in self.servers)
        return Routes(
            urls=tuple(server.url for server in self.servers if server.standing is Standing.SERVING),
            version=self._update.version if self._update else None,
            updating=self._updating,
            abandoned=all(server.standing is Standing.ABANDONED for server in self.servers),
            context_length=min(limit, self._config.context_length or limit),
        )

    async def listen(self, listener: Listener) -> None:
        """`listener` is told the routes now, and at each change."""
        self._listeners.append(listener)
        await listener(self.routes)

    async def _announce(self) -> None:
        await asyncio.gather(*(listener(self.routes) for listener in self._listeners))

    async def adopt(self, weights: WeightSource) -> None:
        """Fresh servers of ours hold version 0 already. Others hold whatever they were left with."""
        if weights.version or not all(server.process for server in self.servers):
            return await self.publish(weights)
        self._update = Update(weights, 0)
        await self._announce()

    async def publish(self, weights: WeightSource) -> None:
        update = Update(weights, weights.version)
        async with self._control:
            servers = [server for server in self.servers if server.is_up]
            # The slow parts come first, while the servers still generate.
            if not self._broadcasts:
                await self._transfer.save(update)
            errors = []
            if self._config.verify_weights:
                errors += await self._on_each(servers[:1], partial(self._transfer.expect, update))
            self._update = update
            self._updating = True
            try:
                await self._announce()
                errors += await self._switch(servers, update)
            except BaseException:
                # Servers that are not ours outlive the run, and must not stay paused.
                await clean_up(server.control("/continue_generation") for server in servers)
                raise
            finally:
                self._updating = False
                await self._announce()
        await self._wait_for_any(update, errors)

    async def _switch(self, servers: list[Server], update: Update) -> list[ServerError]:
        """Pause, send, prove, continue."""
        errors = await self._on_each(servers, lambda server: server.control("/pause_generation", mode="retract"))
        if not (self._broadcasts and await self._try_broadcast(servers, update)):
            await self._transfer.save(update)  # Once, and not by each server's request at the same time.
            errors += await self._on_each(servers, partial(self._transfer.from_disk, update))
        if self._config.verify_weights:
            errors += await self._on_each(servers, partial(self._transfer.prove, update))
        for server in servers:
            if server.is_up:
                server.standing = Standing.SERVING
        await self._announce()  # Takes requests off a server that failed, before it goes on with them.
        return errors + await self._on_each(servers, lambda server: server.control("/continue_generation"))

    async def _try_broadcast(self, servers: list[Server], update: Update) -> bool:
        paused = [server for server in servers if server.is_up]
        if not paused:
            return False
        try:
            await self._transfer.broadcast(update, paused)
        except RuntimeError as error:  # A server's refusal, or torch's.
            log.warning("broadcast failed, so this update goes by disk: %s", describe(error))
            return False
        return True

    async def round_trip(self, weights: WeightSource) -> None:
        """Only if every server is proved to hold `weights` already, and keeping the label that it has."""
        labels = [await server.label() for server in self.servers]
        if self._config.verify_weights:
            held = Update(weights, weights.version)
            for server in self.servers:
                await self._transfer.prove(held, server)
        try:
            await self.publish(weights)
            if lost := [server.url for server in self.servers if not server.is_up]:
                raise EngineError(f"{lost[0]} did not take the update")
        finally:
            self._update = None
            for server, label in zip(self.servers, labels, strict=True):
                await server.control("/update_weight_version", new_version=label, abort_all_requests=False)
            await self._announce()

    async def _on_each(self, servers: list[Server], act: Callable[[Server], Awaitable[object]]) -> list[ServerError]:
        """A server for which `act` fails gets no traffic until its watcher has mended it."""
        errors = []

        async def attempt(server: Server) -> None:
            try:
                await act(server)
            except ServerError as error:
                server.standing = Standing.OUT
                errors.append(error)
                log.warning("a server is out of the pool: %s", error)

        await asyncio.gather(*(attempt(server) for server in servers if server.is_up))
        return errors

    async def _wait_for_any(self, update: Update, errors: list[ServerError]) -> None:
        """A server that is down may come back. One that refused the update gets only a few more tries."""
        refused = errors and all(error.status for error in errors)
        deadline = time.monotonic() + (REFUSAL_RETRY_S if refused else self._config.startup_timeout_s)
        while not self.routes.urls:
            if time.monotonic() > deadline or self.routes.abandoned:
                why = errors[0] if errors else "all are down"
                raise EngineError(f"no server holds version {update.version}: {why}")
            await asyncio.sleep(0.1)

    async def _watch(self, server: Server) -> None:
        """Takes one server out of the pool when it is sick, and mends it. Ends when the server is given up."""
        missed_checks = 0
        failed_mends = 0
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_S * 2 ** min(failed_mends, 5))
            try:
                if server.standing is Standing.OUT:
                    await self._mend(server)
                    failed_mends = 0
                elif server.standing is Standing.SERVING and not self._control.locked():
                    missed_checks = 0 if await self._is_healthy(server) else missed_checks + 1
                    # An update may have begun during the check, and changes the label.
                    if missed_checks >= MISSED_CHECKS and not self._control.locked():
                        log.warning("%s is down or lost its weights; its requests move on", server.url)
                        server.standing = Standing.OUT
                        missed_checks = 0
                        await self._announce()
            except Exception as error:
                failed_mends += 1
                log.warning("%s is still out of the pool: %s", server.url, describe(error))
                if server.process and failed_mends >= MAX_RESTARTS_IN_A_ROW:
                    server.standing = Standing.ABANDONED
                    await server.process.stop()
                    return await self._announce()

    async def _is_healthy(self, server: Server) -> bool:
        try:
            label = await server.label()
        except ServerError:
            return False
        return self._update is None or label == str(self._update.version)

    async def _mend(self, server: Server) -> None:
        if server.process and (await server.process.failure() or not await server.answers()):
            log.warning("restarting the server at %s", server.url)
            await server.launch()
        await server.inspect()
        async with self._control:
            if update := self._update:
                self._transfer.leave_group()
                await server.control("/abort_request", abort_all=True)
                await server.control("/continue_generation")
                if not await self._transfer.can_resend(update):
                    server.standing = Standing.BEHIND
                    return
                await self._transfer.from_disk(update, server)
                if self._config.verify_weights:
                    await self._transfer.prove(update, server)
            server.standing = Standing.SERVING
            await self._announce()
        log.info("%s is back in the pool, at version %d", server.url, update.version if update else 0)

    async def close(self) -> None:
        await cancel(self._watchers)
