"""Rank 0 of the process group in which SGLang servers receive weights: NCCL on GPUs, gloo on CPUs."""

import socket
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from harness.errors import RunError

TIMEOUT = timedelta(minutes=5)


class Broadcaster:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._group: Any = None

    def host(self, server_url: str, server_device: str) -> tuple[str, int, str]:
        """Open the rendezvous, on the one interface by which the server is reached."""
        if server_device != self._device.type:
            raise RunError(f"the trainer is on {self._device.type} and the servers are on {server_device}")
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((urlsplit(server_url).hostname, 1))  # Sends nothing.
            self._host = route.getsockname()[0]
        listener = socket.create_server((self._host, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self._host,
            port,
            is_master=True,
            timeout=TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return self._host, port, "nccl" if self._device.type == "cuda" else "gloo"

    def join(self, name: str, size: int) -> None:
        store: dist.Store = self._store
        for prefix in (name, f"{name}/", f"{self._device.type}/"):  # As torch nests them on SGLang's side.
            store = dist.PrefixStore(prefix, store)
        backends: Any = dist
        if self._device.type == "cuda":
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._group = backends.ProcessGroupNCCL(store, 0, size, options)
        else:
            options = backends.ProcessGroupGloo._Options()
            options._timeout = TIMEOUT
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=self._host)]
            self._group = backends.ProcessGroupGloo(store, 0, size, options)

    def send(self, tensors: list[torch.Tensor]) -> None:
        for sending in [self._group.broadcast(tensor.contiguous(), 0) for tensor in tensors]:
            sending.wait()
