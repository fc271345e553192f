"""Places rollout workers, SGLang servers and trainer ranks on a Ray cluster."""

import asyncio
import logging
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

import ray

from harness.cluster.actors import DEATHS, RankActor, ServerActor, result
from harness.cluster.workers import ClusterWorkers
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.engines.sglang.engine import SGLangEngine
from harness.engines.sglang.launcher import Process
from harness.errors import RunError, UsageError, describe
from harness.signals import exiting_at_once
from harness.workers.local import RolloutWorker

NODES_JOIN_S = 120


class RemoteProcess:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def start(self) -> str:
        return await result(self._actor.start.remote())

    async def failure(self) -> str | None:
        try:
            return await result(self._actor.failure.remote())
        except DEATHS:
            return "its Ray actor died"

    async def stop(self) -> None:
        await asyncio.gather(asyncio.wait_for(result(self._actor.stop.remote()), 90), return_exceptions=True)


class ClusterTrainer:
    def __init__(self, ranks: list[Any]) -> None:
        self._ranks = ranks

    async def call(self, method: str, *args: Any) -> Any:
        shared = ray.put(args)
        try:
            return (await asyncio.gather(*(result(rank.call.remote(method, shared)) for rank in self._ranks)))[0]
        except DEATHS:
            raise RunError("a trainer rank died; go on from the last checkpoint with --resume") from None


class ClusterServices:
    def __init__(self, args: Config, stack: AsyncExitStack) -> None:
        assert args.cluster
        self._args, self._cluster, self._stack = args, args.cluster, stack

    @classmethod
    async def start(cls, args: Config, stack: AsyncExitStack) -> Self:
        services = cls(args, stack)
        address = services._cluster.address
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # For hooks and environments.
        local = {} if address else {"include_dashboard": False, "object_store_memory": 2**31}
        try:
            with exiting_at_once():  # On leaving, it undoes the SIGTERM handler that Ray sets.
                ray.init(address or "local", runtime_env={"env_vars": variables}, logging_level=logging.ERROR, **local)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"cluster.address: {describe(error)}") from None
        stack.callback(ray.shutdown)
        return services

    async def _check_gpus(self, *, training: bool) -> None:
        """Ray would wait for ever for GPUs that it does not have. Nodes get a while to join a running cluster."""
        cluster = self._cluster
        servers = 0 if self._args.engine.urls else cluster.servers
        wanted = servers * cluster.gpus_per_server + training * cluster.trainer_ranks * cluster.gpus_per_rank
        for _ in range(NODES_JOIN_S if cluster.address else 1):
            nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
            fit = not cluster.gpus_per_server or servers <= sum(n // cluster.gpus_per_server for n in nodes)
            if fit and wanted <= sum(nodes):
                return
            await asyncio.sleep(1)
        raise UsageError(
            f"[cluster] needs {wanted} GPUs, and Ray's nodes have {nodes}; "
            "on CPUs, set gpus_per_server and gpus_per_rank to 0"
        )

    async def engine(self, folder: Path, *, training: bool) -> Engine:
        await self._check_gpus(training=training)

        def spawn(logs: Path, admin_key: str, api_key: str) -> list[Process]:
            actor = ServerActor.options(num_gpus=self._cluster.gpus_per_server, max_restarts=3)  # type: ignore[attr-defined]
            logs = logs.absolute()
            return [
                RemoteProcess(actor.remote(self._args, logs / f"sglang-{i}.log", admin_key, api_key))
                for i in range(self._cluster.servers)
            ]

        engine = await SGLangEngine.start(self._args, folder, training=training, spawn=spawn)
        self._stack.push_async_callback(engine.close)
        return engine

    async def workers(self, worker: RolloutWorker, engine: Engine) -> ClusterWorkers:
        assert isinstance(engine, SGLangEngine)
        await worker.close()  # It has done the start-up checks.
        workers = ClusterWorkers(self._args, engine)
        self._stack.push_async_callback(workers.close)
        await workers.start()
        return workers

    async def trainer(self) -> ClusterTrainer:
        actor = RankActor.options(num_gpus=self._cluster.gpus_per_rank)  # type: ignore[attr-defined]
        ranks = [actor.remote() for _ in range(self._cluster.trainer_ranks)]
        try:
            placed = asyncio.gather(*(result(rank.listen.remote(self._args)) for rank in ranks))
            (host, port), *_ = await asyncio.wait_for(placed, self._args.engine.startup_timeout_s)
        except TimeoutError:
            raise RunError("Ray found no free GPUs for the trainer ranks") from None
        await asyncio.gather(*(result(rank.start.remote(self._args, i, host, port)) for i, rank in enumerate(ranks)))
        return ClusterTrainer(ranks)
