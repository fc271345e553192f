"""Workers in other processes. One that dies is replaced, and its tasks are run again."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from harness import activity
from harness.aio import cancel
from harness.errors import RunError
from harness.rollout.workers import Assignment, Workers, stand_ins
from harness.state import RolloutState, Status

log = logging.getLogger(__name__)

ATTEMPTS = 3


class WorkerDied(Exception):
    pass


class RemoteWorker(Workers, Protocol):
    """A `RolloutWorker` in another process. If that dies, `start` and `run` raise `WorkerDied`; the rest never do."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...


@dataclass(eq=False)
class _Supervised:
    worker: RemoteWorker
    starting: asyncio.Task[None]
    assignments: int = 0

    @property
    def has_started(self) -> bool:
        return self.starting.done() and not self.starting.exception()


class Supervisor:
    def __init__(self, spawn: Callable[[], RemoteWorker], count: int) -> None:
        self._spawn = spawn
        self._pool = [self._new() for _ in range(count)]

    def _new(self) -> _Supervised:
        worker = self._spawn()
        return _Supervised(worker, asyncio.create_task(worker.start()))

    async def started(self) -> None:
        try:
            await asyncio.gather(*(each.starting for each in self._pool))
        except WorkerDied:
            raise RunError("a rollout worker died as it started: it crashed, or its node is out of memory") from None

    async def run(self, assignment: Assignment) -> list[RolloutState]:
        for _ in range(ATTEMPTS):
            chosen = min(self._pool, key=lambda each: each.assignments)
            chosen.assignments += 1
            try:
                await asyncio.shield(chosen.starting)  # Others wait for it too.
                return await chosen.worker.run(assignment)
            except WorkerDied:
                if chosen in self._pool:  # The first of its assignments to notice replaces it.
                    log.warning("a rollout worker died; another takes its place and its tasks")
                    self._pool[self._pool.index(chosen)] = self._new()
            finally:
                chosen.assignments -= 1
        return stand_ins(assignment.n, Status.FAILED, "worker", f"{ATTEMPTS} workers died while running this task")

    async def waits(self) -> list[activity.Wait]:
        """Those in the workers, and those queued in this process."""
        theirs = await asyncio.gather(*(each.worker.waits() for each in self._pool if each.has_started))
        return [*activity.waits(), *(wait for waits in theirs for wait in waits)]

    async def close(self) -> None:
        await asyncio.gather(*(each.worker.close() for each in self._pool if each.has_started))
        await cancel(each.starting for each in self._pool if not each.starting.done())
