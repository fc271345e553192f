"""Waiting, with a deadline and without blocking the event loop."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")

CLEAN_UP_S = 3


async def in_thread(fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    return await asyncio.wrap_future(start_thread(fn, *args, **kwargs))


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


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel `tasks`, and give them a bounded time to clean up."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
    if tasks:
        await asyncio.wait(tasks, timeout=30)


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


class WorkClock:
    """A clock that stands still during weight updates, so that they count toward no deadline."""

    def __init__(self) -> None:
        self._paused_s = 0.0
        self._paused_at: float | None = None

    def now(self) -> float:
        return (time.monotonic() if self._paused_at is None else self._paused_at) - self._paused_s

    def set_paused(self, paused: bool) -> None:
        if paused and self._paused_at is None:
            self._paused_at = time.monotonic()
        elif not paused and self._paused_at is not None:
            self._paused_s += time.monotonic() - self._paused_at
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
