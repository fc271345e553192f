"""Starts a job's engine, workers and learner: in this process, or on a cluster."""

import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Protocol

from harness.aio import in_thread
from harness.cluster import prepare_environment
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.engines.sglang.needs import nccl_variables
from harness.engines.start import open_engine
from harness.errors import UsageError
from harness.models.gpus import Gpu, visible_gpus
from harness.models.hardware import Hardware
from harness.rollout.workers import Workers
from harness.train.learner import Learner
from harness.workers.local import RolloutWorker


class Services(Protocol):
    """What they start ends with the job's exit stack."""

    async def trainer_gpu(self) -> Gpu | None:
        """One on which a rank will be, if that can be seen from here."""

    async def engine(self, folder: Path, *, training: bool, gpu_share: float) -> Engine:
        """`gpu_share` is for a server on the trainer's GPU."""

    async def workers(self, worker: RolloutWorker) -> Workers:
        """`worker` itself, or others like it, on the engine that was started before."""

    async def learner(self, args: Config) -> Learner:
        """`args` are the job's, as fitted to the GPU."""


class LocalServices:
    """One process is a cluster of one."""

    _engine: Engine

    def __init__(self, args: Config, stack: AsyncExitStack) -> None:
        self._args = args
        self._stack = stack

    async def trainer_gpu(self) -> Gpu | None:
        return next(iter(await in_thread(visible_gpus)), None)

    async def engine(self, folder: Path, *, training: bool, gpu_share: float) -> Engine:
        opening = open_engine(self._args, folder, training=training, gpu_share=gpu_share)
        self._engine = await self._stack.enter_async_context(opening)
        return self._engine

    async def workers(self, worker: RolloutWorker) -> Workers:
        worker.engine = self._engine
        return worker

    async def learner(self, args: Config) -> Learner:
        from harness.train.rank import LocalRank  # Here, as only training needs torch.

        hardware = Hardware.for_torch(args)
        rank = await LocalRank.start(args, hardware)
        self._stack.push_async_callback(rank.close)
        return Learner(rank, hardware.dtype)


def open_services(args: Config, stack: AsyncExitStack) -> Services:
    if args.engine.type == "sglang":  # Servers and ranks inherit them.
        os.environ.update(nccl_variables(args.engine.args))
    if args.cluster is None or args.client.base_url:
        return LocalServices(args, stack)
    prepare_environment(args.cluster)
    try:
        from harness.cluster.services import ClusterServices
    except ModuleNotFoundError:
        raise UsageError("[cluster] needs Ray: it comes with the extra agent-rl-harness[ray]") from None
    return ClusterServices(args, args.cluster, stack)
