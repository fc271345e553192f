"""Rank 0 of the process group in which SGLang servers receive weights: NCCL on GPUs, gloo on CPUs."""

import concurrent.futures
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from harness.errors import RunError
from harness.models.wire import BROADCAST_TIMEOUT_S
from harness.runtime.aio import start_thread

T = TypeVar("T")

TIMEOUT = timedelta(seconds=BROADCAST_TIMEOUT_S)


class Broadcaster:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._store: dist.Store | None = None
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
        store = self._store
        assert store
        for prefix in (name, f"{name}/", f"{self._device.type}/"):  # As torch nests them on SGLang's side.
            store = dist.PrefixStore(prefix, store)
        backends: Any = dist
        try:
            if self._device.type == "cuda":
                options = backends.ProcessGroupNCCL.Options()
                options._timeout = 5 * TIMEOUT  # NCCL's watchdog ends the process, so our deadline must come first.
                self._group = backends.ProcessGroupNCCL(store, 0, size, options)
            else:
                options = backends.ProcessGroupGloo._Options()
                options._timeout = TIMEOUT
                options._devices = [backends.ProcessGroupGloo.create_device(hostname=self._host)]
                self._group = backends.ProcessGroupGloo(store, 0, size, options)
        finally:
            del store  # A traceback would keep the rendezvous open.

    def send(self, buffer: torch.Tensor) -> None:
        group = self._group
        _by_deadline(lambda: group.broadcast(buffer, 0).wait(TIMEOUT))

    def leave(self) -> None:
        """Closing the rendezvous also ends the wait of any server that is still in it."""
        group = self._group
        self._group = None
        self._store = None
        if group:
            _by_deadline(group.abort)


def _by_deadline(work: Callable[[], T]) -> T:
    """NCCL connects within a group's first call, where it waits for a missing server without end."""
    try:
        return start_thread(work).result(TIMEOUT.total_seconds())
    except concurrent.futures.TimeoutError:
        raise RunError(f"a server took no part in the broadcast for {TIMEOUT.total_seconds():g} s") from None
