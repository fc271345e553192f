"""Measures how much of a run's time went on the model's own turns and commands, and ends the run at a deadline."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from harness.runtime.clocks import WorkClock


class RunTimer:
    """The model's time starts with its first request. A request or a toolset's call counts once it is answered."""

    def __init__(self, clock: WorkClock, queued_s: Callable[[], float]) -> None:
        self._queued_s = queued_s
        self._limit: tuple[float, Callable[[], None]] | None = None
        self._watch: asyncio.TimerHandle | None = None
        self._clock = clock
        self._acted_s = 0.0
        self._acting_since: float | None = None
        self._start_up_s: float | None = None
        self._unanswered_s = 0.0
        self._waiting_since: list[float] = []
        self._cut_off: asyncio.Timeout | None = None

    @property
    def agent_s(self) -> float:
        """All the time for which the agent has acted."""
        return self._acted_s + (0 if self._acting_since is None else self._clock.now() - self._acting_since)

    @property
    def unqueued_s(self) -> float:
        return self.agent_s - self._queued_s()

    def limit(self, seconds: float, on_timeout: Callable[[], None]) -> None:
        """Cuts the agent off once it has acted for so long, apart from its time in queues."""
        self._limit = seconds, on_timeout

    def _check_limit(self) -> None:
        if self._limit:
            seconds, on_timeout = self._limit
            if (left := seconds - self.unqueued_s) > 0:
                self._watch = asyncio.get_running_loop().call_later(max(left, 0.02), self._check_limit)
            else:
                on_timeout()
                self.cut_off()

    @property
    def answered_s(self) -> float:
        """That time, less the agent's start and the waits that got no answer."""
        if self._start_up_s is None:
            return 0.0
        waiting_s = self.agent_s - min(self._waiting_since, default=self.agent_s)
        return self.agent_s - self._start_up_s - self._unanswered_s - waiting_s

    @asynccontextmanager
    async def acting(self) -> AsyncIterator[None]:
        """The agent acts in this block, which `cut_off` ends without an error."""
        self._acting_since = self._clock.now()
        try:
            async with asyncio.timeout(None) as cut_off:
                self._cut_off = cut_off
                self._check_limit()
                yield
        except Exception:
            if not cut_off.expired():
                raise
        finally:
            if self._watch:
                self._watch.cancel()
            self._acted_s = self.agent_s
            self._acting_since = self._cut_off = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The agent waits in this block for something of ours, which may have stalled."""
        since = self.agent_s
        if self._start_up_s is None:
            self._start_up_s = since
        self._waiting_since.append(since)
        try:
            yield
        except BaseException:
            self._unanswered_s += self.agent_s - since
            raise
        finally:
            self._waiting_since.remove(since)

    def cut_off(self) -> None:
        if self._cut_off and not self._cut_off.expired():
            self._cut_off.reschedule(asyncio.get_running_loop().time())
