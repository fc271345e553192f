"""The job's side of each Ray actor, behind the protocol that its local counterpart has. Ray's errors end here."""

import asyncio
import contextlib
import itertools
import pickle
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from harness.cluster.actors import HostActor, RankActor, ServerActor
from harness.cluster.places import RankPlaces, SharedGpus
from harness.cluster.variables import shell_variables
from harness.config.schema import ClusterConfig, Config
from harness.engines.sglang.http import Keys
from harness.errors import RunError, UsageError
from harness.hardware.cuda_report import CudaReport
from harness.hardware.devices import Hardware
from harness.trainer.planner import Pass
from harness.workers.exits import WorkerDied, WorkerExit
from harness.workers.process.watchdog import Limits

if TYPE_CHECKING:
    from harness.trainer.rank import Rank

P = ParamSpec("P")
T = TypeVar("T")

ANSWER_TIMEOUT_S = 120
SERVER_STOP_S = 90
PASSES_IN_TRANSIT = 4
"""Ray's store holds no more of a batch than this."""

# What Ray's memory monitor kills is reported as out of memory, and not as a dead actor.
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError)


async def _result(reference: Awaitable[T]) -> T:
    """Our errors come back as themselves, without Ray's traceback around them."""
    try:
        return await reference
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UsageError | RunError | OSError | WorkerDied):
            raise error.cause from None
        raise


class RayHosts:
    """The actors that have the workers. A new worker goes to the one that has the fewest."""

    def __init__(self, count: int, limits: Limits) -> None:
        kind = ray.remote(num_cpus=0, max_concurrency=100_000, max_restarts=-1, scheduling_strategy="SPREAD")(HostActor)
        self._workers: dict[ActorHandle, set[int]] = {kind.remote(shell_variables()): set() for _ in range(count)}
        self._limits = limits
        self._numbers = itertools.count()

    def spawn(self) -> "RayWorker":
        host = min(self._workers, key=lambda each: len(self._workers[each]))
        return RayWorker(host, next(self._numbers), self._workers[host], self._limits)


class RayWorker:
    """A `RemoteWorker`. Its number is in `living` until it has ended."""

    def __init__(self, host: ActorHandle, number: int, living: set[int], limits: Limits) -> None:
        self._host = host
        self._number = number
        self._living = living
        self._limits = limits
        living.add(number)

    async def start(self) -> None:
        # Retried, so that it waits for an actor that Ray is restarting.
        with contextlib.suppress(*_DEATHS):
            await _result(self._host.start.options(max_task_retries=10).remote(self._number, self._limits))

    async def call(self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **_: P.kwargs) -> T:
        calling = self._host.call.remote(self._number, method, args)
        try:
            return await _result(calling)
        except _DEATHS:
            await self.kill()  # If the actor was only out of reach, nothing else would end the worker.
            raise WorkerDied from None
        except asyncio.CancelledError:
            ray.cancel(calling)
            raise

    async def ended(self) -> WorkerExit:
        try:
            death = await _result(self._host.ended.remote(self._number))
        except (*_DEATHS, WorkerDied):
            death = WorkerExit(how="was lost with its Ray actor or node", is_from_outside=True)
        self._living.discard(self._number)
        return death

    async def kill(self) -> None:
        self._living.discard(self._number)
        with contextlib.suppress(*_DEATHS, TimeoutError):
            await asyncio.wait_for(_result(self._host.kill.remote(self._number)), ANSWER_TIMEOUT_S)


class RayServer:
    """An SGLang `Process`."""

    def __init__(
        self,
        args: Config,
        cluster: ClusterConfig,
        log: Path,
        keys: Keys,
        *,
        training: bool,
        shared: SharedGpus | None,
        gpu_share: float,
    ) -> None:
        """Ray knows `shared` GPUs as the ranks', and cannot give out parts of several, so the server is just told."""
        variables = shell_variables()
        place: dict[str, Any] = {"num_gpus": cluster.gpus_per_server}
        if shared:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(shared.ids)
            place = {"scheduling_strategy": NodeAffinitySchedulingStrategy(shared.node, soft=False)}
        kind = ray.remote(num_cpus=0, max_restarts=3, **place)(ServerActor)
        self._actor = kind.remote(
            variables, args.with_only_hook(None), cluster, log.absolute(), keys, training, gpu_share
        )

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

    def __init__(self, cluster: ClusterConfig, places: RankPlaces) -> None:
        self._cluster = cluster
        self._sending = asyncio.Semaphore(PASSES_IN_TRANSIT)
        kind = ray.remote(num_cpus=0, num_gpus=cluster.gpus_per_rank)(RankActor)
        self._actors = [kind.options(scheduling_strategy=each).remote(shell_variables()) for each in places.of_ranks]

    async def start(self, args: Config, hardware: Hardware) -> None:
        host, port = await _first_of_all([actor.listen.remote(self._cluster) for actor in self._actors])
        ranks = len(self._actors)
        args = args.with_only_hook("custom_loss_function_path")
        await _first_of_all(
            [actor.start.remote(args, hardware, rank, ranks, host, port) for rank, actor in enumerate(self._actors)]
        )

    async def run(self, work: Callable[["Rank"], T], *, beside: bool = False) -> T:
        shared = ray.put(work)  # It is pickled once.
        return await _first_of_all([actor.run.remote(shared, beside) for actor in self._actors])

    async def send(self, number: int, update: int, one: Pass) -> None:
        """It goes as bytes: arrays would stay in Ray's store for as long as the rank kept them."""

        def submit() -> Awaitable[None]:
            return self._actors[number].receive.remote(update, pickle.dumps(one, pickle.HIGHEST_PROTOCOL))

        async with self._sending:
            await _first_of_all([await asyncio.to_thread(submit)])


async def _first_of_all(references: list[Awaitable[T]]) -> T:
    """Rank 0's result, once every rank has one. The first error ends the wait."""
    try:
        return (await asyncio.gather(*map(_result, references)))[0]
    except _DEATHS:
        raise RunError("a trainer rank died; go on from the last checkpoint with --resume") from None
