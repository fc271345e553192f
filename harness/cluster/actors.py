"""What runs in Ray's processes: the same worker, server and trainer rank that run without a cluster."""

import os
import pickle
import socket
from collections.abc import Awaitable, Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import ray

from harness.cluster.variables import adopt_variables
from harness.config.schema import ClusterConfig, Config
from harness.engines.sglang.http import Keys
from harness.engines.sglang.launcher import LocalProcess
from harness.engines.sglang.needs import training_flags
from harness.hardware.devices import Hardware
from harness.runtime.aio import in_thread
from harness.runtime.garbage import freezing_new_objects
from harness.workers.child import ChildWorker
from harness.workers.exits import WorkerDied, WorkerExit
from harness.workers.process.forkserver import running_fork_server
from harness.workers.process.watchdog import Limits

if TYPE_CHECKING:
    from harness.trainer.rank import Rank

T = TypeVar("T")

RANKS_TIMEOUT = timedelta(minutes=30)


def _own_address(cluster: ClusterConfig) -> str:
    """Where other processes of the run reach this one."""
    return ray.util.get_node_ip_address() if cluster.address else "127.0.0.1"


class HostActor:
    """Has workers on its node, by number. They are its child processes, as they would be the job's."""

    def __init__(self, variables: dict[str, str]) -> None:
        adopt_variables(variables)
        self._workers: dict[int, ChildWorker] = {}

    async def start(self, number: int, limits: Limits) -> None:
        running_fork_server().preload_tokenizers()
        self._workers[number] = ChildWorker(limits)
        await self._workers[number].start()

    async def call(self, number: int, method: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> T:
        if number not in self._workers:  # Ray has restarted this actor.
            raise WorkerDied
        return await self._workers[number].call(method, *args)

    async def ended(self, number: int) -> WorkerExit:
        if number not in self._workers:
            raise WorkerDied
        return await self._workers[number].ended()

    async def kill(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            await worker.kill()


class ServerActor(LocalProcess):
    def __init__(
        self,
        variables: dict[str, str],
        args: Config,
        cluster: ClusterConfig,
        log: Path,
        keys: Keys,
        training: bool,
        gpu_share: float,
    ) -> None:
        adopt_variables(variables)
        gpus = cluster.gpus_per_server
        hardware = Hardware.for_actor(args, gpus)
        flags = training_flags(args, hardware.device) if training else {}
        if training and gpus and cluster.colocate:
            flags["mem_fraction_static"] = gpu_share
        super().__init__(args, hardware, log, keys, host=_own_address(cluster), flags=flags | {"tp_size": gpus or 1})


class RankActor:
    def __init__(self, variables: dict[str, str]) -> None:
        adopt_variables(variables)

    async def listen(self, cluster: ClusterConfig) -> tuple[str, int]:
        """Rank 0's address is where the ranks meet."""
        host = _own_address(cluster)
        self._listener = socket.create_server((host, 0))
        return host, self._listener.getsockname()[1]

    async def start(self, args: Config, hardware: Hardware, rank: int, ranks: int, host: str, port: int) -> None:
        if host == "127.0.0.1":
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        with freezing_new_objects():
            from harness.trainer.rank import LocalRank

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

    async def receive(self, update: int, packed: bytes) -> None:
        await self._rank.send(0, update, pickle.loads(packed))
