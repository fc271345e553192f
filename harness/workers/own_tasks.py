"""A worker's own copies of the tasks. Reading them also sets up whatever a taskset keeps in its module."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from harness.aio import Pace
from harness.errors import RunError
from harness.rollout.tasks import Draw, Task, Taskset
from harness.state import Mode

KEPT_OF_ENDLESS = 512
"""The latest so many. An older one is sent whole."""


class UnknownTask(RunError):
    """The worker has no copy of a task that was only named, or the task does not survive pickling."""


class DifferentTasks(UnknownTask):
    """The worker read other tasks than the job did."""


class TaskName(NamedTuple):
    """Stands in a draw for its task."""

    idx: int | None
    hash: str

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(task.data.idx, task.hash)


@dataclass
class _Shelf:
    tasks: dict[int | None, Task]
    """By their `idx`."""
    endless: Iterator[Task] | None = None
    read: int = 0
    kept: deque[int | None] = field(default_factory=deque)

    async def read_up_to(self, position: int) -> None:
        pace = Pace()
        while self.endless and self.read <= position:
            task = next(self.endless, None)
            if task is None:
                raise DifferentTasks
            self.read += 1
            self.tasks[task.data.idx] = task
            self.kept.append(task.data.idx)
            if len(self.kept) > KEPT_OF_ENDLESS:
                del self.tasks[self.kept.popleft()]
            await pace.breathe()


class OwnTasks:
    def __init__(self, tasksets: Iterable[tuple[Mode, Taskset]]) -> None:
        self._shelves = {
            (mode, taskset.env): _Shelf({task.data.idx: task for task in taskset.tasks})
            if isinstance(taskset.tasks, list)
            else _Shelf({}, endless=taskset.tasks)
            for mode, taskset in tasksets
        }

    async def find(self, mode: Mode, draw: Draw) -> Task:
        """The task that `draw` names."""
        name: TaskName = draw.task
        shelf = self._shelves[mode, draw.env]
        await shelf.read_up_to(draw.position)
        task = shelf.tasks.get(name.idx)
        if task is None and shelf.endless:
            raise UnknownTask
        if task is None or task.hash != name.hash:
            raise DifferentTasks
        return task
