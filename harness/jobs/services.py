"""Starts a job's engine, workers and learner: in this process, or on a cluster."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Protocol

from harness.cluster import prepare_environment
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.engines.start import open_engine
from harness.errors import UsageError
from harness.models.hardware import Hardware
from harness.rollout.workers import Workers
from harness.train.learner import Learner
from harness.workers.local import RolloutWorker


class Services(Protocol):
    """What they start ends with the job's exit stack."""

    async def engine(self, folder: Path, *, training: bool) -> Engine: ...

    async def workers(self, worker: RolloutWorker) -> Workers:
        """`worker` itself, or others like it, on the engine that was started before."""

    async def learner(self) -> Learner: ...


class LocalServices:
    """One process is a cluster of one."""

    _engine: Engine

    def __init__(self, args: Config, stack: AsyncExitStack) -> None:
        self._args = args
        self._stack = stack

    async def engine(self, folder: Path, *, training: bool) -> Engine:
        self._engine = await self._stack.enter_async_context(open_engine(self._args, folder, training=training))
        return self._engine

    async def workers(self, worker: RolloutWorker) -> Workers:
        worker.engine = self._engine
        return worker

    async def learner(self) -> Learner:
        from harness.train.rank import LocalRank  # Here, as only training needs torch.

        hardware = Hardware.for_torch(self._args)
        rank = await LocalRank.start(self._args, hardware)
        self._stack.push_async_callback(rank.close)
        return Learner(rank, hardware.dtype)


def open_services(args: Config, stack: AsyncExitStack) -> Services:
    if args.cluster is None or args.client.base_url:
        return LocalServices(args, stack)
    prepare_environment(args.cluster)
    try:
        from harness.cluster.services import ClusterServices
    except ModuleNotFoundError:
        raise UsageError("[cluster] needs Ray: it comes with the extra agent-rl-harness[ray]") from None
    return ClusterServices(args, args.cluster, stack)
