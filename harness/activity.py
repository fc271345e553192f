"""What each rollout in this process is waiting for, so that a stuck run can say why."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Wait = tuple[str, float]
"""What a rollout waits for, and for how many seconds it has."""


class Activity:
    def __init__(self, what: str) -> None:
        self.set(what)

    def set(self, what: str) -> None:
        self.what = what
        self.since = time.monotonic()


_live: set[Activity] = set()
_current: ContextVar[Activity | None] = ContextVar("activity", default=None)


@contextmanager
def tracked(what: str) -> Iterator[Activity]:
    """Count the caller as one rollout in flight, in place of the call that it is part of."""
    activity = Activity(what)
    _live.discard(_current.get())
    _live.add(activity)
    token = _current.set(activity)
    try:
        yield activity
    finally:
        _current.reset(token)
        _live.discard(activity)


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    activity = _current.get() or Activity(what)
    before = activity.what
    activity.set(what)
    try:
        yield
    finally:
        if before != what:
            activity.set(before)


def waits() -> list[Wait]:
    return [(activity.what, time.monotonic() - activity.since) for activity in list(_live)]


def summarise(found: Iterable[Wait]) -> str:
    seconds: dict[str, list[float]] = {}
    for what, waited in found:
        seconds.setdefault(what, []).append(waited)
    return ", ".join(f"{what}: {len(s)} (longest {max(s):.0f} s)" for what, s in sorted(seconds.items()))
