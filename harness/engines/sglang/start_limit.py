"""Starts no more episodes than the caches can soon take. One that started early would hold a box, and time out."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness.engines.sglang.admission import CacheAdmission

_AHEAD = 1.25


class StartLimit:
    """The limit is what the caches are expected to hold, and rises for as long as no request waits for room."""

    def __init__(self, admission: CacheAdmission) -> None:
        self._admission = admission
        self._running = 0
        self._beyond = 0
        self._queues: dict[bool, deque[asyncio.Future[None]]] = {True: deque(), False: deque()}
        """Those of an eval go first."""
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def place(self, *, is_eval: bool) -> AsyncIterator[None]:
        """Waits for another episode's end, or for the limit to rise."""
        turn = asyncio.get_running_loop().create_future()
        self._queues[is_eval].append(turn)
        self._let_start()
        try:
            await turn
            yield
        finally:
            if turn.done() and not turn.cancelled():
                self._running -= 1
                self._let_start()

    def _limit(self) -> float:
        admission = self._admission
        if not (admission.has_histories and admission.growth.mean > 0):
            return math.inf
        room = sum(map(admission.budget, admission.capacities))
        return 1 + _AHEAD * room / admission.growth.mean + self._beyond

    def _let_start(self) -> None:
        limit = self._limit()
        for queue in self._queues.values():
            while queue and self._running < limit:
                if not (turn := queue.popleft()).done():
                    turn.set_result(None)
                    self._running += 1
        if any(self._queues.values()) and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self._admission.turn_s, self._adjust)

    def _adjust(self) -> None:
        """With slow tools or graders, more episodes are needed than fit at once."""
        self._timer = None
        spare = 1 + self._running // 4
        waiting = self._admission.waiting
        self._beyond = max(0, self._beyond + (spare if not waiting else min(0, spare - waiting)))
        self._let_start()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
