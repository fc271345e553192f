"""A command's output, read as it comes, in bounded memory."""

import asyncio
import os
import re
from collections.abc import Callable

FLOOD_BYTES = 2**26
"""After this much the pipe is closed, which ends most writers."""


class Clipped:
    """Keeps the first and last `limit / 2` bytes."""

    def __init__(self, limit: int) -> None:
        self.total = 0
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        self.total += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: max(0, len(self._tail) - self._half)]

    def remove(self, pattern: re.Pattern[bytes], *, only_at_the_end: bool = False) -> None:
        for part in [self._tail or self._head] if only_at_the_end else [self._head, self._tail]:
            kept = pattern.sub(b"", part)
            self.total -= len(part) - len(kept)
            part[:] = kept

    def text(self) -> str:
        cut = self.total - len(self._head) - len(self._tail)
        note = f"\n[output clipped: {cut} bytes left out]\n".encode() if cut else b""
        return (self._head + note + self._tail).decode(errors="replace")


class Pipe:
    """Stays open after its command ends, so that a background process may go on writing."""

    def __init__(self, limit: int, on_flood: Callable[[], None] | None = None, *, is_endless: bool = False) -> None:
        """With `on_flood`, a flood does not close it: it is left unread until `take`. An endless one has no floods."""
        self._is_endless = is_endless
        self.output = Clipped(limit)
        self._limit = limit
        self._on_flood = on_flood
        self._fd, self.write_end = os.pipe()
        os.set_blocking(self._fd, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, self._read)

    @property
    def is_open(self) -> bool:
        return self._fd >= 0

    @property
    def is_flooded(self) -> bool:
        return self.output.total > FLOOD_BYTES and not self._is_endless

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, 2**16)
        except BlockingIOError:
            return False
        self.output.add(data)
        if data and self.is_flooded and self._on_flood:
            self._loop.remove_reader(self._fd)
            self._on_flood()
        elif not data or self.is_flooded:
            self.close()
        return self.is_open

    def take(self) -> Clipped:
        """What has been written since the last call."""
        for _ in range(17):  # A pipe holds a megabyte at most.
            if not (self.is_open and self._read()):
                break
        if self.is_open and self.is_flooded:
            self._loop.add_reader(self._fd, self._read)
        written = self.output
        self.output = Clipped(self._limit)
        return written

    def finish(self) -> Clipped:
        """What the command wrote. Whatever comes later is dropped."""
        self._limit = 0
        return self.take()

    def close(self) -> None:
        if self.is_open:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = -1
