"""One worker's life, from its start to its death or its retirement."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from harness import activity
from harness.aio import CLEAN_UP_S, cancel
from harness.config.schema import Config
from harness.engines.protocol import Engine, News
from harness.errors import RunError
from harness.workers.death import Death, WorkerDied
from harness.workers.service import TEAR_DOWN_S, Briefing, WorkerService

P = ParamSpec("P")
T = TypeVar("T")

STATUS_INTERVAL_S = 0.5


class RemoteWorker(Protocol):
    """A `WorkerService` in another process, under a keeper."""

    async def start(self) -> None: ...

    async def call(self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises `WorkerDied` if it does."""

    async def ended(self) -> Death: ...

    async def kill(self) -> None:
        """Returns once it has ended, with all that it started."""


@dataclass
class EngineLink:
    """What workers must know to sample. `news` is None until the engine is up."""

    twin: Callable[[Config], Engine] | None = None
    news: News | None = None


class Supervised:
    def __init__(self, worker: RemoteWorker, link: EngineLink) -> None:
        self.worker = worker
        self._link = link
        self._has_started = False
        self._heard: News | None = None
        self._telling = asyncio.Lock()
        self._waits: list[activity.Wait] = []
        self._answered_at = time.monotonic()

    async def start(self, briefing: Briefing) -> None:
        seconds = briefing.args.engine.startup_timeout_s
        await self.worker.start()
        try:
            async with asyncio.timeout(seconds):
                await self.worker.call(WorkerService.start, briefing)
        except TimeoutError:
            raise RunError(f"a rollout worker did not start in {seconds:g} s, the engine.startup_timeout_s") from None
        except WorkerDied:
            death = await self.worker.ended()
            raise RunError(f"a rollout worker {death.how} as it started\n{death.stack}".rstrip()) from None
        self._has_started = True
        await self.tell()

    async def tell(self) -> None:
        """Returns once the worker has the latest news, or is dead: an update must not begin before."""
        if not self._has_started:
            return
        with contextlib.suppress(WorkerDied):
            async with self._telling:
                while (news := self._link.news) and news is not self._heard:
                    if self._heard is None:
                        await self.worker.call(WorkerService.connect, self._link.twin)
                    await self.worker.call(WorkerService.hear, news)
                    self._heard = news

    async def watch(self, on_spoiled: Callable[[], None]) -> Death:
        """Until it dies."""
        asking = asyncio.create_task(self._ask_for_status(on_spoiled))
        try:
            with activity.including(self._current_waits):
                return await self.worker.ended()
        finally:
            await cancel([asking])

    async def _ask_for_status(self, on_spoiled: Callable[[], None]) -> None:
        with contextlib.suppress(WorkerDied):
            while True:
                self._answered_at = time.monotonic()
                await asyncio.sleep(STATUS_INTERVAL_S)
                self._waits, is_spoiled = await self.worker.call(WorkerService.status)
                if is_spoiled:
                    on_spoiled()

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
                    await asyncio.wait_for(self.worker.call(WorkerService.status), CLEAN_UP_S)
                    await asyncio.wait_for(self.worker.call(WorkerService.close), 2 * TEAR_DOWN_S)
        finally:
            await self.worker.kill()
