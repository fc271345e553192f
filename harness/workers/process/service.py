"""What runs in a worker process: a `RolloutCaller`, whose calls come over a channel."""

import asyncio
import atexit
import contextlib
import gc
import io
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import FrameType
from typing import NamedTuple, cast

from harness.config.schema import Config
from harness.engines.protocol import Engine, EngineState
from harness.engines.relay import EngineHost, RelayEngine
from harness.errors import RunError, UsageError
from harness.rollout.tasks import Draw, Taskset
from harness.runtime import activity, ledger
from harness.runtime.error_text import describe, format_stack
from harness.runtime.eventloop import FairLoop, again_if_suspended
from harness.runtime.garbage import PLAYING_PACE, freezing_new_objects
from harness.runtime.logs import logging_to_stderr
from harness.runtime.redaction import remember_secrets
from harness.runtime.scope import EpisodeScope, ScopeObserver
from harness.runtime.seeds import TaskRandomness, seed_globals
from harness.runtime.signals import STOP_SIGNALS
from harness.state import Mode
from harness.workers import serialization
from harness.workers.caller import RolloutCaller
from harness.workers.channel import Channel
from harness.workers.process.own_tasks import OwnTasks
from harness.workers.process.stacks import Stacks
from harness.workers.process.thread_table import ThreadTable
from harness.workers.sameness.digest import LenientDigester
from harness.workers.sameness.fingerprint import JobFingerprint, TaskNamer, WorkerFingerprint, differing
from harness.workers.sameness.modules import ModuleVersion, record_imports
from harness.workers.serialization import TaskName

HEARTBEAT_INTERVAL_S = 0.25
SWITCH_INTERVAL_S = 0.0005
"""After each system call, the event loop waits this long for every thread that is computing."""
TEAR_DOWN_S = 30
"""For rollouts that are cancelled as the job ends. They may have hosted sandboxes to delete."""
ENDLESS_LOOK_AHEAD = 16
"""If an endless taskset keeps something outside its tasks, this many are read to see whether that repeats."""

_assignment_number: ContextVar[int] = ContextVar("assignment", default=0)


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """This is all that a worker needs to start."""

    args: Config
    modes: tuple[Mode, ...]
    """Whose environments it starts."""
    read_tasks: Callable[[Config, tuple[Mode, ...]], Iterable[tuple[Mode, Taskset]]]
    sample: Sequence[tuple[Mode, Draw]]
    """Some of the job's tasks, with which a worker's own are compared. They stay in the job's process."""
    sends_tasks: bool = False
    """If so, a worker reads the tasksets only where the job's tasks alone would not do."""

    @cached_property
    def packed(self) -> bytes:
        """It is packed once, so that a replacement gets the caller's own code as the first worker did."""
        try:
            args = self.args.with_only_hook("rollout_function_path")
            return serialization.pack_with_code(replace(self, args=args, sample=()))
        except Exception as error:
            raise UsageError(
                f"an environment or a rollout function of this program cannot be sent to a worker: {describe(error)}. "
                "Define it in a module that can be imported, or set rollout_workers = 0"
            ) from None


class WorkerStatus(NamedTuple):
    waits: list[activity.Wait]
    has_leftover_code: bool
    """Whether code runs on that nobody waits for."""
    notes: ledger.Notes


class _ThreadRecorder(ScopeObserver):
    def __init__(self, threads: ThreadTable) -> None:
        self._left_behind: list[Callable[[], bool]] = []
        self._threads = threads
        self._scopes: weakref.WeakValueDictionary[int, EpisodeScope] = weakref.WeakValueDictionary()

    def admit(self, scope: EpisodeScope) -> None:
        scope.number = _assignment_number.get()
        self._scopes[scope.number] = scope

    def enter(self, scope: EpisodeScope) -> None:
        if not scope.has_ended:
            self._threads.enter(scope.number, scope.seconds_left)

    def leave(self) -> None:
        self._threads.leave()

    def left_behind(self, is_running: Callable[[], bool]) -> None:
        self._left_behind.append(is_running)

    @property
    def has_leftover_code(self) -> bool:
        self._left_behind = [is_running for is_running in self._left_behind if is_running()]
        return bool(self._left_behind)

    def wanted_stack(self, interrupted: FrameType | None) -> str:
        scope = self._scopes.get(self._threads.wanted)
        if scope and asyncio.current_task() in scope.tasks:  # Between two steps, it is our code that runs.
            return format_stack(traceback.extract_stack(interrupted))
        return scope.stack() if scope else ""


class WorkerService:
    """This serves the job's calls in a worker: `load`, `start`, `connect`, any others, and last `close`."""

    channel: Channel

    def __init__(self, threads: ThreadTable, recorder: _ThreadRecorder) -> None:
        self._threads = threads
        self._recorder = recorder
        self._caller: RolloutCaller | None = None
        self._engine: Engine | None = None

    async def load(self, packed_spec: bytes, seed: int, job: JobFingerprint) -> WorkerFingerprint:
        """Imports the environments and reads their tasks, and starts nothing."""
        from harness.workers.sameness.variables import PlayingCode  # Here, as it loads Verifiers.

        self._modules = record_imports()
        with freezing_new_objects(), _silenced():  # The job has done this too, and has shown what it prints.
            with TaskRandomness(seed):  # It imports the modules that inline objects use.
                spec: WorkerSpec = pickle.loads(packed_spec)
            args = self._args = spec.args
            self._modes = spec.modes
            remember_secrets(args.model_dump())
            seed_globals(args.seed, "tasks")
            code = PlayingCode(args)
            imported = code.digests()
            lacks_state = any(differing(ours, job.variables[env]) for env, ours in imported.items())
            reads = not spec.sends_tasks or lacks_state or job.unsendable
            self._own_tasks = OwnTasks(spec.read_tasks(args, spec.modes) if reads else (), TaskNamer(code.is_own))
            tasks: dict[str | None, list[TaskName | None]] = {}
            for mode, draw in job.sample if reads else ():
                tasks.setdefault(draw.env, []).append(await self._own_tasks.name_of(mode, draw))
            for env, ours in code.digests().items():
                if ours != imported[env]:
                    await self._own_tasks.follow(env, ENDLESS_LOOK_AHEAD)
            self._caller = RolloutCaller(args)
            self._caller.check_sampling(spec.modes)  # Or its first episode would repeat the job's warnings.
            return WorkerFingerprint(
                modules=self._modules,
                variables=code.digests(),
                lenient_variables=code.digests(LenientDigester),
                tasks=tasks,
            )

    async def start(self) -> None:
        assert self._caller
        with freezing_new_objects():
            await self._caller.start(self._modes)
        seed_globals(self._args.seed, os.urandom(8))  # Or all workers would draw the same numbers.
        gc.set_threshold(*PLAYING_PACE)
        self._threads.start_watch()

    async def connect(self, client_factory: Callable[[Config], Engine] | None) -> None:
        """With no `client_factory`, requests go to the engine in the job's process."""
        assert self._caller
        if client_factory:
            self._engine = client_factory(self._args)
        else:
            self._engine = RelayEngine(self._args, lambda *request: self.channel.call(EngineHost.generate, *request))
        self._caller.engine = self._engine

    async def apply_state(self, state: EngineState) -> None:
        assert self._engine
        await self._engine.apply_state(state)

    async def run(self, number: int, packed: bytes, episode: int | None) -> tuple[bytes, int]:
        """Returns the group, and how many modules have been loaded."""
        assert self._caller
        _assignment_number.set(number)
        assignment = serialization.unpack(packed)
        draw = assignment.draw
        if isinstance(draw.task, TaskName):
            draw = replace(draw, task=await self._own_tasks.find(assignment.mode, draw))
        else:
            await self._own_tasks.catch_up(assignment.mode, draw)
        group = await again_if_suspended(partial(self._caller.run, replace(assignment, draw=draw, episode=episode)))
        return serialization.pack_group(group), len(self._modules)

    async def modules(self, start: int, stop: int) -> list[ModuleVersion]:
        return self._modules[start:stop]

    async def status(self, cache_share: float) -> WorkerStatus:
        if self._engine:
            self._engine.set_cache_share(cache_share)
        return WorkerStatus(activity.waits(), self._recorder.has_leftover_code, ledger.take())

    async def close(self) -> None:
        await self.channel.stop_serving(TEAR_DOWN_S)
        for part in (self._caller, self._engine):
            if part:
                await part.close()
        atexit._run_exitfuncs()  # The monitor ends the process, so Python would not. Verifiers frees runtimes there.


def serve(connection: socket.socket, threads: ThreadTable, stacks: Stacks) -> None:
    """Returns when the job has closed the channel."""
    recorder = EpisodeScope.observer = _ThreadRecorder(threads)
    stacks.provide(recorder.wanted_stack)
    os.register_at_fork(after_in_child=_restore_signals)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    sys.breakpointhook = _refuse_breakpoint
    cast(io.TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
    threading.Thread(target=_send_heartbeats, args=(threads,), daemon=True).start()

    async def main() -> None:
        service = WorkerService(threads, recorder)
        service.channel = await Channel.open(connection, service, batched=WorkerService.run.__name__)
        await service.channel.closed

    with logging_to_stderr():
        loop = FairLoop(on_progress=threads.note_tick, is_held=threads.job_is_stopped)
        asyncio.set_event_loop(loop)
        loop.run_until_complete(main())


def _restore_signals() -> None:
    """A worker leaves them to the job. A process that an environment forks must end when it is told to."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _send_heartbeats(threads: ThreadTable) -> None:
    while True:
        threads.heartbeat()
        time.sleep(HEARTBEAT_INTERVAL_S)


def _refuse_breakpoint(*args: object, **kwargs: object) -> None:
    raise RunError("a worker has no terminal for breakpoint(): set rollout_workers = 0")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Goes by descriptor, because a module may keep `sys.stderr` as it finds it."""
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
