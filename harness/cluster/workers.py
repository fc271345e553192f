"""Rollout workers on Ray. One that dies is replaced, and its tasks are run again."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

import ray

from harness.aio import cancel
from harness.cluster.actors import DEATHS, WorkerActor, result
from harness.config.schema import Config
from harness.engines.sglang.engine import SGLangEngine
from harness.engines.sglang.router import Routes
from harness.rollout.tasks import Draw
from harness.state import Mode, RolloutState, Status
from harness.workers.local import stand_ins

log = logging.getLogger(__name__)

ATTEMPTS = 3
ANSWER_TIMEOUT_S = 120


@dataclass(eq=False)
class _Worker:
    actor: Any
    started: asyncio.Task[int]
    load: int = 0


class ClusterWorkers:
    def __init__(self, args: Config, engine: SGLangEngine) -> None:
        assert args.cluster
        count = args.cluster.rollout_workers
        self._args = args.model_copy(update={"max_in_flight": -(-args.max_in_flight // count)})
        self._engine = engine
        self._workers = [self._new() for _ in range(count)]

    def _new(self) -> _Worker:
        actor = WorkerActor.options(scheduling_strategy="SPREAD").remote()  # type: ignore[attr-defined]

        async def start() -> int:
            pid = await result(actor.start.remote(self._args, self._engine.keys, self._engine.fleet.routes))
            while True:  # The routes may have changed meanwhile.
                await actor.set_routes.remote(routes := self._engine.fleet.routes)
                if routes == self._engine.fleet.routes:
                    return pid

        return _Worker(actor, asyncio.create_task(start()))

    async def start(self) -> None:
        await asyncio.gather(*(worker.started for worker in self._workers))
        await self._engine.fleet.listen(self._set_routes)

    async def _ask(self, method: str, *args: Any) -> list[Any]:
        """The answers of the workers that are up. One that gives none is ended, and so replaced."""

        async def ask(worker: _Worker) -> Any:
            try:
                return await asyncio.wait_for(result(getattr(worker.actor, method).remote(*args)), ANSWER_TIMEOUT_S)
            except (TimeoutError, *DEATHS):
                ray.kill(worker.actor)

        return await asyncio.gather(*(ask(w) for w in self._workers if w.started.done() and not w.started.exception()))

    async def _set_routes(self, routes: Routes) -> None:
        await self._ask("set_routes", routes)

    async def waits(self) -> list[tuple[str, float]]:
        return [wait for waits in await self._ask("waits") for wait in waits or ()]

    async def run(self, draw: Draw, mode: Mode, step: int, n: int) -> list[RolloutState]:
        for _ in range(ATTEMPTS):
            worker, running = min(self._workers, key=lambda w: w.load), None
            worker.load += 1
            try:
                await asyncio.shield(worker.started)
                return await result(running := worker.actor.run.remote(draw, mode, step, n))
            except DEATHS:
                if worker in self._workers:
                    log.warning("a rollout worker died; another takes its place and its tasks")
                    self._workers[self._workers.index(worker)] = self._new()
            except asyncio.CancelledError:
                if running:
                    ray.cancel(running)
                raise
            finally:
                worker.load -= 1
        return stand_ins(n, Status.FAILED, "worker", f"{ATTEMPTS} workers died while running this task")

    async def close(self) -> None:
        await self._ask("close")
        await cancel(worker.started for worker in self._workers if not worker.started.done())
