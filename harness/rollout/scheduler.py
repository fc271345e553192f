"""Keeps groups in flight, and hands them out so that none grows too stale to train.

A group started at version v must be trained by version v + max_staleness. No more are started than the
steps until then can take, and a young group is held back while an older one needs its place.
Synchronous training is the case max_staleness = 0.
"""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass

from harness.activity import summarise
from harness.aio import cancel
from harness.config.schema import Config
from harness.rollout.tasks import Draw, TaskSource
from harness.state import Mode, RolloutState
from harness.workers.local import Workers

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """One group, running or finished."""

    draw: Draw
    version: int
    task: asyncio.Task[list[RolloutState]]


class Scheduler:
    def __init__(self, args: Config, workers: Workers) -> None:
        self._args, self._workers = args, workers
        self._jobs: list[Job] = []
        self._evals: list[Job] = []
        self._progress = asyncio.Event()
        self._error: BaseException | None = None

    def _start(self, draw: Draw, mode: Mode, step: int, version: int, n: int) -> Job:
        task = asyncio.create_task(self._workers.run(draw, mode, step, n))
        task.add_done_callback(self._on_done)
        return Job(draw, version, task)

    def _on_done(self, task: asyncio.Task[list[RolloutState]]) -> None:
        if not task.cancelled():
            self._error = self._error or task.exception()
        self._progress.set()

    def start(self, source: TaskSource, step: int, version: int) -> None:
        self._jobs.append(self._start(source.draw(), "train", step, version, self._args.n_samples_per_prompt))

    def fill(self, source: TaskSource, step: int, version: int) -> None:
        """Start all the groups that this step and the next `max_staleness` can use."""
        args = self._args
        steps = min(args.max_staleness, args.steps - step) + 1
        for _ in range(steps * args.rollout_batch_size + args.over_sampling_groups - len(self._jobs)):
            self.start(source, step, version)

    async def take(self, version: int, places: int) -> Job | None:
        """Wait for a finished group that may have one of the `places` left in this step's batch."""
        while self._jobs:
            if job := self._choose(version, places):
                self._jobs.remove(job)
                return job
            await self._wait()
        return None

    def _choose(self, version: int, places: int) -> Job | None:
        args = self._args
        if args.max_staleness == 0 and args.over_sampling_groups == 0:
            # All are waited for anyway, and task order makes the run repeatable.
            return self._jobs[0] if self._jobs[0].task.done() else None
        oldest = next((job for job in self._jobs if job.task.done()), None)
        if oldest is None:
            return None
        due = -args.over_sampling_groups  # So many may be given up.
        for started, count in Counter(job.version for job in self._jobs if job.version < oldest.version).items():
            due += count
            later_steps = max(0, started + args.max_staleness - version)
            if due > places - 1 + later_steps * args.rollout_batch_size:
                return None
        return oldest

    async def give_up(self, next_version: int | None) -> list[Job]:
        """Cancel the groups that would be too stale at `next_version`, or all if no step follows."""
        bound = float("inf") if next_version is None else next_version - self._args.max_staleness
        surplus = [job for job in self._jobs if job.version < bound]
        self._jobs = [job for job in self._jobs if job.version >= bound]
        await cancel(job.task for job in surplus)
        return surplus

    async def evaluate(self, draws: list[Draw], step: int, version: int, n: int) -> list[Job]:
        self._evals = [self._start(draw, "eval", step, version, n) for draw in draws]
        for job in self._evals:
            while not job.task.done():
                await self._wait()
        finished, self._evals = self._evals, []
        return finished

    async def _wait(self) -> None:
        """Until any group finishes. Each has a deadline, so this ends."""
        self._progress.clear()
        waited = 0.0
        while not (self._progress.is_set() or self._error):
            try:
                await asyncio.wait_for(self._progress.wait(), self._args.stall_warning_s)
            except TimeoutError:
                waited += self._args.stall_warning_s
                waits = summarise(await self._workers.waits())
                log.warning("no group has finished for %g s; rollouts wait for %s", waited, waits)
        if self._error:
            raise self._error

    async def close(self) -> None:
        await cancel(job.task for job in (*self._jobs, *self._evals))
        self._jobs, self._evals = [], []
