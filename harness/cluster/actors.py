"""What runs in Ray's processes: the same worker, server and trainer rank that run without a cluster."""

import asyncio
import logging
import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray

from harness.config.schema import Config
from harness.engines.sglang.launcher import LocalProcess
from harness.engines.sglang.router import Router, Routes
from harness.errors import RunError, UsageError
from harness.rollout.tasks import Draw
from harness.state import Mode, RolloutState
from harness.workers.local import RolloutWorker


def address(args: Config) -> str:
    """Where other processes of the run reach this one."""
    return ray.util.get_node_ip_address() if args.cluster and args.cluster.address else "127.0.0.1"


DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError)


async def result(reference: Any) -> Any:
    """Our errors come back as themselves, without Ray's traceback around them."""
    try:
        return await reference
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UsageError | RunError | OSError):
            raise error.cause from None
        raise


@ray.remote(num_cpus=0, max_concurrency=100_000)
class WorkerActor:
    async def start(self, args: Config, keys: tuple[str, str], routes: Routes) -> int:
        logging.getLogger("verifiers").setLevel(logging.CRITICAL)
        self._worker, self._router = RolloutWorker(args), Router(args, *keys)
        self._worker.engine = self._router
        await self._router.set_routes(routes)
        return os.getpid()

    async def set_routes(self, routes: Routes) -> None:
        await self._router.set_routes(routes)

    async def run(self, draw: Draw, mode: Mode, step: int, n: int) -> list[RolloutState]:
        return await self._worker.run(draw, mode, step, n)

    async def waits(self) -> list[tuple[str, float]]:
        return await self._worker.waits()

    async def close(self) -> None:
        await asyncio.gather(self._worker.close(), self._router.close())


@ray.remote(num_cpus=0)
class ServerActor(LocalProcess):
    def __init__(self, args: Config, log: Path, admin_key: str, api_key: str) -> None:
        assert args.cluster
        gpus = args.cluster.gpus_per_server
        args = args.model_copy(update={"device": "cuda" if gpus else "cpu"})
        super().__init__(args, log, admin_key, api_key=api_key, host=address(args), cuda_flags={"tp_size": gpus})


@ray.remote(num_cpus=0)
class RankActor:
    def listen(self, args: Config) -> tuple[str, int]:
        host = address(args)
        self._listener = socket.create_server((host, 0))
        return host, self._listener.getsockname()[1]

    def start(self, args: Config, rank: int, host: str, port: int) -> None:
        import torch
        import torch.distributed as dist

        from harness.train.rank import Rank

        assert args.cluster
        ranks, on_gpu = args.cluster.trainer_ranks, args.cluster.gpus_per_rank > 0
        if host == "127.0.0.1":
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if on_gpu:
            os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # As SGLang does; both ends of a broadcast must agree.
            torch.cuda.set_device(0)  # Ray shows each actor only its own GPU.
        if ranks > 1:
            timeout, fd = timedelta(minutes=30), None if rank else self._listener.detach()
            store = dist.TCPStore(host, port, ranks, rank == 0, timeout, master_listen_fd=fd)
            backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
        self._rank = Rank(args.model_copy(update={"device": "cuda" if on_gpu else "cpu"}))

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        return self._rank.call(method, *args)
