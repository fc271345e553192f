"""Waiting, with a deadline and without blocking the event loop."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

CLEAN_UP_S = 3
BREATH_S = 0.001
SWITCH_S = 0.0005
_SLICES = 50


async def in_thread(fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(OWN_THREADS, functools.partial(fn, *args, **kwargs))


def start_thread(fn: Callable[..., T], *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
    """Run `fn` on a thread of its own: any number overlap, and one that hangs cannot hold up exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(fn(*args, **kwargs))
        except StopIteration as error:  # A future cannot carry one, and would never finish.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


class _OwnThreads(concurrent.futures.Executor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        return start_thread(fn, *args, **kwargs)


OWN_THREADS = _OwnThreads()


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


async def cancel(tasks: Iterable[asyncio.Future[Any]], seconds: float = 30) -> None:
    """Cancel `tasks`, and give them a bounded time to clean up."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
    if tasks:
        await asyncio.wait(tasks, timeout=seconds)


async def clean_up(work: Iterable[Awaitable[object]]) -> None:
    """For use on a way out, which must not hang: what is not done in a moment goes on by itself, and none raises."""
    await asyncio.wait([asyncio.gather(*work, return_exceptions=True)], timeout=CLEAN_UP_S)


async def uninterrupted(work: Awaitable[T]) -> T:
    """`work` runs to its end. If the caller is cancelled meanwhile, that takes effect afterwards."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


@contextmanager
def sharing_the_gil_often() -> Iterator[None]:
    """The event loop waits for the GIL after each system call, so a busy thread stalls it for many intervals."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_S)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


class Pace:
    """For a long loop that may never have to wait."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    async def breathe(self) -> None:
        """Let the event loop run, every few milliseconds."""
        if time.monotonic() - self._since > BREATH_S:
            await asyncio.sleep(0)
            self._since = time.monotonic()


@asynccontextmanager
async def patient_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but on any event loop a stall costs no more than a fiftieth of the time."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(slices_left: int) -> None:
        nonlocal timer
        if slices_left:
            timer = loop.call_later(seconds / _SLICES, tick, slices_left - 1)
        else:
            scope.reschedule(loop.time())

    async with asyncio.timeout(None) as scope:
        timer = loop.call_later(seconds / _SLICES, tick, _SLICES - 1)
        try:
            yield
        finally:
            timer.cancel()


class WorkClock:
    """The event loop's clock, less the time of weight updates, which count toward no deadline."""

    def __init__(self) -> None:
        self._paused_s = 0.0
        self._paused_at: float | None = None

    def now(self, loop: asyncio.AbstractEventLoop | None = None) -> float:
        """Another thread than the event loop's must name it."""
        paused_at = self._paused_at
        return ((loop or asyncio.get_running_loop()).time() if paused_at is None else paused_at) - self._paused_s

    def set_paused(self, paused: bool) -> None:
        if paused and self._paused_at is None:
            self._paused_at = asyncio.get_running_loop().time()
        elif not paused and self._paused_at is not None:
            self._paused_s += asyncio.get_running_loop().time() - self._paused_at
            self._paused_at = None

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """As `asyncio.timeout`, by this clock."""
        loop = asyncio.get_running_loop()
        end = self.now() + seconds
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := end - self.now()) > 0:
                timer = loop.call_later(max(left, 0.02), check)
            else:
                scope.reschedule(loop.time())

        async with asyncio.timeout(None) as scope:
            timer = loop.call_later(seconds, check)
            try:
                yield scope
            finally:
                timer.cancel()
