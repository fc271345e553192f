"""SIGTERM, SIGUSR1 and Ctrl-C: save within the grace period, and exit ready to resume."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

EXIT_STOPPED = 75
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(SystemExit):
    """A signal ended the job in good order. Unless this is caught, the process exits with `EXIT_STOPPED`."""


@contextmanager
def ending_with_the_reader() -> Iterator[None]:
    """Lets `| head` end a command quietly. It suits only one that has nothing to save, and writes to no socket."""
    with _handling([signal.SIGPIPE], signal.SIG_DFL):
        yield
        sys.stdout.flush()


def _exit_now(*_: object) -> None:
    """Safe at any moment: files appear whole, and servers and boxes end with this process."""
    os.write(2, b"\x1b[?25h" * os.isatty(2) + b"stopped\n")  # A live display hides the cursor.
    os._exit(EXIT_STOPPED)


@contextmanager
def restoring_handlers() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


def exiting_at_once() -> AbstractContextManager[None]:
    """The command runs in this, for the time when there is nothing to save."""
    return _handling(STOP_SIGNALS, _exit_now)


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in (numbers if main else ())}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class Stop:
    """A request to stop. From the first signal on, the process has the grace period left, whatever it waits for."""

    def __init__(self, grace_period_s: float, doing: str = "saving what was trained") -> None:
        """`doing` tells the user what the grace period is for."""
        self.requested = False
        self._notice = f"stopping: {doing}\n".encode()
        self._loop = asyncio.get_running_loop()
        self._interruptible: asyncio.Task[object] | None = None
        self._timer = threading.Timer(grace_period_s, _exit_now)
        self._timer.daemon = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Takes over the signals that would end the process. A program's own handlers, as for Ctrl-C, stay."""
        fatal = [number for number in STOP_SIGNALS if signal.getsignal(number) in (signal.SIG_DFL, _exit_now)]
        try:
            with _handling(fatal, self._on_signal):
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
            os.write(2, self._notice)
        elif number == signal.SIGINT:
            _exit_now()

    def _interrupt(self) -> None:
        if task := self._interruptible:
            self._interruptible = None
            task.cancel()
