"""Pickles tasks and samples for other processes. They are other people's objects, which may not pickle."""

import contextlib
import functools
import inspect
import io
import pickle
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle

from harness.errors import RunError
from harness.rollout.tasks import Task
from harness.rollout.workers import Assignment
from harness.runtime.error_text import describe
from harness.state import RolloutGroup, RolloutState, conversations_of
from harness.state.conversations import Conversation
from harness.store.json_text import plain

_FREE_FORM = ("episode", "rewards", "metrics", "messages", "metadata", "tools", "task_data")


class UnknownTask(RunError):
    """The worker has no copy of a task that was only named, or the task does not survive pickling."""


class DifferentTasks(UnknownTask):
    """The worker read other tasks than the job did."""


class TaskName(NamedTuple):
    """This stands in a draw for its task."""

    idx: int | None
    digest: str


def with_named_task(assignment: Assignment, name: TaskName) -> bytes:
    """A worker's own copy is best: it need not pickle, and shares what the taskset's tasks share."""
    return pickle.dumps(replace(assignment, draw=replace(assignment.draw, task=name)))


def why_unsendable(task: Task) -> str | None:
    try:
        pack_with_code(task)
    except Exception as error:
        return describe(error)
    return None


def with_whole_task(assignment: Assignment) -> bytes:
    try:
        return pack_with_code(assignment)
    except Exception as error:
        raise UnknownTask(describe(error)) from None


@functools.lru_cache(64)  # A group's episodes arrive as equal bytes, and so share one task object.
def unpack(packed: bytes) -> Assignment:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise UnknownTask(describe(error)) from None


class _ProgramPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle leaves out a global that stands only in a quoted annotation, from which a tool's schema is made.
        if inspect.isfunction(value) and value.__module__ == "__main__":
            with contextlib.suppress(NameError):
                value.__annotations__ = inspect.get_annotations(value, eval_str=True)
        return super().reducer_override(value)


def pack_with_code(value: object) -> bytes:
    """The classes and functions of the calling script or notebook travel by value."""
    packed = io.BytesIO()
    _ProgramPickler(packed).dump(value)
    return packed.getvalue()


def pack_group(group: RolloutGroup) -> bytes:
    """What cannot travel as it is goes as the store would keep it."""
    for dumps in (pickle.dumps, cloudpickle.dumps):  # The first is three times as fast.
        with contextlib.suppress(Exception):
            packed = dumps(group)
            pickle.loads(packed)  # Many exceptions pickle, and then do not load.
            return packed
    return pickle.dumps(RolloutGroup(map(_plain, group), map(_plain, group.dropped)))


def _plain(sample: RolloutState) -> RolloutState:
    changes = {name: plain(getattr(sample, name)) for name in _FREE_FORM}
    held = conversations_of(sample) if sample.conversations else []  # Marks for `messages` need the manager's labels.
    changes["conversations"] = [Conversation(plain(each), plain(each.tools)) for each in held]
    return replace(sample, error=sample.error and plain(sample.error), **changes)
