"""Tasks and samples on their way between processes. They are other people's objects, which may not pickle."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import cloudpickle

from harness.errors import RunError, describe
from harness.rollout.tasks import Draw, Task
from harness.rollout.workers import Assignment
from harness.state import Mode, RolloutState
from harness.store.json_text import plain

_FREE_FORM = ("episode", "rewards", "metrics", "messages", "metadata")


class UnknownTask(RunError):
    """The worker has no copy of a task that was only named, or the task does not survive pickling."""


class Shelf(NamedTuple):
    """Where a worker keeps its own copy of a task."""

    mode: Mode
    env: str | None
    idx: int | None

    @classmethod
    def of(cls, mode: Mode, draw: Draw) -> "Shelf":
        return cls(mode, draw.env, draw.task.data.idx)


class _Name(NamedTuple):
    shelf: Shelf
    hash: str


def with_named_task(assignment: Assignment) -> bytes:
    """A worker's own copy is best: it need not pickle, and shares what the taskset's tasks share."""
    draw = assignment.draw
    name = _Name(Shelf.of(assignment.mode, draw), draw.task.hash)
    return pickle.dumps(replace(assignment, draw=replace(draw, task=name)))


def with_whole_task(assignment: Assignment) -> bytes:
    try:
        return cloudpickle.dumps(assignment)
    except Exception as error:
        raise UnknownTask(describe(error)) from None


def unpack(own_tasks: Mapping[Shelf, Task], parcel: bytes) -> Assignment:
    try:
        assignment: Assignment = pickle.loads(parcel)
    except Exception as error:
        raise UnknownTask(describe(error)) from None
    name = assignment.draw.task
    if not isinstance(name, _Name):
        return assignment
    task = own_tasks.get(name.shelf)
    if task is None or task.hash != name.hash:
        raise UnknownTask
    return replace(assignment, draw=replace(assignment.draw, task=task))


def pack_samples(samples: list[RolloutState], *, may_hold_anything: bool) -> bytes:
    """What cannot travel as it is goes as the store would keep it."""
    try:
        if not may_hold_anything:
            return pickle.dumps(samples, pickle.HIGHEST_PROTOCOL)
        packed = cloudpickle.dumps(samples)
        pickle.loads(packed)  # Many exceptions pickle, and then do not load.
        return packed
    except Exception:
        return pickle.dumps([_plain(sample) for sample in samples], pickle.HIGHEST_PROTOCOL)


def _plain(sample: RolloutState) -> RolloutState:
    changes = {name: plain(getattr(sample, name)) for name in _FREE_FORM}
    return replace(sample, error=sample.error and plain(sample.error), **changes)
