"""Tasks and samples on their way between processes. They are other people's objects, which may not pickle."""

import pickle
from dataclasses import dataclass, replace
from typing import NamedTuple

import cloudpickle

from harness.errors import RunError
from harness.rollout.tasks import Draw
from harness.state import Mode, RolloutState
from harness.store.json_text import plain

_FREE_FORM = ("episode", "rewards", "metrics", "messages", "metadata")


class UnknownTask(RunError):
    """The worker has no copy of a task that was only named, or cannot unpickle one that was sent."""


class Shelf(NamedTuple):
    """Where a worker keeps its own copy of a task."""

    mode: Mode
    env: str | None
    idx: int | None

    @classmethod
    def of(cls, mode: Mode, draw: Draw) -> "Shelf":
        return cls(mode, draw.env, draw.task.data.idx)


@dataclass(frozen=True)
class Parcel:
    """A task, or the name of one. A worker's own copy is better: it shares what the taskset's tasks share."""

    shelf: Shelf | None = None
    hash: str = ""
    pickled: bytes = b""


def named(mode: Mode, draw: Draw) -> Parcel:
    return Parcel(Shelf.of(mode, draw), draw.task.hash)


def whole(draw: Draw) -> Parcel:
    return Parcel(pickled=cloudpickle.dumps(draw.task))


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
