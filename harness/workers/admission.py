"""Holds a custom rollout function to `max_in_flight` episodes, over all the workers that run it."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

from harness import activity
from harness.rollout.workers import Assignment, Workers
from harness.state import RolloutState

log = logging.getLogger(__name__)


class Admission:
    """`Workers` that let a call through only when there is room for all its episodes."""

    def __init__(self, workers: Workers, max_in_flight: int) -> None:
        self._workers = workers
        self._limit = max_in_flight
        self._places = asyncio.Semaphore(max_in_flight)
        self._head_of_queue = asyncio.Lock()  # Or two calls could each hold half of the places that they need.

    async def run(self, assignment: Assignment) -> list[RolloutState]:
        if assignment.n > self._limit:
            _note_parts(assignment.n, self._limit)
        group: list[RolloutState] = []
        for part, first in enumerate(range(0, assignment.n, self._limit)):
            n = min(self._limit, assignment.n - first)
            async with self._room_for(n):
                samples = await self._workers.run(replace(assignment, n=n, part=part))
            for sample in samples:
                if part and sample.episode is not None:  # Each call numbers its episodes by itself.
                    sample.episode = f"{part}:{sample.episode}"
            group += samples
        return group

    @asynccontextmanager
    async def _room_for(self, n: int) -> AsyncIterator[None]:
        with ExitStack() as held:
            with activity.tracked("queue"):
                async with self._head_of_queue:
                    for _ in range(n):
                        await self._places.acquire()
                        held.callback(self._places.release)
            yield

    async def waits(self) -> list[activity.Wait]:
        return await self._workers.waits()


@functools.cache
def _note_parts(n: int, limit: int) -> None:
    log.warning("max_in_flight is %d, so the rollout function is asked for each group of %d in parts", limit, n)
