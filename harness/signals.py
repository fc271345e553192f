"""SIGTERM, SIGUSR1 and Ctrl-C: save within the grace period, and exit ready to resume."""

import asyncio
import os
import signal
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from harness.aio import cancel

T = TypeVar("T")

EXIT_STOPPED = 75
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(Exception):
    pass


def _exit_now(*_: object) -> None:
    """Safe at any moment: files appear whole, and servers and boxes end with this process."""
    os.write(2, b"\x1b[?25h" * os.isatty(2) + b"stopped\n")  # A live display hides the cursor.
    os._exit(EXIT_STOPPED)


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in (_SIGNALS if main else ())}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def exiting_at_once() -> Any:
    """For the time when there is nothing to save."""
    return _handling(_exit_now)


class Stop:
    def __init__(self, grace_period_s: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()
        self._timer = threading.Timer(grace_period_s, _exit_now)
        self._timer.daemon = True
        self.requested = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        try:
            with _handling(self._on_signal):
                yield
        finally:
            self._timer.cancel()

    def _on_signal(self, number: int, frame: object) -> None:
        if not self.requested:
            self.requested = True
            self._timer.start()
            self._loop.call_soon_threadsafe(self._event.set)
            os.write(2, b"stopping: saving what was trained\n")
        elif number == signal.SIGINT:
            _exit_now()

    async def interrupts(self, work: Coroutine[Any, Any, T]) -> T:
        """`work`'s result, unless a signal comes first."""
        task, signalled = asyncio.ensure_future(work), asyncio.ensure_future(self._event.wait())
        try:
            if not self.requested:
                await asyncio.wait([task, signalled], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise Stopped
            return task.result()
        finally:
            await cancel(pending for pending in (task, signalled) if not pending.done())
