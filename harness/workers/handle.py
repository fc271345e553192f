"""Follows one worker from its start to its death or its retirement."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from harness.config.schema import Config
from harness.engines.protocol import Engine, EngineState
from harness.errors import RunError
from harness.runtime import activity, ledger
from harness.runtime.aio import CLEAN_UP_S, cancel
from harness.workers.exits import WorkerDied, WorkerExit
from harness.workers.process.service import TEAR_DOWN_S, WorkerService, WorkerSpec
from harness.workers.sameness.fingerprint import JobFingerprint, WorkerFingerprint

P = ParamSpec("P")
T = TypeVar("T")

STATUS_INTERVAL_S = 0.5


class RemoteWorker(Protocol):
    """This reaches a `WorkerService` in another process, on this machine or through Ray."""

    async def start(self) -> None: ...

    async def call(self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises `WorkerDied` if it does."""

    async def ended(self) -> WorkerExit: ...

    async def kill(self) -> None:
        """Returns once it has ended, with all that it started."""


@dataclass
class EngineLink:
    """Workers need this to sample. `state` is None until the engine is up."""

    client_factory: Callable[[Config], Engine] | None = None
    state: EngineState | None = None


class WorkerHandle:
    """A handle starts one worker, keeps it told of the engine, and watches it."""

    fingerprint: WorkerFingerprint

    def __init__(self, worker: RemoteWorker, link: EngineLink, cache_share: Callable[[], float] = lambda: 1) -> None:
        self.worker = worker
        self.modules_checked = 0
        self._link = link
        self._cache_share = cache_share
        self._has_started = False
        self._pushed: EngineState | None = None
        self._pushing = asyncio.Lock()
        self._waits: list[activity.Wait] = []
        self._answered_at = time.monotonic()

    async def load(self, spec: WorkerSpec, job: JobFingerprint) -> WorkerFingerprint:
        await self.worker.start()
        async with self._starting(spec):
            self.fingerprint = await self.worker.call(WorkerService.load, spec.packed, spec.args.seed, job)
        self.modules_checked = len(self.fingerprint.modules)
        return self.fingerprint

    async def start(self, spec: WorkerSpec) -> None:
        async with self._starting(spec):
            await self.worker.call(WorkerService.start)
        self._has_started = True
        await self.push_state()

    @contextlib.asynccontextmanager
    async def _starting(self, spec: WorkerSpec) -> AsyncIterator[None]:
        seconds = spec.args.engine.startup_timeout_s
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise RunError(f"a rollout worker did not start in {seconds:g} s, the engine.startup_timeout_s") from None
        except WorkerDied:
            death = await self.worker.ended()
            raise RunError(f"a rollout worker {death.how} as it started\n{death.stack}".rstrip()) from None

    async def push_state(self) -> None:
        """Returns once the worker has the engine's latest state, or is dead: an update must not begin before."""
        if not self._has_started:
            return
        with contextlib.suppress(WorkerDied):
            async with self._pushing:
                while (state := self._link.state) and state is not self._pushed:
                    if self._pushed is None:
                        await self.worker.call(WorkerService.connect, self._link.client_factory)
                    await self.worker.call(WorkerService.apply_state, state)
                    self._pushed = state

    async def watch(self, on_leftover_code: Callable[[], None]) -> WorkerExit:
        """Waits until the worker dies, and asks for its status meanwhile."""
        asking = asyncio.create_task(self._ask_for_status(on_leftover_code))
        try:
            with activity.including(self._current_waits):
                return await self.worker.ended()
        finally:
            await cancel([asking])

    async def _ask_for_status(self, on_leftover_code: Callable[[], None]) -> None:
        with contextlib.suppress(WorkerDied):
            while True:
                self._answered_at = time.monotonic()
                await asyncio.sleep(STATUS_INTERVAL_S)
                if await self.exchange_status():
                    on_leftover_code()

    async def exchange_status(self) -> bool:
        """Tells the worker its share of the caches, and takes its notes. Returns whether it has code left running."""
        self._waits, has_leftover_code, notes = await self.worker.call(WorkerService.status, self._cache_share())
        ledger.merge(notes)
        return has_leftover_code

    def _current_waits(self) -> list[activity.Wait]:
        silent_s = time.monotonic() - self._answered_at
        if silent_s < CLEAN_UP_S:
            return self._waits
        rollouts = sum(wait.rollouts for wait in self._waits)
        return [activity.Wait("a worker whose event loop is blocked", max(1, rollouts), silent_s)]

    async def close(self) -> None:
        """Its environments get to stop, unless it is frozen."""
        try:
            if self._has_started:
                with contextlib.suppress(WorkerDied, TimeoutError):
                    await asyncio.wait_for(self.exchange_status(), CLEAN_UP_S)
                    await asyncio.wait_for(self.worker.call(WorkerService.close), 2 * TEAR_DOWN_S)
        finally:
            await self.worker.kill()
