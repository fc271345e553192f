"""Holds a job to `max_in_flight` episodes, over all the workers that play them."""

import asyncio
import time
from dataclasses import replace

from harness.config.schema import Config
from harness.rollout.workers import Assignment, Workers
from harness.runtime import activity, ledger
from harness.runtime.aio import cancel
from harness.runtime.eventloop import again_if_suspended
from harness.runtime.logs import warn_once
from harness.state import RolloutGroup, all_samples


class Admission:
    """Admission divides a group into calls of the rollout function, and lets each through when it has room."""

    def __init__(self, args: Config, workers: Workers) -> None:
        self._args = args
        self._workers = workers
        self._free = args.max_in_flight
        self._freed = asyncio.Event()
        self._head_of_queue = asyncio.Lock()

    async def run(self, assignment: Assignment) -> RolloutGroup:
        """Groups wait in line, and the first waits for places, which the end of any call frees."""
        calls: list[asyncio.Task[RolloutGroup]] = []
        try:
            with activity.tracked("queue") as queued:
                queued.rollouts = assignment.n
                queued_at = time.monotonic()
                async with self._head_of_queue:
                    for call in self._divide(assignment):
                        while self._free < call.n:
                            self._freed.clear()
                            await self._freed.wait()
                        queued.rollouts -= call.n
                        calls.append(self._start(call, time.monotonic() - queued_at))
                    if len(calls) > 1:  # One such group in a tick, so that hundreds do not hold up the event loop.
                        await asyncio.sleep(0)
            first, *later = await asyncio.gather(*calls)
        except BaseException:
            await cancel(calls)
            raise
        for part, group in enumerate(later, 1):
            for sample in all_samples(group):
                if not self._args.has_default_rollouts and sample.episode is not None:
                    sample.episode = f"{part}:{sample.episode}"  # Each call has numbered its episodes by itself.
            first += group
            first.dropped += group.dropped
        return first

    def _divide(self, assignment: Assignment) -> list[Assignment]:
        """A custom function gets as much of a group at once as fits, since it may compare the episodes."""
        n, limit = assignment.n, self._args.max_in_flight
        if self._args.has_default_rollouts:
            return [replace(assignment, n=1, episode=number) for number in range(n)]
        if n > limit:
            warn_once(f"max_in_flight is {limit}, so the rollout function is asked for each group of {n} in parts")
        return [replace(assignment, n=min(limit, n - first), part=first // limit) for first in range(0, n, limit)]

    def _start(self, call: Assignment, queued_s: float) -> asyncio.Task[RolloutGroup]:
        def release(ended: asyncio.Task[RolloutGroup]) -> None:
            if call.mode == "train" and not ended.cancelled():  # When the episode adds the rest of its time.
                ledger.add("queue", queued_s * call.n)
            self._free += call.n
            self._freed.set()

        self._free -= call.n
        task = asyncio.create_task(again_if_suspended(lambda: self._workers.run(call)))
        task.add_done_callback(release)
        return task
