"""Chooses each next task. The position is kept by what was settled, not by what was handed out."""

import hashlib
import itertools
import json
import logging
import math
import random
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from harness.config.schema import Config
from harness.errors import RunError, UsageError
from harness.rollout.sampler import TaskSampler
from harness.runtime.seeds import derive_seed
from harness.state import RolloutState

log = logging.getLogger(__name__)

Task = Any
"""A Verifiers task, or an integer if the recipe has no environment."""


def is_default_key(key: str) -> bool:
    """Verifiers' default key is a digest of the task's data and of its place in the taskset."""
    return bool(re.fullmatch("[0-9a-f]{64}", key))


@dataclass(frozen=True)
class Draw:
    """A draw is one use of a task."""

    env: str | None
    position: int
    """Counts an environment's draws through all epochs."""
    task: Task
    requeued: bool = False
    picked: int | None = None
    """Its place in the taskset, if a task sampler chose it."""

    @property
    def key(self) -> str:
        return str(self.task if self.env is None else self.task.key)

    @cached_property
    def content(self) -> str:
        """This is what makes two rows one task. A default key includes the row's position, which says nothing of it."""
        data = {name: value for name, value in self.data.items() if name != "idx"}
        own_key = self.key if self.key != self.task.hash else None
        return json.dumps([type(self.task).__qualname__, own_key, self.task.config, data], default=repr)

    @property
    def data(self) -> dict[str, Any]:
        return {} if self.env is None else self.task.data.model_dump(exclude_none=True, warnings=False)


@dataclass(frozen=True)
class Taskset:
    """A taskset holds one environment's tasks."""

    env: str | None
    tasks: list[Task] | Iterator[Task]
    """An iterator if they never end."""
    weight: float = 1.0

    def known(self) -> list[Draw]:
        """Every task once, or none if they never end."""
        if not isinstance(self.tasks, list):
            return []
        return [Draw(self.env, position, task) for position, task in enumerate(self.tasks)]


class Cursor:
    """A cursor says how far a taskset is drawn. A finite one is shuffled each epoch; an endless one is read forward."""

    def __init__(self, taskset: Taskset, shuffle_seed: int | None) -> None:
        self.taskset = taskset
        self.drawn = 0
        self.mixed_since = 0
        """So many were drawn before the mix of tasksets became what it is."""
        self._shuffle_seed = shuffle_seed
        self._epoch = -1
        self._order: list[int] = []
        self._read = 0

    def progress(self, ahead: float) -> float:
        """Measures its draws against its share of the mix."""
        return (self.drawn - self.mixed_since + ahead) / self.taskset.weight

    @cached_property
    def digest(self) -> str:
        """This tells whether the same places hold the same tasks."""
        return hashlib.sha256(json.dumps([draw.key for draw in self.taskset.known()]).encode()).hexdigest()

    def at(self, position: int, picked: int | None = None) -> Task:
        tasks = self.taskset.tasks
        if not isinstance(tasks, list):
            return self._read_on(tasks, position)
        if picked is not None:
            return tasks[picked]
        epoch, offset = divmod(position, len(tasks))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = list(range(len(tasks)))
            if self._shuffle_seed is not None:
                random.Random(derive_seed(self._shuffle_seed, self.taskset.env, epoch)).shuffle(self._order)
        return tasks[self._order[offset]]

    def _read_on(self, tasks: Iterator[Task], position: int) -> Task:
        skipped = position - self._read
        self._read = position + 1
        try:
            for task in itertools.islice(tasks, skipped, None):
                return task
        except UsageError as error:
            if position == 0:
                raise
            raise RunError(f"task {position} cannot be read: {error}") from None  # No longer bad input at start-up.
        raise RunError(f"the taskset of {self.taskset.env} says that it is endless, but ended")


def check_has_lists(tasksets: list[Taskset]) -> None:
    for taskset in tasksets:
        if not isinstance(taskset.tasks, list):
            raise UsageError(
                f"task_sampler_path picks from a list, but the tasks of {taskset.env or 'the rollout function'} "
                "never end: give it an [[env]] with select.limit"
            )


class TaskSource:
    """The source draws each next task from a mix of tasksets, and remembers which are not settled yet."""

    def __init__(self, args: Config, tasksets: list[Taskset], sampler: TaskSampler | None = None) -> None:
        if sampler:
            check_has_lists(tasksets)
        self._sampler = sampler
        shuffle_seed = args.seed if args.shuffle else None
        self._cursors = {taskset.env: Cursor(taskset, shuffle_seed) for taskset in tasksets}
        self._again: deque[Draw] = deque()
        self._unsettled: dict[tuple[str | None, int], Draw] = {}

    def draw(self) -> Draw:
        if self._again:
            return self._again.popleft()
        # The environment furthest behind its share: the mix is exact, and needs no random state.
        cursor = min(self._cursors.values(), key=lambda each: each.progress(0.5))
        env, tasks = cursor.taskset.env, cursor.taskset.tasks
        picked = (
            self._sampler.pick(env, tasks, cursor.drawn) if self._sampler and env and isinstance(tasks, list) else None
        )
        draw = Draw(env, cursor.drawn, cursor.at(cursor.drawn, picked), picked=picked)
        cursor.drawn += 1
        self._unsettled[draw.env, draw.position] = draw
        return draw

    def upcoming(self, count: int) -> Iterator[Draw]:
        """About the next `count` draws, as far as they can be known without a sampler or an endless taskset."""
        total_weight = sum(cursor.taskset.weight for cursor in self._cursors.values())
        for env, cursor in self._cursors.items():
            if isinstance(cursor.taskset.tasks, list) and not self._sampler:
                share = math.ceil(count * cursor.taskset.weight / total_weight)
                yield from (Draw(env, place, cursor.at(place)) for place in range(cursor.drawn, cursor.drawn + share))

    def observe(self, draw: Draw, group: list[RolloutState]) -> None:
        """Shows the sampler a group that was played to its end."""
        if self._sampler and draw.env and draw.picked is not None:
            self._sampler.observe(draw.env, draw.picked, group)

    def settle(self, draw: Draw, *, discarded: bool = False) -> None:
        """A task whose rollouts were discarded for being slow is queued once more."""
        if discarded and not draw.requeued:
            again = replace(draw, requeued=True)
            self._unsettled[draw.env, draw.position] = again
            self._again.append(again)
        else:
            del self._unsettled[draw.env, draw.position]

    def state(self) -> dict[str, Any]:
        return {
            "drawn": [[env, cursor.drawn] for env, cursor in self._cursors.items()],
            "unsettled": [[draw.env, draw.position, draw.requeued, draw.picked] for draw in self._unsettled.values()],
            "sampler": self._sampler.state() if self._sampler else None,
            "mixed_since": [[env, cursor.mixed_since] for env, cursor in self._cursors.items()],
            "digests": [[env, cursor.digest] for env, cursor in self._cursors.items() if self._sampler],
        }

    def restore(self, state: dict[str, Any]) -> None:
        """What was handed out and not settled comes first. The mix and the tasksets may have changed since."""
        drawn, mixed_since = dict(state["drawn"]), dict(state.get("mixed_since", ()))
        cursors = self._cursors.values()
        for env, cursor in self._cursors.items():
            cursor.drawn = drawn.get(env, 0)
            cursor.mixed_since = mixed_since.get(env, 0)
        if max(each.progress(-0.5) for each in cursors) > min(each.progress(0.5) for each in cursors):
            for cursor in cursors:  # The mix is another, and whichever is behind in it would get every draw for long.
                cursor.mixed_since = cursor.drawn
        keeps_picks = self._sampler and state.get("sampler") and self._has_the_tasks_of(state)
        if self._sampler and keeps_picks:
            self._sampler.restore(state["sampler"])
        for env, position, requeued, *later_fields in state["unsettled"]:  # Format 1 has none.
            picked = next(iter(later_fields), None)
            if env in self._cursors and (picked is None or keeps_picks):
                task = self._cursors[env].at(position, picked)
                self._unsettled[env, position] = Draw(env, position, task, requeued, picked)
        self._again.extend(self._unsettled.values())

    def _has_the_tasks_of(self, state: dict[str, Any]) -> bool:
        """A sampler knows tasks by their places. Format 2 has no digests, so only a lost place shows there."""
        digests = dict(state.get("digests", ()))
        for env, cursor in self._cursors.items():
            picks = [each[3] for each in state["unsettled"] if each[0] == env and each[3] is not None]
            if digests.get(env, cursor.digest) != cursor.digest or max(picks, default=0) >= len(cursor.taskset.known()):
                log.warning("the tasks of %s are not those that the task sampler knew, so it starts anew", env)
                return False
        return True
