"""Keeps the servers up and current. Only a server whose weights are proved is routed to."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.config.schema import Config
from harness.engines.protocol import Listener
from harness.engines.sglang.adapters import AdapterTransfer
from harness.engines.sglang.broadcast import BroadcastTransfer
from harness.engines.sglang.http import ServerError
from harness.engines.sglang.labels import Labels
from harness.engines.sglang.needs import weight_transfer
from harness.engines.sglang.router import Routes
from harness.engines.sglang.server import STRAGGLER_S, Server, ServerState, on_each
from harness.engines.sglang.transfer import Transfer, Update
from harness.errors import EngineError
from harness.hardware.devices import takes_turns
from harness.runtime.aio import cancel, clean_up
from harness.runtime.error_text import describe
from harness.trainer.learner import Learner

log = logging.getLogger(__name__)

HEALTH_INTERVAL_S = 1.0
MISSED_CHECKS = 2
MAX_RESTARTS_IN_A_ROW = 3
REFUSAL_RETRY_S = 5

_WITH_TRAFFIC = (ServerState.SERVING, ServerState.RESERVED)
_TRANSFERS = {"disk": Transfer, "broadcast": BroadcastTransfer, "adapter": AdapterTransfer}


class Fleet:
    """The fleet watches a job's servers, and gives each the newest weights."""

    def __init__(self, args: Config, servers: list[Server], folder: Path, labels: Labels, *, training: bool) -> None:
        self.servers = servers
        self._config = args.engine
        dtypes = {server.dtype(args.model) for server in servers}
        if len(dtypes) > 1:
            raise EngineError(f"the servers differ in dtype: {sorted(dtypes)}")
        self.dtype = dtypes.pop()
        self._labels = labels
        self._transfer = _TRANSFERS[weight_transfer(args) if training else "disk"](args, folder / "weights", self.dtype)
        self._wants_routing = training and args.trainer.routing_replay
        self._update: Update | None = None
        """What the servers in the pool hold, or are being sent. None while their weights are not ours to manage."""
        self._evaluated: Update | None = None
        """Reserved servers keep this version for an eval."""
        self._can_reserve = training and weight_transfer(args) != "adapter" and not takes_turns(args)
        self._updating = False
        self._control = asyncio.Lock()  # Held while any server's weights are changed or released.
        self._turn = asyncio.Lock() if training and takes_turns(args) else nullcontext()
        """Held by whoever may fill the GPU that servers and trainer share."""
        self._recovering: set[Server] = set()
        self._resending: set[asyncio.Timeout] = set()
        self._listeners: list[Listener] = []
        self._watchers = [asyncio.create_task(self._watch(server)) for server in servers]

    @property
    def routes(self) -> Routes:
        limit = min(server.info["max_req_input_len"] for server in self.servers)
        routes = Routes(
            urls=tuple(server.url for server in self._in(ServerState.SERVING)),
            capacities={server.url: server.capacity for server in self.servers if server.state in _WITH_TRAFFIC},
            version=self._update.version if self._update else None,
            label_prefix=self._labels.prefix,
            adapter=self._update.adapter if self._update else None,
            wants_routing=self._wants_routing,
            updating=self._updating,
            abandoned=all(server.state is ServerState.ABANDONED for server in self.servers),
            context_length=min(limit, self._config.context_length or limit),
        )
        if not self._evaluated:
            return routes
        urls = tuple(server.url for server in self._in(ServerState.RESERVED))
        return replace(routes, for_eval=replace(routes, urls=urls, version=self._evaluated.version, is_fixed=True))

    def _in(self, state: ServerState) -> list[Server]:
        return [server for server in self.servers if server.state is state]

    async def reserve_for_eval(self, count: int) -> bool:
        """Sets up to so many servers aside, and leaves at least one for training."""
        async with self._taking_control():
            spare = self._in(ServerState.SERVING)[1:][-count:]
            if not (self._can_reserve and self._update and spare):
                return False
            for server in spare:
                server.state = ServerState.RESERVED
            self._evaluated = self._update
        await self._announce()
        return True

    async def release_from_eval(self) -> bool:
        """Returns whether any of them lasted. One that has missed an update is back in the pool with the next."""
        async with self._taking_control():
            reserved = self._in(ServerState.RESERVED)
            lasted = await asyncio.gather(*map(self._is_healthy, reserved))
            back = ServerState.SERVING if self._evaluated is self._update else ServerState.BEHIND
            for server, has_lasted in zip(reserved, lasted, strict=True):
                server.state = back if has_lasted else ServerState.OUT
            self._evaluated = None
        await self._announce()
        return any(lasted)

    async def listen(self, listener: Listener) -> None:
        """`listener` is told the routes now, and at each change."""
        self._listeners.append(listener)
        await listener(self.routes)

    async def _announce(self) -> None:
        await asyncio.gather(*(listener(self.routes) for listener in self._listeners))

    def _update_of(self, weights: Learner) -> Update:
        return Update(weights, weights.version, f"{self._labels.prefix}{weights.version}")

    async def adopt(self, weights: Learner) -> None:
        """Fresh servers of ours hold version 0 already. Others hold whatever they were left with."""
        await self._transfer.check(weights, self.servers)
        if weights.version or not all(server.process for server in self.servers):
            return await self.publish(weights)
        if self._config.verify_weights:  # So that a model whose updates cannot be proved is refused before a step.
            await on_each(self.servers[:1], partial(self._transfer.served_names, weights))
        self._update = self._update_of(weights)
        await self._announce()

    async def publish(self, weights: Learner) -> None:
        update = self._update_of(weights)
        async with self._taking_control():
            servers = [server for server in self.servers if server.is_up]
            errors = await on_each(servers, self._labels.check) if self._labels.prefix else []
            servers = [server for server in servers if server.is_up]  # Another run's server is left alone.
            errors += await self._transfer.prepare(update, servers)
            self._update = update
            async with self._without_traffic(servers):
                errors += await self._transfer.switch(update, servers)
                for server in servers:
                    if server.is_up:
                        server.state = ServerState.SERVING
                await self._announce()  # Takes requests off a server that failed, before it goes on with them.
                errors += await on_each(servers, Server.go_on)
        await self._wait_for_any(update, errors)

    @asynccontextmanager
    async def released(self, servers: list[Server], weights: Learner) -> AsyncIterator[None]:
        """Meanwhile, the trainer has the GPU memory of `servers`."""
        async with self._turn, self._taking_control(), self._without_traffic(servers):
            await on_each(servers, Server.release_memory)
            sick = [server for server in servers if server.process and not server.is_up]
            for server in sick:
                await server.release_memory_or_stop()
            yield
            await weights.free_memory()
            await on_each(servers, Server.go_on)
            for server in sick:  # Its watcher may be about to send it weights.
                with suppress(ServerError, TimeoutError):
                    await asyncio.wait_for(server.go_on(), STRAGGLER_S)

    @asynccontextmanager
    async def _taking_control(self) -> AsyncIterator[None]:
        """Servers that are being sent the old version get only a little longer for that."""
        for scope in self._resending:
            if scope.when() is None:
                scope.reschedule(asyncio.get_running_loop().time() + STRAGGLER_S)
        async with self._control:
            yield

    @asynccontextmanager
    async def _without_traffic(self, servers: list[Server]) -> AsyncIterator[None]:
        self._updating = True
        try:
            await self._announce()
            yield
        except BaseException:
            # Servers that are not ours outlive the run, and must not stay paused.
            await clean_up(server.go_on() for server in servers)
            raise
        finally:
            self._updating = False
            await self._announce()

    async def round_trip(self, weights: Learner) -> None:
        """Only if every server is proved to hold `weights` already, and keeping the label that it has."""
        await self._transfer.check(weights, self.servers)
        labels = [await server.label() for server in self.servers]
        held = self._update_of(weights)
        for server in self.servers:
            await self._transfer.prove(held, server)
        try:
            await self.publish(weights)
            if lost := [server.url for server in self.servers if not server.is_up]:
                raise EngineError(f"{lost[0]} did not take the update")
        finally:
            self._update = None
            for server, label in zip(self.servers, labels, strict=True):
                await server.relabel(label)
            await self._announce()

    async def _wait_for_any(self, update: Update, errors: list[ServerError]) -> None:
        """A server that is down may come back. One that refused the update gets only a few more tries."""
        refused = errors and all(error.status for error in errors)
        deadline = asyncio.get_running_loop().time() + (REFUSAL_RETRY_S if refused else self._config.startup_timeout_s)
        while not self.routes.urls:
            if (asyncio.get_running_loop().time() > deadline and not self._recovering) or self.routes.abandoned:
                why = errors[0] if errors else "all are down"
                raise EngineError(f"no server holds version {update.version}: {why}")
            await asyncio.sleep(0.1)

    async def _watch(self, server: Server) -> None:
        """Wakes every second to take a sick server out of the pool and recover it. Ends when it is given up."""
        missed_checks = 0
        failed_recoveries = 0
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_S * 2 ** min(failed_recoveries, 5))
            try:
                if server.state is ServerState.OUT:
                    self._recovering.add(server)
                    await self._recover(server, restart=failed_recoveries > 0)
                    failed_recoveries = 0
                elif self._is_needed(server):
                    server.state = ServerState.OUT  # So that it is sent the present version.
                    await self._announce()
                elif self._can_check(server):
                    missed_checks = 0 if await self._is_healthy(server) else missed_checks + 1
                    # An update may have begun during the check, and changes the label.
                    if missed_checks >= MISSED_CHECKS and self._can_check(server):
                        log.warning("%s is down or lost its weights; its requests move on", server.url)
                        server.state = ServerState.OUT
                        missed_checks = 0
                        await self._announce()
            except Exception as error:
                failed_recoveries += 1
                log.warning("%s is still out of the pool: %s", server.url, describe(error))
                if server.process and failed_recoveries >= MAX_RESTARTS_IN_A_ROW:
                    server.state = ServerState.ABANDONED
                    await server.process.stop()
                    return await self._announce()
            finally:
                self._recovering.discard(server)

    def _can_check(self, server: Server) -> bool:
        is_left_alone = server.state is ServerState.SERVING and not self._control.locked()
        return is_left_alone or server.state is ServerState.RESERVED

    def _is_needed(self, server: Server) -> bool:
        """With no server for rollouts, no update would ever come. An eval gives way, unless one is restarting."""
        if self._in(ServerState.SERVING) or self._control.locked():
            return False
        is_any_coming = self._in(ServerState.BEHIND) or any(each.process for each in self._in(ServerState.OUT))
        return server.state is ServerState.BEHIND or (server.state is ServerState.RESERVED and not is_any_coming)

    async def _is_healthy(self, server: Server) -> bool:
        try:
            label = await server.label()
        except ServerError:
            return False
        held = self._evaluated if server.state is ServerState.RESERVED else self._update
        return held is None or label == held.label

    async def _recover(self, server: Server, *, restart: bool) -> None:
        if server.process and (restart or await server.process.failure() or not await server.answers()):
            log.warning("restarting the server at %s", server.url)
            async with self._turn:
                await server.launch()
        await server.inspect()
        if self._update:
            await self._labels.check(server)
            # Outside the lock, so that a server which hangs holds up no update.
            async with self._turn, asyncio.timeout(STRAGGLER_S):
                await server.control("/abort_request", abort_all=True)
                await server.go_on()
        try:
            async with asyncio.timeout(None) as scope:
                self._resending.add(scope)
                async with self._control:
                    is_current = not self._update or await self._transfer.resend(self._update, server)
                    server.state = ServerState.SERVING if is_current else ServerState.BEHIND
        except TimeoutError:
            server.state = ServerState.BEHIND
        finally:
            self._resending.remove(scope)
        await self._announce()
        if server.state is ServerState.SERVING:
            log.info("%s is back in the pool, at version %d", server.url, self.routes.version or 0)

    async def close(self) -> None:
        await cancel(self._watchers)
        await self._transfer.close()
