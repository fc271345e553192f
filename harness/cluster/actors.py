"""What runs in Ray's processes: the same worker, server and trainer rank that run without a cluster."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import ray

from harness.activity import Wait
from harness.aio import in_thread
from harness.collector import loading_for_good
from harness.config.schema import ClusterConfig, Config
from harness.engines.sglang.http import Keys
from harness.engines.sglang.launcher import LocalProcess
from harness.engines.sglang.needs import training_flags
from harness.engines.sglang.router import Router, Routes
from harness.models.hardware import Hardware
from harness.redaction import remember_secrets
from harness.rollout.workers import Assignment
from harness.state import RolloutState
from harness.workers.local import RolloutWorker

if TYPE_CHECKING:
    from harness.train.rank import Rank

T = TypeVar("T")

RANKS_TIMEOUT = timedelta(minutes=30)


def _own_address(cluster: ClusterConfig) -> str:
    """Where other processes of the run reach this one."""
    return ray.util.get_node_ip_address() if cluster.address else "127.0.0.1"


class WorkerActor:
    async def start(self, args: Config, keys: Keys) -> None:
        logging.getLogger("verifiers").setLevel(logging.CRITICAL)
        remember_secrets(args.model_dump())
        with loading_for_good():
            self._worker = RolloutWorker(args)
        self._router = Router(args, keys)
        self._worker.engine = self._router

    async def set_routes(self, routes: Routes) -> None:
        await self._router.set_routes(routes)

    async def run(self, assignment: Assignment) -> list[RolloutState]:
        return await self._worker.run(assignment)

    async def waits(self) -> list[Wait]:
        return await self._worker.waits()

    async def close(self) -> None:
        await asyncio.gather(self._worker.close(), self._router.close())


class ServerActor(LocalProcess):
    def __init__(self, args: Config, cluster: ClusterConfig, log: Path, keys: Keys, training: bool) -> None:
        gpus = cluster.gpus_per_server
        hardware = Hardware.for_actor(args, gpus)
        flags = training_flags(args, hardware.device) if training else {}
        super().__init__(args, hardware, log, keys, host=_own_address(cluster), flags=flags | {"tp_size": gpus or 1})


class RankActor:
    async def listen(self, cluster: ClusterConfig) -> tuple[str, int]:
        """Rank 0's address is where the ranks meet."""
        host = _own_address(cluster)
        self._listener = socket.create_server((host, 0))
        return host, self._listener.getsockname()[1]

    async def start(self, args: Config, hardware: Hardware, rank: int, ranks: int, host: str, port: int) -> None:
        if host == "127.0.0.1":
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        with loading_for_good():
            from harness.train.rank import LocalRank

            await in_thread(self._join, hardware, rank, ranks, host, port)
            self._rank = await LocalRank.start(args, hardware)

    def _join(self, hardware: Hardware, rank: int, ranks: int, host: str, port: int) -> None:
        import torch
        import torch.distributed as dist

        if hardware.device == "cuda":
            torch.cuda.set_device(0)  # Ray shows each actor only its own GPU.
        if ranks > 1:
            listener = self._listener.detach() if rank == 0 else None
            store = dist.TCPStore(host, port, ranks, rank == 0, RANKS_TIMEOUT, master_listen_fd=listener)
            backend = "cpu:gloo,cuda:nccl" if hardware.device == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=RANKS_TIMEOUT)

    async def run(self, work: Callable[["Rank"], T], beside: bool) -> T:
        return await self._rank.run(work, beside=beside)
