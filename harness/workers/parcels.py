"""Tasks and samples on their way between processes. They are other people's objects, which may not pickle."""

import functools
import pickle
from dataclasses import replace

import cloudpickle

from harness.errors import describe
from harness.rollout.workers import Assignment
from harness.state import RolloutState
from harness.store.json_text import plain
from harness.workers.own_tasks import TaskName, UnknownTask

_FREE_FORM = ("episode", "rewards", "metrics", "messages", "metadata", "tools", "task_data")


def with_named_task(assignment: Assignment) -> bytes:
    """A worker's own copy is best: it need not pickle, and shares what the taskset's tasks share."""
    draw = assignment.draw
    return pickle.dumps(replace(assignment, draw=replace(draw, task=TaskName.of(draw.task))))


def with_whole_task(assignment: Assignment) -> bytes:
    try:
        return cloudpickle.dumps(assignment)
    except Exception as error:
        raise UnknownTask(describe(error)) from None


@functools.lru_cache(64)  # A group's episodes come in equal parcels, and so share one task object.
def unpack(parcel: bytes) -> Assignment:
    try:
        return pickle.loads(parcel)
    except Exception as error:
        raise UnknownTask(describe(error)) from None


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
