"""Tracks what each rollout of this job waits for, so that a stuck run can say why, and a step where its time went."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

from harness.runtime import ledger

log = logging.getLogger(__name__)

KINDS = ("queue", "setup", "model", "tool", "grader")
"""Each second of an episode is of one of these kinds."""
EPISODES = "episodes"
_KIND_OF_STAGE = {"environment": "setup", "agent": "tool", "grader": "grader"}


class Wait(NamedTuple):
    what: str
    rollouts: int
    longest_s: float


class Activity:
    """An activity says what a rollout waits for, and since when. It adds up its seconds by kind."""

    def __init__(self, stage: str) -> None:
        self.rollouts = 1
        self.what = self._stage = stage
        self.since = self._counted_to = time.monotonic()
        self.seconds = dict.fromkeys(KINDS, 0.0)
        self._waits: list[tuple[str, str | None]] = []
        """Each has its kind, or None if that is the stage's."""

    def set(self, stage: str) -> None:
        self._count()
        self._stage = stage
        self.what = self._waits[-1][0] if self._waits else stage
        self.since = self._counted_to

    @contextmanager
    def waiting_for(self, what: str, kind: str | None = None) -> Iterator[None]:
        """Of waits that overlap, the latest counts."""
        self._count()
        self._waits.append((what, kind))
        self.what, self.since = what, self._counted_to
        try:
            yield
        finally:
            self._count()
            self._waits.remove((what, kind))
            if (before := self._waits[-1][0] if self._waits else self._stage) != what:
                self.what, self.since = before, self._counted_to

    def was_queued(self, seconds: float) -> None:
        """Takes so much of the model's time for a queue's, which shows only with the reply."""
        seconds = min(seconds, self.seconds["model"])
        self.seconds["model"] -= seconds
        self.seconds["queue"] += seconds

    def add_to_ledger(self) -> None:
        self._count()
        ledger.add(EPISODES, 1)
        for kind, seconds in self.seconds.items():
            ledger.add(kind, seconds)

    def _count(self) -> None:
        now = time.monotonic()
        kind = next((kind for _, kind in reversed(self._waits) if kind), None)
        self.seconds[kind or _KIND_OF_STAGE.get(self._stage, "queue")] += now - self._counted_to
        self._counted_to = now


_live: set[Activity] = set()
_current: ContextVar[Activity | None] = ContextVar("activity", default=None)
_elsewhere: set[Callable[[], Iterable[Wait]]] = set()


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


def current_activity() -> Activity:
    return _current.get() or Activity("nothing")


def waiting_for(what: str, kind: str | None = None) -> AbstractContextManager[None]:
    activity = _current.get()
    return activity.waiting_for(what, kind) if activity else nullcontext()


@contextmanager
def including(source: Callable[[], Iterable[Wait]]) -> Iterator[None]:
    """`source` knows the waits in another process. Any thread may call it."""
    _elsewhere.add(source)
    try:
        yield
    finally:
        _elsewhere.discard(source)


def waits() -> list[Wait]:
    """One for each thing that is waited for."""
    now = time.monotonic()
    here = [(activity.what, activity.rollouts, now - activity.since) for activity in list(_live) if activity.rollouts]
    merged: dict[str, Wait] = {}
    for what, rollouts, seconds in (*here, *(wait for source in list(_elsewhere) for wait in source())):
        _, others, longest = merged.get(what, (what, 0, 0.0))
        merged[what] = Wait(what, others + rollouts, max(longest, seconds))
    return sorted(merged.values())


def summary() -> str:
    return ", ".join(f"{wait.what}: {wait.rollouts} (longest {wait.longest_s:.0f} s)" for wait in waits())


@contextmanager
def warning_of_stalls(seconds: float) -> Iterator[Callable[[], None]]:
    """Yields a function to call when a group finishes. It warns from a thread, as the event loop may be blocked."""
    progress = Activity("progress")
    done = threading.Event()

    def watch() -> None:
        warned_at = 0.0
        while not done.wait(max(progress.since, warned_at) + seconds - time.monotonic()):
            now = time.monotonic()
            if now >= max(progress.since, warned_at) + seconds:
                warned_at = now
                stalled = (now - progress.since) // seconds * seconds
                log.warning("no group has finished for %g s; rollouts wait for %s", stalled, summary())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: progress.set("progress")
    finally:
        done.set()
