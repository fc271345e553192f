"""SIGTERM, SIGUSR1 and Ctrl-C: save within the grace period, and exit ready to resume."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

EXIT_STOPPED = 75
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(Exception):
    """A signal ended the run, which is saved."""


def _exit_now(*_: object) -> None:
    """Safe at any moment: files appear whole, and servers and boxes end with this process."""
    os.write(2, b"\x1b[?25h" * os.isatty(2) + b"stopped\n")  # A live display hides the cursor.
    os._exit(EXIT_STOPPED)


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in (STOP_SIGNALS if main else ())}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def exiting_at_once() -> AbstractContextManager[None]:
    """For the time when there is nothing to save."""
    return _handling(_exit_now)


class Stop:
    """A request to stop. From the first signal on, the process has the grace period left, whatever it waits for."""

    def __init__(self, grace_period_s: float) -> None:
        self.requested = False
        self._loop = asyncio.get_running_loop()
        self._interruptible: asyncio.Task[object] | None = None
        self._timer = threading.Timer(grace_period_s, _exit_now)
        self._timer.daemon = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        try:
            with _handling(self._on_signal):
                yield
        finally:
            self._timer.cancel()

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """A signal cancels whatever the block awaits, and the block then ends as if it were finished."""
        task = asyncio.current_task()
        assert task
        self._interruptible = task
        try:
            yield
        except asyncio.CancelledError:
            if not self.requested:
                raise
        finally:
            if self._interruptible is None:
                task.uncancel()
            self._interruptible = None

    def _on_signal(self, number: int, frame: object) -> None:
        if not self.requested:
            self.requested = True
            self._timer.start()
            self._loop.call_soon_threadsafe(self._interrupt)
            os.write(2, b"stopping: saving what was trained\n")
        elif number == signal.SIGINT:
            _exit_now()

    def _interrupt(self) -> None:
        if task := self._interruptible:
            self._interruptible = None
            task.cancel()
