"""Keeps groups in flight, and hands them out so that none grows too stale to train.

A group started at version v must be trained by version v + max_staleness. No more are started than the
steps until then can take, and a young group is held back while an older one needs its place.
Synchronous training is the case max_staleness = 0.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from harness.config.schema import Config
from harness.rollout.tasks import Draw, TaskSource
from harness.rollout.workers import Assignment, Workers
from harness.runtime import activity
from harness.runtime.aio import Yielder, cancel
from harness.state import Mode, RolloutGroup


@dataclass(eq=False)
class StartedGroup:
    """This group is running, or has finished and waits for a step to take it."""

    draw: Draw
    mode: Mode
    version: int
    """Of the weights when it was started, and so the oldest that its tokens can have."""
    playing: asyncio.Task[RolloutGroup]


class Scheduler:
    """The scheduler starts groups ahead of training, as far as `max_staleness` allows off-policy tokens."""

    def __init__(self, args: Config, tasks: TaskSource, workers: Workers) -> None:
        self._args = args
        self._tasks = tasks
        self._workers = workers
        self._training: list[StartedGroup] = []  # In the order started, and so by version.
        self._one_finished = asyncio.Event()
        self._error: BaseException | None = None
        self._on_progress: list[Callable[[], None]] = []

    @contextmanager
    def warning_of_stalls(self) -> Iterator[None]:
        with activity.warning_of_stalls(self._args.stall_warning_s) as note_progress:
            self._on_progress.append(note_progress)
            try:
                yield
            finally:
                self._on_progress.remove(note_progress)

    def _launch(self, assignment: Assignment, version: int) -> StartedGroup:
        playing = asyncio.create_task(self._workers.run(assignment))
        playing.add_done_callback(self._on_done)
        return StartedGroup(assignment.draw, assignment.mode, version, playing)

    def _on_done(self, playing: asyncio.Task[RolloutGroup]) -> None:
        """A failed rollout is a sample. An exception is a broken hook or worse, and ends the run."""
        if not playing.cancelled():
            self._error = self._error or playing.exception()
        self._one_finished.set()
        for note_progress in self._on_progress:
            note_progress()

    def start_one(self, step: int, version: int) -> None:
        assignment = Assignment(draw=self._tasks.draw(), mode="train", step=step, n=self._args.n_samples_per_prompt)
        self._training.append(self._launch(assignment, version))

    async def fill(self, step: int, version: int) -> None:
        """Start all the groups that this step and the next `max_staleness` can use."""
        args = self._args
        steps_ahead = min(args.max_staleness, args.steps - step)
        wanted = (1 + steps_ahead) * args.rollout_batch_size + args.over_sampling_groups
        yielder = Yielder()
        for _ in range(wanted - len(self._training)):
            self.start_one(step, version)
            await yielder.maybe_yield()

    async def take(self, version: int, places: int) -> StartedGroup | None:
        """Wait for a finished group that may have one of the `places` left in this step's batch."""
        while self._training:
            if group := self._choose(version, places):
                self._training.remove(group)
                return group
            await self._wait()
        return None

    def _choose(self, version: int, places: int) -> StartedGroup | None:
        args = self._args
        if args.max_staleness == 0 and args.over_sampling_groups == 0:
            # All are waited for anyway, and task order makes the run repeatable.
            first = self._training[0]
            return first if first.playing.done() else None
        oldest = next((group for group in self._training if group.playing.done()), None)
        if oldest and self._older_ones_still_fit(oldest, version, places - 1):
            return oldest
        return None

    def _older_ones_still_fit(self, chosen: StartedGroup, version: int, places: int) -> bool:
        """Whether every running group of an earlier version has a place in time: in `places`, or in later steps."""
        args = self._args
        older = Counter(group.version for group in self._training if group.version < chosen.version)
        needing_a_place = -args.over_sampling_groups  # So many may be given up.
        for started_at, count in older.items():
            needing_a_place += count
            later_steps = max(0, started_at + args.max_staleness - version)
            if needing_a_place > places + later_steps * args.rollout_batch_size:
                return False
        return True

    def waiting(self) -> list[StartedGroup]:
        """The groups that have ended, and that no step has taken yet. The latest come first."""
        ended = (group for group in reversed(self._training) if group.playing.done() and not group.playing.cancelled())
        return [group for group in ended if not group.playing.exception()]

    async def give_up(self, next_version: int | None) -> list[StartedGroup]:
        """Cancel the groups that would be too stale at `next_version`, or all if no step follows."""
        oldest_usable = math.inf if next_version is None else next_version - self._args.max_staleness
        surplus = [group for group in self._training if group.version < oldest_usable]
        self._training = [group for group in self._training if group.version >= oldest_usable]
        await cancel(group.playing for group in surplus)
        return surplus

    async def evaluate(
        self, draws: list[Draw], step: int, version: int, places: Callable[[], float]
    ) -> list[StartedGroup]:
        """Plays a group for each draw. Beyond one group, no more episodes are started at once than `places` says."""
        n = self._args.eval_group_size
        groups = []
        running: set[asyncio.Task[RolloutGroup]] = set()
        yielder = Yielder()
        try:
            for draw in draws:
                while running and (len(running) + 1) * n > places():
                    if not any(playing.done() for playing in running):
                        await self._wait()
                    running = {playing for playing in running if not playing.done()}
                groups.append(self._launch(Assignment(draw=draw, mode="eval", step=step, n=n), version))
                running.add(groups[-1].playing)
                await yielder.maybe_yield()
            for group in groups:
                while not group.playing.done():
                    await self._wait()
        finally:
            await cancel(group.playing for group in groups if not group.playing.done())
        return groups

    async def _wait(self) -> None:
        """Waits until any group finishes. Each has a deadline, so this ends."""
        self._one_finished.clear()
        if not self._error:
            await self._one_finished.wait()
        if self._error:
            raise self._error

    async def close(self) -> None:
        await cancel(group.playing for group in self._training)
        self._training = []
