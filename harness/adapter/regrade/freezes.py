"""Ends a grader that blocks the event loop. In a job, a worker's monitor does that, but a regrade has no workers."""

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from weakref import WeakKeyDictionary

from harness.runtime.error_text import format_stack
from harness.runtime.scope import EpisodeScope, ScopeObserver

_TICKS = 10
"""They are counted in place of seconds, so that a process which was suspended does not look frozen."""


class _Frozen(BaseException):
    """This passes through a grader's `except Exception`."""


class FreezeWatch(ScopeObserver):
    """The watch interrupts any one step of an episode that lasts for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._step: list[EpisodeScope] | None = None
        """A new list for each step, with the scope whose code runs."""
        self._overdue: object = None
        self._reports: WeakKeyDictionary[EpisodeScope, str] = WeakKeyDictionary()

    def enter(self, scope: EpisodeScope) -> None:
        if threading.current_thread() is threading.main_thread():
            self._step = [scope]

    def leave(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._step = None

    def report_on(self, scope: EpisodeScope) -> str | None:
        """Says where the scope's code was interrupted, if it was."""
        return self._reports.get(scope)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Call it in the main thread, which alone takes signals."""
        ended = threading.Event()
        observer, EpisodeScope.observer = EpisodeScope.observer, self
        handler = signal.signal(signal.SIGUSR2, self._interrupt)  # A grader may use SIGALRM itself.
        thread = threading.Thread(target=self._watch, args=(ended, threading.get_ident()), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            signal.signal(signal.SIGUSR2, handler)
            EpisodeScope.observer = observer

    def _watch(self, ended: threading.Event, main_thread: int) -> None:
        seen, ticks = None, 0
        while not ended.wait(self._seconds / _TICKS):
            step = self._step
            seen, ticks = step, ticks + 1 if step and step is seen else 0
            if ticks >= _TICKS:
                self._overdue = step
                signal.pthread_kill(main_thread, signal.SIGUSR2)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if (step := self._step) and step is self._overdue:
            stack = format_stack(traceback.extract_stack(frame))
            self._reports[step[0]] = f"a grader blocked the event loop for {self._seconds:g} s\n{stack}"
            raise _Frozen
