"""Admits rollouts with boxes against this node's memory, over all of the user's processes.

Each holds a lock on a stretch of one empty file, as long as its share of the memory. The kernel frees it on any exit.
"""

import asyncio
import fcntl
import functools
import os
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psutil

from harness.hardware.memory import usable_memory
from harness.runtime.activity import waiting_for
from harness.runtime.logs import warn_once
from loops.linux.kernel import F_OFD_GETLK, F_OFD_SETLK

LEDGER = "/dev/shm/harness-boxes-{user}"
WHOLE = 2**30
_QUEUE_LOCK = WHOLE + 1
LOW_SHARE = 0.1
"""While less than this much of the node's memory is free, a process that has a box starts no other."""
RETRY_S = 0.05
_LOCK = struct.Struct("hhqqi4x")


@functools.cache
def _node_mb() -> float:
    return usable_memory() / 2**20


class MemoryAdmission:
    """This reserves a share of the node's memory for each rollout's boxes."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._admitted = 0
        self._next = 0

    @asynccontextmanager
    async def room_for(self, memory_mb: int, overcommit: float) -> AsyncIterator[None]:
        length = max(1, min(WHOLE, int(WHOLE * memory_mb / (_node_mb() * overcommit))))
        ledger = os.open(LEDGER.format(user=os.geteuid()), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            with waiting_for("the node's memory", "queue"):
                async with self._queue:
                    await self._wait_for_room(ledger, length)
            self._admitted += 1
            try:
                yield
            finally:
                self._admitted -= 1
        finally:
            _unlock(ledger, 0)  # Closing is not enough, as a fork may have it too.
            os.close(ledger)

    async def _wait_for_room(self, ledger: int, length: int) -> None:
        """Polls until rollouts' ends have freed enough. Processes take turns, or a large box would wait for ever."""
        while not _lock(ledger, _QUEUE_LOCK, 1):
            await asyncio.sleep(RETRY_S / 10)
        while not self._reserve(ledger, length):
            await _wait()
        _unlock(ledger, _QUEUE_LOCK)
        while self._admitted and _is_low():
            await _wait()

    def _reserve(self, ledger: int, length: int) -> bool:
        """Looks on from the last reservation, and then from the beginning."""
        for start in (self._next, 0):
            while start + length <= WHOLE:
                if _lock(ledger, start, length):
                    self._next = start + length
                    return True
                wanted = _LOCK.pack(fcntl.F_WRLCK, 0, start, length, 0)
                kind, _, held_from, held, _ = _LOCK.unpack(fcntl.fcntl(ledger, F_OFD_GETLK, wanted))
                start = start if kind == fcntl.F_UNLCK else held_from + held
        return False


def _lock(ledger: int, start: int, length: int) -> bool:
    try:
        fcntl.fcntl(ledger, F_OFD_SETLK, _LOCK.pack(fcntl.F_WRLCK, 0, start, length, 0))
    except BlockingIOError:
        return False
    return True


def _unlock(ledger: int, start: int) -> None:
    """Unlocks from `start` to the end."""
    fcntl.fcntl(ledger, F_OFD_SETLK, _LOCK.pack(fcntl.F_UNLCK, 0, start, 0, 0))


async def _wait() -> None:
    warn_once("rollouts wait for this node's memory; see env.sandbox.overcommit")
    await asyncio.sleep(RETRY_S)


def _is_low() -> bool:
    memory = psutil.virtual_memory()
    return memory.available < LOW_SHARE * memory.total
