"""Places rollout workers, SGLang servers and trainer ranks on a Ray cluster."""

import asyncio
import logging
import math
import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import ray

from harness.cluster.handles import RayHosts, RayRanks, RayServer
from harness.cluster.places import RankPlaces, SharedGpus
from harness.cluster.start import staying_local
from harness.config.schema import ClusterConfig, Config
from harness.engines.protocol import Engine
from harness.engines.sglang.engine import SGLangEngine
from harness.engines.sglang.http import Keys
from harness.engines.sglang.launcher import Process
from harness.errors import RunError, UsageError
from harness.hardware.devices import Hardware
from harness.hardware.gpus import Host, this_host
from harness.runtime.aio import in_thread
from harness.runtime.error_text import describe
from harness.runtime.signals import restoring_handlers
from harness.trainer.learner import Learner
from harness.workers.pool import Pool
from harness.workers.process.service import WorkerSpec
from harness.workers.process.watchdog import Limits

NODES_JOIN_S = 120


class ClusterServices:
    _rank_places: RankPlaces | None = None

    def __init__(self, args: Config, cluster: ClusterConfig, stack: AsyncExitStack) -> None:
        """Joins the cluster, or starts one on this machine."""
        self._args = args
        self._cluster = cluster
        self._stack = stack
        if ray.is_initialized():
            raise UsageError("a job with [cluster] connects to Ray by itself: call ray.shutdown() first")
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # For hooks and environments.
        local = {} if cluster.address else {"include_dashboard": False, "object_store_memory": 2**31}
        # Ray has read this from its variables as it was imported, which a user's program may have done long ago.
        listening = mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", bool(cluster.address))
        try:
            with listening, staying_local(), restoring_handlers():  # Ray sets one for SIGTERM.
                ray.init(
                    cluster.address or "local",
                    runtime_env={"env_vars": variables},
                    logging_level=logging.ERROR,
                    **local,
                )
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"cluster.address: {describe(error)}") from None
        stack.callback(ray.shutdown)

    async def _check_gpus(self, *, training: bool) -> None:
        """Ray would wait for ever for GPUs that it does not have. Nodes get a while to join a running cluster."""
        cluster = self._cluster
        servers = 0 if self._args.engine.urls or (training and cluster.colocate) else cluster.servers
        ranks = cluster.trainer_ranks if training else 0
        wanted = servers * cluster.gpus_per_server + ranks * cluster.gpus_per_rank
        for _ in range(NODES_JOIN_S if cluster.address else 1):
            nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
            # A server's GPUs must all be on one node.
            servers_fit = not cluster.gpus_per_server or servers <= sum(n // cluster.gpus_per_server for n in nodes)
            if servers_fit and wanted <= sum(nodes):
                return
            await asyncio.sleep(1)
        raise UsageError(
            f"[cluster] needs {wanted} GPUs, and Ray's nodes have {nodes}; "
            "on CPUs, set gpus_per_server and gpus_per_rank to 0"
        )

    async def _reserve_ranks(self) -> RankPlaces:
        """Ranks talk the most, so they go on the fewest nodes, before any server can take a GPU between them."""
        if self._rank_places:
            return self._rank_places
        await self._check_gpus(training=True)
        gpus = self._cluster.gpus_per_rank
        bundles = [{"GPU": gpus} if gpus else {"CPU": 0.01}] * self._cluster.trainer_ranks
        group = ray.util.placement_group(bundles, "PACK" if gpus else "SPREAD")
        if not await in_thread(group.wait, self._args.engine.startup_timeout_s):
            raise RunError("Ray found no free GPUs for the trainer ranks")
        self._rank_places = RankPlaces(group)
        return self._rank_places

    async def trainer_host(self) -> Host | None:
        return await (await self._reserve_ranks()).host() if self._cluster.address else await in_thread(this_host)

    async def engine(self, folder: Path, *, training: bool, gpu_share: float) -> Engine:
        cluster = self._cluster
        await (self._reserve_ranks() if training else self._check_gpus(training=False))
        places: Sequence[SharedGpus | None] = [None] * cluster.servers
        if self._rank_places and cluster.colocate and cluster.gpus_per_server:
            places = await self._rank_places.for_servers(cluster.gpus_per_server)

        def spawn(logs: Path, keys: Keys) -> list[Process]:
            server = partial(RayServer, self._args, cluster, keys=keys, training=training, gpu_share=gpu_share)
            return [server(logs / f"sglang-{i}.log", shared=shared) for i, shared in enumerate(places)]

        engine = await SGLangEngine.start(self._args, folder, training=training, spawn=spawn)
        self._stack.push_async_callback(engine.close)
        return engine

    def pool(self, spec: WorkerSpec) -> Pool:
        count = self._cluster.rollout_workers
        args = self._args
        if not args.has_default_rollouts:  # It sees its own share of the limit.
            args = args.model_copy(update={"max_in_flight": math.ceil(args.max_in_flight / count)})
        sends_tasks = bool(self._cluster.address)  # Other nodes may lack a taskset's files.
        return Pool(RayHosts(count, Limits.of(args)).spawn, count, replace(spec, args=args, sends_tasks=sends_tasks))

    async def learner(self, args: Config) -> Learner:
        hardware = Hardware.for_actor(args, self._cluster.gpus_per_rank)
        ranks = RayRanks(self._cluster, await self._reserve_ranks())
        await ranks.start(args, hardware)
        return Learner(args, ranks, hardware.dtype)
