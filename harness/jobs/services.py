"""Starts a job's engine, workers and learner: in this process, or on a cluster."""

import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cluster import prepare_environment
from harness.config.rules import is_on_a_cluster, worker_count
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.engines.relay import EngineHost
from harness.engines.sglang.needs import nccl_variables
from harness.engines.start import open_engine
from harness.hardware.devices import Hardware
from harness.hardware.gpus import Host, this_host
from harness.runtime.aio import in_thread
from harness.trainer.learner import Learner
from harness.workers.child import ChildWorker
from harness.workers.pool import Pool
from harness.workers.process.service import WorkerSpec
from harness.workers.process.watchdog import Limits

if TYPE_CHECKING:
    from harness.cluster.services import ClusterServices


class LocalServices:
    """This starts a job's parts here, as `ClusterServices` does on Ray. They end with the exit stack."""

    def __init__(self, args: Config, stack: AsyncExitStack) -> None:
        self._args = args
        self._stack = stack
        self._host = EngineHost()

    async def trainer_host(self) -> Host | None:
        return await in_thread(this_host)

    async def engine(self, folder: Path, *, training: bool, gpu_share: float) -> Engine:
        opening = open_engine(self._args, folder, training=training, gpu_share=gpu_share)
        self._host.engine = await self._stack.enter_async_context(opening)
        self._stack.callback(delattr, self._host, "engine")  # Timers of ended workers would keep its model alive.
        return self._host.engine

    def pool(self, spec: WorkerSpec) -> Pool:
        return Pool(lambda: ChildWorker(Limits.of(self._args), self._host), worker_count(self._args), spec)

    async def learner(self, args: Config) -> Learner:
        from harness.trainer.rank import LocalRank  # Here, as only training needs torch.

        hardware = Hardware.for_torch(args)
        rank = await LocalRank.start(args, hardware)
        self._stack.push_async_callback(rank.close)
        return Learner(args, rank, hardware.dtype)


def open_services(args: Config, stack: AsyncExitStack) -> "LocalServices | ClusterServices":
    if args.engine.type == "sglang":  # Servers and ranks inherit them.
        os.environ.update(nccl_variables(args.engine.args))
    if args.cluster is None or not is_on_a_cluster(args):
        return LocalServices(args, stack)
    prepare_environment(is_private=not args.cluster.address)
    from harness.cluster.services import ClusterServices

    return ClusterServices(args, args.cluster, stack)
