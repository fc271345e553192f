"""Ties the requests of one agent's run, or of one call of a rollout function, together."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from harness.runtime.clocks import WorkClock

_numbers = itertools.count()


@dataclass(eq=False)
class Request:
    """This is a request that is under way. The engine notes here how long it has waited."""

    session: "Session"
    asked_at: float
    held_until: float | None
    """It is None while the request is held for room in a cache."""
    queued_s: float = 0.0
    """All its waits, once it is answered."""


current_request: ContextVar[Request | None] = ContextVar("request", default=None)


class Session:
    """An engine keeps a session's place in a server's cache between its turns, and its waits are on no deadline."""

    def __init__(self, clock: WorkClock, recent_queue_s: Callable[[], float], *, is_eval: bool) -> None:
        """`recent_queue_s` says how long the engine's servers have lately kept a request waiting."""
        self.is_eval = is_eval
        self.is_closed = False
        self.number = next(_numbers)
        self.on_close: list[Callable[[], None]] = []
        self.queued_s = 0.0
        """The waits of its answered requests."""
        self._clock = clock
        self._recent_queue_s = recent_queue_s
        self._given_up_s = 0.0
        self._open: set[Request] = set()

    @property
    def waited_s(self) -> float:
        """All its waits so far. A server reports its queue only with the reply, so until then that is estimated."""
        return self.queued_s + self._given_up_s + max(map(self._waited_s, self._open), default=0)

    def _waited_s(self, request: Request) -> float:
        now = self._clock.now()
        held_until = now if request.held_until is None else request.held_until
        return held_until - request.asked_at + min(now - held_until, self._recent_queue_s())

    @contextmanager
    def requesting(self) -> Iterator[Request]:
        """The block makes one request, and sets its `queued_s`."""
        now = self._clock.now()
        request = Request(self, now, now)
        self._open.add(request)
        token = current_request.set(request)
        try:
            yield request
            self.queued_s += request.queued_s
        except BaseException:
            self._given_up_s += self._waited_s(request)
            raise
        finally:
            current_request.reset(token)
            self._open.remove(request)

    def close(self) -> None:
        self.is_closed = True
        while self.on_close:
            self.on_close.pop()()
