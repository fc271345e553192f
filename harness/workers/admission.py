"""Holds a job to `max_in_flight` episodes, over all the workers that play them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

from harness import activity
from harness.aio import cancel
from harness.logs import warn_once
from harness.rollout.passk import is_scored
from harness.rollout.workers import Assignment, Workers
from harness.state import RolloutState


class AdmissionByEpisode:
    """`Workers` that hand a group on one episode at a time, so that each can fail or be played again by itself."""

    def __init__(self, workers: Workers, max_in_flight: int) -> None:
        self._workers = workers
        self._places = asyncio.Semaphore(max_in_flight)
        self._head_of_queue = asyncio.Lock()

    async def run(self, assignment: Assignment) -> list[RolloutState]:
        episodes: list[asyncio.Task[list[RolloutState]]] = []
        try:
            with activity.tracked("queue") as queued:
                queued.rollouts = assignment.n
                async with self._head_of_queue:
                    for number in range(assignment.n):
                        await self._places.acquire()
                        queued.rollouts -= 1
                        episodes.append(
                            asyncio.create_task(self._workers.run(replace(assignment, n=1, episode=number)))
                        )
                        episodes[-1].add_done_callback(lambda _: self._places.release())
                    await asyncio.sleep(0)  # One group at a time, so that hundreds do not hold up the event loop.
            samples = [sample for episode in await asyncio.gather(*episodes) for sample in episode]
        except BaseException:
            await cancel(episodes)
            raise
        # As from a loop, which sets the failed apart for training: the order must not depend on the workers.
        return samples if assignment.mode == "eval" else sorted(samples, key=lambda sample: not is_scored(sample))


class AdmissionByCall:
    """`Workers` that let a call of a custom rollout function through only when there is room for all its episodes."""

    def __init__(self, workers: Workers, max_in_flight: int) -> None:
        self._workers = workers
        self._limit = max_in_flight
        self._places = asyncio.Semaphore(max_in_flight)
        self._head_of_queue = asyncio.Lock()  # Or two calls could each hold half of the places that they need.

    async def run(self, assignment: Assignment) -> list[RolloutState]:
        if assignment.n > self._limit:
            warn_once(
                f"max_in_flight is {self._limit}, so the rollout function is asked for each group of {assignment.n} "
                "in parts"
            )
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
