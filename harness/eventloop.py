"""The event loop of a job's processes. Its clock runs only while rollouts can, so every timeout on it is fair.

That covers an environment's own `asyncio.wait_for`, and Verifiers' timeouts, as well as ours.
"""

import asyncio
import contextlib
import selectors
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import Context
from typing import Any, TypeVar

from harness.aio import OWN_THREADS
from harness.tenant import Errand, Tenant, current_tenant

T = TypeVar("T")

TURN_S = 0.01
"""One turn of the loop counts as this long at most. The rest of it is time spent behind others."""
WAIT_S = 0.05
"""The loop wakes this often. If it wakes late, as when a thread holds the interpreter's lock, that does not count."""
_WAKING_S = 0.002


class _Clockwork(selectors.DefaultSelector):
    """A turn of the loop lies between two calls of `select`."""

    def __init__(self, on_turn: Callable[[float], None]) -> None:
        """`on_turn` is told how many seconds were not counted."""
        super().__init__()
        self._on_turn = on_turn
        self._turn_began = time.monotonic()
        self._counted = self._turn_began

    def now(self) -> float:
        return self._counted + min(time.monotonic() - self._turn_began, TURN_S)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        timeout = WAIT_S if timeout is None else min(timeout, WAIT_S)
        lag_before = self._turn_began - self._counted
        counted = self.now()
        began = time.monotonic()
        events = super().select(timeout)
        self._turn_began = time.monotonic()
        self._counted = counted + min(self._turn_began - began, timeout + _WAKING_S)
        self._on_turn(self._turn_began - self._counted - lag_before)
        return events


class FairLoop(asyncio.SelectorEventLoop):
    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """`on_progress` is called at each turn, and after each step of a tenant."""
        self._on_progress = on_progress
        self._clockwork = _Clockwork(self._on_turn)
        self._other_threads_cpu_s = _cpu_of_other_threads()
        super().__init__(self._clockwork)

    def time(self) -> float:
        return self._clockwork.now()

    def _on_turn(self, stalled_s: float) -> None:
        self._on_progress()
        if stalled_s > _WAKING_S:
            for errand in list(Errand.running):
                errand.charge_if_computing(stalled_s)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        """Every step of a task comes through here."""
        tenant = current_tenant.get() if context is None else context.get(current_tenant)
        if tenant is None:
            return super().call_soon(callback, *args, context=context)
        return super().call_soon(self._step, tenant, callback, args, context=context)

    def _step(self, tenant: Tenant, callback: Callable[..., object], args: tuple[object, ...]) -> None:
        task: Any = getattr(callback, "__self__", None)
        if is_a_task := isinstance(task, asyncio.Task):
            tenant.tasks[task] = None
        began = time.monotonic()
        # asyncio raises these two here to end the loop. The task keeps them as well, for whoever awaits it.
        with tenant, contextlib.suppress(SystemExit, KeyboardInterrupt):
            callback(*args)
        self._on_progress()
        if is_a_task and task.done():
            tenant.tasks.pop(task, None)
        if (held := time.monotonic() - began) > TURN_S:
            # While other threads computed, this step may have been the one that was held up.
            before = self._other_threads_cpu_s
            self._other_threads_cpu_s = _cpu_of_other_threads()
            tenant.charge(max(0.0, held - (self._other_threads_cpu_s - before)))

    def run_in_executor(self, executor: Executor | None, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """asyncio's own pool is small, and is waited for at exit, so a few calls that hang would stop everything."""
        executor = executor or OWN_THREADS
        if executor is not OWN_THREADS and not isinstance(executor, ThreadPoolExecutor):
            return super().run_in_executor(executor, func, *args)
        errand = Errand()

        def run() -> T:
            with errand:
                return func(*args)

        return errand.follow(super().run_in_executor(executor, run))


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


def run(main: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, on a `FairLoop`."""
    with asyncio.Runner(loop_factory=FairLoop) as runner:
        return runner.run(main)
