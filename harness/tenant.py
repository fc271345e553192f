"""Other people's code on our event loop: held to a deadline, and unable to end the process by raising."""

import asyncio
import contextlib
import contextvars
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from types import TracebackType
from typing import Any, ClassVar, Self, TypeVar

from harness.aio import CLEAN_UP_S, WorkClock, cancel
from harness.errors import describe, first_error, format_stack
from harness.seeds import OwnDraws

T = TypeVar("T")
_MOST_RIVALS = 20
"""Threads take turns at the interpreter's lock. One that gets this share of the time counts as computing."""

current_tenant: contextvars.ContextVar["Tenant | None"] = contextvars.ContextVar("tenant", default=None)


class Overdue(Exception):
    """A tenant has met its deadline. The message says where it was."""


class Escaped(Exception):
    """Stands for what `except Exception` would let through, such as `SystemExit`."""


class Contained:
    """Inside `with`, code raises only an `Exception`, a real cancellation, or a real Ctrl-C."""

    def __enter__(self) -> None:
        self._task = asyncio.current_task()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        task = self._task
        if error is None or isinstance(error, Exception) or task is None:
            return
        is_cancelled = isinstance(error, asyncio.CancelledError) and task.cancelling()
        is_collected = asyncio.current_task(task.get_loop()) is not task
        may_be_ctrl_c = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_cancelled or is_collected or (may_be_ctrl_c and isinstance(error, KeyboardInterrupt)):
            return
        first = first_error(error)
        where = traceback.extract_tb(first.__traceback__ or trace)[-1]
        raise Escaped(f"{describe(first)} ({where.filename}:{where.lineno})") from error


class Observer:
    """Is told whose code runs. A worker process puts its own in `Tenant.observer`."""

    def admit(self, tenant: "Tenant") -> None:
        """`tenant` is about to start."""

    def enter(self, tenant: "Tenant") -> None:
        """The calling thread runs `tenant`'s code, until it calls `leave`."""

    def leave(self) -> None:
        pass

    def left_behind(self, is_running: Callable[[], bool]) -> None:
        """Code that nobody waits for goes on, and only the end of the process can stop it."""


class Tenant:
    """One episode, or one call of a custom rollout function, with all the tasks and threads that it starts."""

    observer = Observer()

    def __init__(self, clock: WorkClock, seconds: float, draws: OwnDraws | None = None) -> None:
        self.draws = draws
        self.has_ended = False
        """Tasks that it started may go on, as one that serves all rollouts does. They are then nobody's."""
        self.number = 0
        """The observer's name for it."""
        self.tasks: dict[asyncio.Task[Any], None] = {}
        """Oldest first. Only a `FairLoop` notes those that it starts."""
        self.threads: set[int] = set()
        self._clock = clock
        self._seconds = seconds
        self._end = clock.now() + seconds
        self._loop = asyncio.get_running_loop()
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._timer = self._loop.call_later(seconds, self._check_deadline)

    @property
    def seconds_left(self) -> float:
        return self._end - self._clock.now(self._loop)

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Raises `Overdue` at the deadline, even if `work` ignores its cancellation."""

        async def contained() -> T:
            with Contained():
                return await work()

        self.observer.admit(self)
        context = contextvars.copy_context()
        context.run(current_tenant.set, self)
        task = asyncio.create_task(contained(), context=context)
        self.tasks[task] = None
        task.add_done_callback(self._wake)
        try:
            await self._over
            if not task.done():
                overdue = Overdue(f"not finished in {self._seconds:g} s\n{self.stack()}")
                await cancel([task], CLEAN_UP_S)
                raise overdue
        except asyncio.CancelledError:
            await cancel([task])
            raise
        finally:
            self.has_ended = True
            self._timer.cancel()
            self.tasks.clear()
            if not task.done():
                self.observer.left_behind(lambda: not task.done())
        if task.cancelled():
            raise Escaped("it cancelled its own task")
        return task.result()

    def __enter__(self) -> None:
        """Around each of its steps on a `FairLoop`."""
        self.observer.enter(self)
        if self.draws:
            self.draws.resume()

    def __exit__(self, *exception: object) -> None:
        if self.draws:
            self.draws.suspend()
        self.observer.leave()

    def charge(self, seconds: float) -> None:
        """For holding the event loop, whose clock stood still meanwhile."""
        self._end -= seconds
        if not self._over.done():
            self._check_deadline()

    def _check_deadline(self) -> None:
        self._timer.cancel()
        if (left := self.seconds_left) > 0:
            self._timer = self._loop.call_later(max(left, 0.02), self._check_deadline)
        else:
            self._wake()

    def _wake(self, *_: object) -> None:
        if not self._over.done():
            self._over.set_result(None)

    def stack(self) -> str:
        """Where it is now: in a thread, or else in its newest task, for which the others usually wait."""
        frames = sys._current_frames()
        for thread in frames.keys() & set(self.threads):
            return format_stack(traceback.extract_stack(frames[thread]))
        waiting = [task for task in self.tasks if not task.done()]
        return format_stack(list(_awaited_in(waiting[-1]))) if waiting else ""


def _awaited_in(task: asyncio.Task[Any]) -> Iterator[traceback.FrameSummary]:
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        yield traceback.FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        coroutine = coroutine.cr_await


class Errand:
    """Work that the current tenant sends to another thread. Make it here, and enter it there."""

    running: ClassVar[set["Errand"]] = set()

    def __init__(self) -> None:
        self._tenant = current_tenant.get()
        self._is_running = False
        self._cpu_clock: int | None = None
        self._cpu_s = 0.0

    def __enter__(self) -> Self:
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_s = time.thread_time()
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._is_running = True
        if tenant := self._tenant:
            tenant.threads.add(threading.get_ident())
            self.running.add(self)
            tenant.observer.enter(tenant)
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_running = False
        if tenant := self._tenant:
            tenant.observer.leave()
            tenant.threads.discard(threading.get_ident())
            self.running.discard(self)

    def charge_if_computing(self, stalled_s: float) -> None:
        """A thread that computes through a stall of the event loop is not held up by it, and may be its cause."""
        if self._tenant and self._cpu_clock is not None:
            before = self._cpu_s
            with contextlib.suppress(OSError):  # It has just ended.
                self._cpu_s = time.clock_gettime(self._cpu_clock)
            if computed_s := self._cpu_s - before:
                self._tenant.charge(min(stalled_s, _MOST_RIVALS * computed_s))

    def follow(self, result: asyncio.Future[T]) -> asyncio.Future[T]:
        """A thread cannot be cancelled, so one that outlasts the wait for its `result` is reported."""

        def on_done(_: object) -> None:
            if result.cancelled():
                result.get_loop().call_later(CLEAN_UP_S, Tenant.observer.left_behind, lambda: self._is_running)

        if self._tenant:
            result.add_done_callback(on_done)
        return result
