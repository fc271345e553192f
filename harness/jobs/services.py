"""Starts what a job needs, in this process or on a cluster. All checks that need no model come first."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Protocol

from harness.cluster import prepare_environment
from harness.config.schema import Config
from harness.engines.protocol import Engine, Weights
from harness.engines.start import open_engine
from harness.errors import UsageError
from harness.models.files import model_config
from harness.workers.local import RolloutWorker, Workers


class Services(Protocol):
    async def engine(self, folder: Path, *, training: bool) -> Engine: ...

    async def workers(self, worker: RolloutWorker, engine: Engine) -> Workers: ...

    async def trainer(self) -> Weights: ...


class LocalServices:
    """One process is a cluster of one."""

    def __init__(self, args: Config, stack: AsyncExitStack) -> None:
        self._args, self._stack = args, stack

    async def engine(self, folder: Path, *, training: bool) -> Engine:
        return await self._stack.enter_async_context(open_engine(self._args, folder, training=training))

    async def workers(self, worker: RolloutWorker, engine: Engine) -> Workers:
        worker.engine = engine
        return worker

    async def trainer(self) -> Weights:
        from harness.train.rank import LocalTrainer

        trainer = await LocalTrainer.start(self._args)
        self._stack.push_async_callback(trainer.close)
        return trainer


def check_model(args: Config) -> None:
    if "model_type" not in model_config(args.model):
        raise UsageError(f"the model {args.model!r} has no config.json that names its model_type")


async def open_services(args: Config, stack: AsyncExitStack) -> Services:
    if args.cluster is None or args.client.base_url:
        return LocalServices(args, stack)
    prepare_environment(args.cluster)
    try:
        from harness.cluster.services import ClusterServices
    except ModuleNotFoundError:
        raise UsageError("[cluster] needs Ray: it comes with the extra agent-rl-harness[ray]") from None
    return await ClusterServices.start(args, stack)
