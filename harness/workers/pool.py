"""Keeps a number of workers alive, and starts further ones for suspects."""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from contextlib import nullcontext

from harness.aio import cancel
from harness.engines.protocol import Engine, News
from harness.errors import RunError, UsageError, describe
from harness.workers.blame import Play, judge
from harness.workers.death import Death
from harness.workers.service import Briefing
from harness.workers.supervised import EngineLink, RemoteWorker, Supervised

log = logging.getLogger(__name__)

START_ATTEMPTS = 3
WORKERS_APART = 2
"""How many may run beside the pool at once. Each may take as much memory as any other."""


class Berth:
    """The place of one worker, to which plays are sent from before it has started until after it has died."""

    supervised: Supervised
    life: asyncio.Task[None]

    def __init__(self, reserved_for: list[Play] | None = None) -> None:
        self.plays: dict[Play, None] = dict.fromkeys(reserved_for or ())
        self.is_apart = reserved_for is not None
        self.is_for_one = len(self.plays) == 1
        self.is_retiring = self.is_apart
        self.is_done = asyncio.Event()
        """Set when it is retiring and has no play left."""
        self.ready = asyncio.Event()
        self.error: Exception | None = None
        """Why it has no worker, and will get none."""
        self.settled = asyncio.Event()
        """Set when its worker has died, and `fates` is filled in."""
        self.fates: dict[Play, Berth | Death] = {}
        """Where each play goes next, or the death that it is guilty of. The others go back to the pool."""

    def release(self, play: Play) -> None:
        self.plays.pop(play, None)
        if self.is_retiring and not self.plays:
            self.is_done.set()


class Pool:
    def __init__(self, spawn: Callable[[], RemoteWorker], count: int, briefing: Briefing) -> None:
        self._spawn = spawn
        self.briefing = briefing
        self._link = EngineLink()
        self._room_apart = asyncio.Semaphore(WORKERS_APART)
        self._living: set[Berth] = set()
        self._running: set[Supervised] = set()
        self.berths = [self._open(Berth(), attempts=1) for _ in range(count)]

    async def started(self) -> None:
        for berth in list(self.berths):
            await berth.ready.wait()
            if berth.error:
                raise berth.error

    async def connect(self, engine: Engine) -> None:
        async def pass_on(news: News) -> None:
            self._link.news = news
            await asyncio.gather(*(each.tell() for each in self._running))

        self._link.twin = engine.twin()
        await engine.listen(pass_on)

    async def close(self) -> None:
        await cancel([berth.life for berth in self._living], seconds=120)

    def _open(self, berth: Berth, attempts: int = START_ATTEMPTS) -> Berth:
        self._living.add(berth)
        berth.life = asyncio.create_task(self._live(berth, attempts), context=contextvars.Context())
        berth.life.add_done_callback(lambda _: self._living.discard(berth))
        return berth

    async def _live(self, berth: Berth, attempts: int) -> None:
        async with self._room_apart if berth.is_apart else nullcontext():
            try:
                berth.supervised = await self._start(berth, attempts)
            except Exception as error:
                berth.error = error
                return
            finally:
                berth.ready.set()
            watching = asyncio.create_task(berth.supervised.watch(lambda: self._retire(berth)))
            retiring = asyncio.create_task(berth.is_done.wait())
            try:
                await asyncio.wait([watching, retiring], return_when=asyncio.FIRST_COMPLETED)
                if watching.done():
                    self._settle(berth, watching.result())
            except Exception as error:
                berth.error = error
            finally:
                berth.settled.set()
                await cancel([watching, retiring])
                await self._end(berth.supervised)

    async def _start(self, berth: Berth, attempts: int) -> Supervised:
        """With one attempt, as at start-up, an error may be bad input. Later it is the run's failure."""
        for attempt in range(attempts):
            supervised = Supervised(self._spawn(), self._link)
            self._running.add(supervised)
            try:
                await supervised.start(self.briefing)
                return supervised
            except BaseException as error:
                await self._end(supervised)
                if attempts == 1 or not isinstance(error, UsageError | RunError):
                    raise
                failure = describe(error)
            await asyncio.sleep(attempt)
            # An environment may need something that only one process can have, such as a port.
            if not berth.is_apart and (retiring := self._retiring()):
                await asyncio.wait(retiring)
        raise RunError(f"no further rollout worker starts: {failure}")

    async def _end(self, supervised: Supervised) -> None:
        try:
            await supervised.close()
        except RunError as error:
            log.warning("an environment did not stop cleanly: %s", error)
        finally:
            self._running.discard(supervised)

    def _retiring(self) -> list[asyncio.Task[None]]:
        return [berth.life for berth in self._living if berth.is_retiring and not berth.is_apart]

    def _replace(self, berth: Berth) -> None:
        if berth in self.berths:
            self.berths[self.berths.index(berth)] = self._open(Berth())

    def _retire(self, berth: Berth) -> None:
        """No more retire at once than the pool has. The others are asked again."""
        if not berth.is_retiring and len(self._retiring()) < len(self.berths):
            log.warning("a rollout has left code running; its worker finishes what it has, and another takes over")
            berth.is_retiring = True
            if not berth.plays:
                berth.is_done.set()
            self._replace(berth)

    def _settle(self, berth: Berth, death: Death) -> None:
        self._replace(berth)
        plays = list(berth.plays)
        verdict = judge(death, plays, had_it_alone=berth.is_for_one)
        for lot in verdict.apart:
            berth.fates |= dict.fromkeys(lot, self._open(Berth(reserved_for=lot)))
        if verdict.guilty:
            berth.fates[verdict.guilty] = death
        log.warning(
            "a rollout worker died: it %s. %s, and %d are played again%s",
            death.how,
            "One rollout fails" if verdict.guilty else "No rollout fails",
            len(plays) - bool(verdict.guilty),
            "".join(f"\n{line}" for line in death.stack.splitlines()[-2:]),
        )
