"""Keeps a number of workers alive, and starts further ones for suspects."""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from contextlib import nullcontext

from harness.engines.protocol import Engine, EngineState
from harness.errors import RunError, UsageError
from harness.runtime.aio import cancel
from harness.runtime.error_text import describe
from harness.workers.blame import Attempt, assign_blame
from harness.workers.exits import WorkerExit
from harness.workers.handle import EngineLink, RemoteWorker, WorkerHandle
from harness.workers.process.service import WorkerSpec
from harness.workers.sameness.fingerprint import WorkerFingerprint
from harness.workers.sameness.reference import DifferentEnvironment, Reference

log = logging.getLogger(__name__)

START_ATTEMPTS = 3
NOTES_TIMEOUT_S = 0.25
MAX_QUARANTINE_WORKERS = 2
"""How many may run beside the pool at once. Each may take as much memory as any other."""


class WorkerSlot:
    """A slot takes attempts for one worker, from before that has started until after it has died."""

    handle: WorkerHandle
    task: asyncio.Task[None]

    def __init__(self, reserved_for: list[Attempt] | None = None) -> None:
        self.attempts: dict[Attempt, None] = dict.fromkeys(reserved_for or ())
        self.is_quarantine = reserved_for is not None
        self.is_for_one = len(self.attempts) == 1
        self.is_retiring = self.is_quarantine
        self.is_done = asyncio.Event()
        """Set when it is retiring and has no attempt left."""
        self.ready = asyncio.Event()
        self.error: Exception | None = None
        """Why it has no worker, and will get none."""
        self.settled = asyncio.Event()
        """Set when its worker has died, and `outcomes` is filled in."""
        self.outcomes: dict[Attempt, WorkerSlot | WorkerExit] = {}
        """Where each attempt goes next, or the exit that it caused. The others go back to the pool."""

    def release(self, attempt: Attempt) -> None:
        self.attempts.pop(attempt, None)
        if self.is_retiring and not self.attempts:
            self.is_done.set()


class Pool:
    """The pool replaces each worker that dies or retires, and decides where its attempts go next."""

    def __init__(self, spawn: Callable[[], RemoteWorker], count: int, spec: WorkerSpec) -> None:
        self._spawn = spawn
        self._spec = spec
        self.reference = Reference(spec.args, spec.sample)
        self._link = EngineLink()
        self._quarantine_room = asyncio.Semaphore(MAX_QUARANTINE_WORKERS)
        self._open_slots: set[WorkerSlot] = set()
        self._running: set[WorkerHandle] = set()
        self.slots = [self._open(WorkerSlot(), attempts=1) for _ in range(count)]

    async def started(self) -> None:
        for slot in list(self.slots):
            await slot.ready.wait()
            if isinstance(slot.error, DifferentEnvironment):
                raise UsageError(str(slot.error))
            if slot.error:
                raise slot.error

    async def connect(self, engine: Engine) -> None:
        async def pass_on(state: EngineState) -> None:
            self._link.state = state
            await asyncio.gather(*(each.push_state() for each in self._running))

        self._link.client_factory = engine.client_factory()
        await engine.listen(pass_on)

    def _cache_share(self, slot: WorkerSlot) -> float:
        """A worker's share follows its episodes. One that has none keeps enough to begin with."""
        return (len(slot.attempts) + 1) / max(1, sum(len(each.attempts) + 1 for each in self._open_slots))

    async def take_notes(self) -> None:
        """Brings the job's ledger up to date. A worker that is slow to answer is counted later."""
        serving = [slot.handle for slot in self.slots if slot.ready.is_set() and not slot.error]
        asking = asyncio.gather(*(handle.exchange_status() for handle in serving), return_exceptions=True)
        await asyncio.wait([asking], timeout=NOTES_TIMEOUT_S)

    async def close(self) -> None:
        await cancel([slot.task for slot in self._open_slots], seconds=120)

    def _open(self, slot: WorkerSlot, attempts: int = START_ATTEMPTS) -> WorkerSlot:
        self._open_slots.add(slot)
        slot.task = asyncio.create_task(self._run_slot(slot, attempts), context=contextvars.Context())
        slot.task.add_done_callback(lambda _: self._open_slots.discard(slot))
        return slot

    async def _run_slot(self, slot: WorkerSlot, attempts: int) -> None:
        """Starts a worker, and waits until it dies or has retired. A quarantine first waits for another to end."""
        async with self._quarantine_room if slot.is_quarantine else nullcontext():
            try:
                slot.handle = await self._start(slot, attempts)
            except Exception as error:
                slot.error = error
                return
            finally:
                slot.ready.set()
            watching = asyncio.create_task(slot.handle.watch(lambda: self._retire(slot)))
            retiring = asyncio.create_task(slot.is_done.wait())
            try:
                await asyncio.wait([watching, retiring], return_when=asyncio.FIRST_COMPLETED)
                if watching.done():
                    self._on_exit(slot, watching.result())
            except Exception as error:
                slot.error = error
            finally:
                slot.settled.set()
                await cancel([watching, retiring])
                await self._end(slot.handle)

    async def _start(self, slot: WorkerSlot, attempts: int) -> WorkerHandle:
        """With one attempt, as at start-up, an error may be bad input. Later it is the run's failure."""
        for attempt in range(attempts):
            handle = WorkerHandle(self._spawn(), self._link, lambda: self._cache_share(slot))
            self._running.add(handle)
            try:
                fingerprint = await handle.load(self._spec, self.reference.job)
                if attempts == 1:
                    await self.reference.admit_at_start(fingerprint, self._only_load)
                else:
                    self.reference.admit_replacement(fingerprint)
                await handle.start(self._spec)
                return handle
            except BaseException as error:
                await self._end(handle)
                may_pass = isinstance(error, UsageError | RunError) and not isinstance(error, DifferentEnvironment)
                if attempts == 1 or not may_pass:
                    raise
                failure = describe(error)
            await asyncio.sleep(attempt)
            # An environment may need something that only one process can have, such as a port.
            if not slot.is_quarantine and (retiring := self._retiring()):
                await asyncio.wait(retiring)
        raise RunError(f"no further rollout worker starts: {failure}")

    async def _only_load(self) -> WorkerFingerprint:
        handle = WorkerHandle(self._spawn(), self._link)
        try:
            return await handle.load(self._spec, self.reference.job)
        finally:
            await handle.close()

    async def _end(self, handle: WorkerHandle) -> None:
        try:
            await handle.close()
        except RunError as error:
            log.warning("an environment did not stop cleanly: %s", error)
        finally:
            self._running.discard(handle)

    def _retiring(self) -> list[asyncio.Task[None]]:
        return [slot.task for slot in self._open_slots if slot.is_retiring and not slot.is_quarantine]

    def _replace(self, slot: WorkerSlot) -> None:
        if slot in self.slots:
            self.slots[self.slots.index(slot)] = self._open(WorkerSlot())

    def _retire(self, slot: WorkerSlot) -> None:
        """No more retire at once than the pool has. The others are asked again."""
        if not slot.is_retiring and len(self._retiring()) < len(self.slots):
            log.warning("a rollout has left code running; its worker finishes what it has, and another takes over")
            slot.is_retiring = True
            if not slot.attempts:
                slot.is_done.set()
            self._replace(slot)

    def _on_exit(self, slot: WorkerSlot, death: WorkerExit) -> None:
        self._replace(slot)
        attempts = list(slot.attempts)
        blame = assign_blame(death, attempts, had_it_alone=slot.is_for_one)
        for suspects in blame.quarantined:
            isolated = self._open(WorkerSlot(reserved_for=suspects))
            slot.outcomes |= dict.fromkeys(suspects, isolated)
        if blame.culprit:
            slot.outcomes[blame.culprit] = death
        log.warning(
            "a rollout worker died: it %s. %s, and %d are played again%s",
            death.how,
            "One rollout fails" if blame.culprit else "No rollout fails",
            len(attempts) - bool(blame.culprit),
            "".join(f"\n{line}" for line in death.stack.splitlines()[-2:]),
        )
