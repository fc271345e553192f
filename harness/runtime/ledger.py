"""Notes where this process's time goes, for a job's metrics. A worker hands its notes on to the job's process.

Times are by the wall clock, which the nodes of a cluster have in common.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

PAUSED = "paused"
"""This stands in the place of a server's name, for a time in which an update or the trainer held all requests."""
PROMPT_TOKENS = "prompt tokens"
CACHED_TOKENS = "cached tokens"
_SPANS_KEPT = 2**18
"""A program that only uses a loop never takes them."""


class Span(NamedTuple):
    server: str
    start: float
    end: float


class Notes(NamedTuple):
    totals: Counter[str]
    spans: list[Span]


_totals: Counter[str] = Counter()
_spans: deque[Span] = deque(maxlen=_SPANS_KEPT)
_open: Counter[str] = Counter()
_opened_at: dict[str, float] = {}


def add(name: str, amount: float) -> None:
    _totals[name] += amount  # type: ignore[assignment]


def set_busy(server: str, *, busy: bool) -> None:
    if busy:
        _opened_at.setdefault(server, time.time())
    elif server in _opened_at:
        _spans.append(Span(server, _opened_at.pop(server), time.time()))


@contextmanager
def busy(server: str) -> Iterator[None]:
    """The server has work for as long as any such block lasts."""
    _open[server] += 1
    set_busy(server, busy=True)
    try:
        yield
    finally:
        _open[server] -= 1
        set_busy(server, busy=_open[server] > 0)


def take() -> Notes:
    """Returns what has been noted since the last call. A span that is still open is cut here."""
    now = time.time()
    notes = Notes(_totals.copy(), [*_spans, *(Span(server, start, now) for server, start in _opened_at.items())])
    _totals.clear()
    _spans.clear()
    _opened_at.update(dict.fromkeys(_opened_at, now))
    return notes


def merge(notes: Notes) -> None:
    _totals.update(notes.totals)
    _spans.extend(notes.spans)
