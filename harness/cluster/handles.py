"""The job's side of each Ray actor, behind the protocol that its local twin has. Ray's errors end here."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from harness.activity import Wait
from harness.cluster.actors import RankActor, ServerActor, WorkerActor
from harness.config.schema import ClusterConfig, Config
from harness.engines.sglang.engine import SGLangEngine
from harness.engines.sglang.http import Keys
from harness.engines.sglang.router import Routes
from harness.errors import RunError, UsageError
from harness.models.cuda_report import CudaReport
from harness.models.hardware import Hardware
from harness.rollout.workers import Assignment
from harness.state import RolloutState
from harness.workers.supervisor import WorkerDied

if TYPE_CHECKING:
    from harness.train.rank import Rank

T = TypeVar("T")

ANSWER_TIMEOUT_S = 120
SERVER_STOP_S = 90

# What Ray's memory monitor kills is reported as out of memory, and not as a dead actor.
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError)


async def _result(reference: Awaitable[T]) -> T:
    """Our errors come back as themselves, without Ray's traceback around them."""
    try:
        return await reference
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UsageError | RunError | OSError):
            raise error.cause from None
        raise


class RayWorker:
    """A `RemoteWorker`."""

    def __init__(self, args: Config, engine: SGLangEngine) -> None:
        self._args = args
        self._engine = engine
        self._actor = ray.remote(num_cpus=0, max_concurrency=100_000, scheduling_strategy="SPREAD")(
            WorkerActor
        ).remote()
        self._is_dead = False

    async def start(self) -> None:
        await self._unless_dead(self._actor.start.remote(self._args, self._engine.keys))
        await self._engine.fleet.listen(self._set_routes)

    async def run(self, assignment: Assignment) -> list[RolloutState]:
        running = self._actor.run.remote(assignment)
        try:
            return await self._unless_dead(running)
        except asyncio.CancelledError:
            ray.cancel(running)
            raise

    async def waits(self) -> list[Wait]:
        return await self._or_kill(self._actor.waits.remote()) or []

    async def close(self) -> None:
        await self._or_kill(self._actor.close.remote())

    async def _set_routes(self, routes: Routes) -> None:
        """Calls to an actor may overtake each other, so whichever ends last makes sure that it sent the latest."""
        while not self._is_dead:
            await self._or_kill(self._actor.set_routes.remote(routes))
            if routes == self._engine.fleet.routes:
                return
            routes = self._engine.fleet.routes

    async def _unless_dead(self, reference: Awaitable[T]) -> T:
        try:
            return await _result(reference)
        except _DEATHS:
            self._is_dead = True
            raise WorkerDied from None

    async def _or_kill(self, reference: Awaitable[T]) -> T | None:
        """A worker that gives no answer is ended, and so replaced."""
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                return await self._unless_dead(reference)
        except (TimeoutError, WorkerDied):
            ray.kill(self._actor)
            self._is_dead = True
            return None


class RayServer:
    """An SGLang `Process`."""

    def __init__(self, args: Config, cluster: ClusterConfig, log: Path, keys: Keys, *, training: bool) -> None:
        kind = ray.remote(num_cpus=0, num_gpus=cluster.gpus_per_server, max_restarts=3)(ServerActor)
        self._actor = kind.remote(args, cluster, log.absolute(), keys, training)

    async def start(self) -> str:
        return await _result(self._actor.start.remote())

    async def cuda_report(self) -> CudaReport:
        return await _result(self._actor.cuda_report.remote())

    async def failure(self) -> str | None:
        try:
            return await _result(self._actor.failure.remote())
        except _DEATHS:
            return "its Ray actor died"

    async def stop(self) -> None:
        stopping = asyncio.wait_for(_result(self._actor.stop.remote()), SERVER_STOP_S)
        await asyncio.gather(stopping, return_exceptions=True)


class RayRanks:
    """The learner's `Ranks`."""

    def __init__(self, cluster: ClusterConfig, places: PlacementGroup) -> None:
        self._cluster = cluster
        kind = ray.remote(num_cpus=0, num_gpus=cluster.gpus_per_rank)(RankActor)
        self._actors = [
            kind.options(scheduling_strategy=PlacementGroupSchedulingStrategy(places, rank)).remote()
            for rank in range(cluster.trainer_ranks)
        ]

    async def start(self, args: Config, hardware: Hardware) -> None:
        host, port = await _first_of_all([actor.listen.remote(self._cluster) for actor in self._actors])
        ranks = len(self._actors)
        await _first_of_all(
            [actor.start.remote(args, hardware, rank, ranks, host, port) for rank, actor in enumerate(self._actors)]
        )

    async def run(self, work: Callable[["Rank"], T], *, beside: bool = False) -> T:
        shared = ray.put(work)  # Once, with the batch that it holds, and not once for each rank.
        return await _first_of_all([actor.run.remote(shared, beside) for actor in self._actors])


async def _first_of_all(references: list[Awaitable[T]]) -> T:
    """Rank 0's result, once every rank has one. The first error ends the wait."""
    try:
        return (await asyncio.gather(*map(_result, references)))[0]
    except _DEATHS:
        raise RunError("a trainer rank died; go on from the last checkpoint with --resume") from None
