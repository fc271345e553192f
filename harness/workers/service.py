"""What runs in a worker process: a `RolloutWorker`, whose calls come over a channel."""

import asyncio
import atexit
import contextlib
import io
import os
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import FrameType
from typing import NamedTuple, cast

from harness import activity
from harness.collector import collect_seldom, loading_for_good
from harness.config.schema import Config
from harness.engines.protocol import Engine, News
from harness.engines.relay import EngineHost, RelayEngine
from harness.errors import RunError, format_stack
from harness.eventloop import FairLoop
from harness.logs import logging_to_stderr
from harness.redaction import remember_secrets
from harness.rollout.tasks import Taskset
from harness.seeds import seed_globals
from harness.signals import STOP_SIGNALS
from harness.state import Mode
from harness.tenant import Observer, Tenant, current_tenant
from harness.workers import parcels
from harness.workers.channel import Channel
from harness.workers.local import RolloutWorker
from harness.workers.marks import Marks
from harness.workers.own_tasks import OwnTasks, TaskName
from harness.workers.stacks import Stacks

PULSE_INTERVAL_S = 0.25
SWITCH_INTERVAL_S = 0.0005
"""After each system call, the event loop waits this long for every thread that is computing."""
TEAR_DOWN_S = 30
"""For rollouts that are cancelled as the job ends. They may have hosted sandboxes to delete."""

_assignment_number: ContextVar[int] = ContextVar("assignment", default=0)


@dataclass(frozen=True, kw_only=True)
class Briefing:
    """All that a worker needs to start."""

    args: Config
    modes: tuple[Mode, ...]
    """Whose environments it starts."""
    read_tasks: Callable[[], Iterable[tuple[Mode, Taskset]]] | None
    """None if workers cannot, so that each task must be sent whole."""


class Status(NamedTuple):
    waits: list[activity.Wait]
    is_spoiled: bool
    """Whether code runs on that nobody waits for."""


class _Marking(Observer):
    def __init__(self, marks: Marks) -> None:
        self._left_behind: list[Callable[[], bool]] = []
        self._marks = marks
        self._tenants: weakref.WeakValueDictionary[int, Tenant] = weakref.WeakValueDictionary()

    def admit(self, tenant: Tenant) -> None:
        tenant.number = _assignment_number.get()
        self._tenants[tenant.number] = tenant

    def enter(self, tenant: Tenant) -> None:
        if not tenant.has_ended:
            self._marks.enter(tenant.number, tenant.seconds_left)

    def leave(self) -> None:
        self._marks.leave()

    def left_behind(self, is_running: Callable[[], bool]) -> None:
        self._left_behind.append(is_running)

    @property
    def is_spoiled(self) -> bool:
        self._left_behind = [is_running for is_running in self._left_behind if is_running()]
        return bool(self._left_behind)

    def wanted_stack(self, interrupted: FrameType | None) -> str:
        tenant = self._tenants.get(self._marks.wanted)
        if tenant and tenant is current_tenant.get():
            return format_stack(traceback.extract_stack(interrupted))
        return tenant.stack() if tenant else ""


class WorkerService:
    """The supervisor calls these methods: `start`, `connect`, any others, and last `close`."""

    channel: Channel

    def __init__(self, marks: Marks, marking: _Marking) -> None:
        self._marks = marks
        self._marking = marking
        self._worker: RolloutWorker | None = None
        self._engine: Engine | None = None

    async def start(self, briefing: Briefing) -> None:
        args = self._args = briefing.args
        remember_secrets(args.model_dump())
        with loading_for_good():
            with _silenced():  # The job has done this too, and has shown what it prints.
                seed_globals(args.seed, "tasks")
                self._own_tasks = OwnTasks(briefing.read_tasks() if briefing.read_tasks else ())
                self._worker = RolloutWorker(args)
                self._worker.check_sampling(briefing.modes)  # Or its first episode would repeat the job's warnings.
            await self._worker.start(briefing.modes)
        seed_globals(args.seed, os.urandom(8))  # Or all workers would draw the same numbers.
        collect_seldom()
        self._marks.start_watch()

    async def connect(self, twin: Callable[[Config], Engine] | None) -> None:
        """With no `twin`, requests go to the engine in the job's process."""
        assert self._worker
        if twin:
            self._engine = twin(self._args)
        else:
            self._engine = RelayEngine(self._args, lambda *request: self.channel.call(EngineHost.generate, *request))
        self._worker.engine = self._engine

    async def hear(self, news: News) -> None:
        assert self._engine
        await self._engine.hear(news)

    async def run(self, number: int, parcel: bytes, episode: int | None) -> bytes:
        assert self._worker
        _assignment_number.set(number)
        assignment = parcels.unpack(parcel)
        draw = assignment.draw
        if isinstance(draw.task, TaskName):
            draw = replace(draw, task=await self._own_tasks.find(assignment.mode, draw))
        samples = await self._worker.run(replace(assignment, draw=draw, episode=episode))
        return parcels.pack_samples(samples, may_hold_anything=self._worker.is_custom)

    async def status(self) -> Status:
        return Status(activity.waits(), self._marking.is_spoiled)

    async def close(self) -> None:
        await self.channel.stop_serving(TEAR_DOWN_S)
        for part in (self._worker, self._engine):
            if part:
                await part.close()
        atexit._run_exitfuncs()  # The keeper ends the process, so Python would not. Verifiers frees runtimes there.


def serve(connection: socket.socket, marks: Marks, stacks: Stacks) -> None:
    """Returns when the job has closed the channel."""
    marking = Tenant.observer = _Marking(marks)
    stacks.provide(marking.wanted_stack)
    os.register_at_fork(after_in_child=_heed_signals)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    sys.breakpointhook = _refuse_breakpoint
    cast(io.TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
    threading.Thread(target=_pulse, args=(marks,), daemon=True).start()

    async def main() -> None:
        service = WorkerService(marks, marking)
        service.channel = await Channel.open(connection, service, unhurried=WorkerService.run.__name__)
        await service.channel.closed

    with logging_to_stderr():
        loop = FairLoop(on_progress=marks.beat)
        asyncio.set_event_loop(loop)
        loop.run_until_complete(main())


def _heed_signals() -> None:
    """A worker leaves them to the job. A process that an environment forks must end when it is told to."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _pulse(marks: Marks) -> None:
    while True:
        marks.pulse()
        time.sleep(PULSE_INTERVAL_S)


def _refuse_breakpoint(*args: object, **kwargs: object) -> None:
    raise RunError("a worker has no terminal for breakpoint(): set rollout_workers = 0")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """By descriptor, because a module may keep `sys.stderr` as it finds it."""
    originals = {number: os.dup(number) for number in (1, 2)}
    with open(os.devnull, "w") as nowhere:
        for number in originals:
            os.dup2(nowhere.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, original in originals.items():
            os.dup2(original, number)
            os.close(original)
