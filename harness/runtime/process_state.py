"""A job changes settings of the whole process. This module puts them back, as the process may be a user's own."""

import gc
import os
import resource
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness.errors import UsageError
from harness.runtime.garbage import is_frozen
from harness.runtime.logs import logging_to_stderr, warn_once
from harness.runtime.seeds import restoring_generators

fork_servers: list[subprocess.Popen[bytes]] = []
"""Those of workers and of boxes. One that a job started ends with it."""

_in_use = threading.Lock()


@contextmanager
def borrowing_the_process() -> Iterator[None]:
    if not _in_use.acquire(blocking=False):
        raise UsageError("another job runs in this process, and they would share its random generators: await it first")
    with ExitStack() as restore:
        restore.callback(_in_use.release)
        restore.callback(_restore_variables, dict(os.environ))
        restore.enter_context(logging_to_stderr())
        restore.enter_context(restoring_generators())
        restore.callback(sys.path.__setitem__, slice(None), list(sys.path))
        restore.callback(setattr, sys, "excepthook", sys.excepthook)  # wandb and Ray set theirs.
        restore.callback(free_memory, thaw=not is_frozen())
        restore.callback(_end_helpers, len(fork_servers))
        hub = sys.modules.get("huggingface_hub.utils")
        if not (os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS") or (hub and hub.are_progress_bars_disabled())):
            restore.callback(_show_progress_bars)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # For torch: page faults take a tenth of a CPU step.
        # Each rollout in flight holds a connection, and each box a few pipes.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 10_240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
        restore.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        warn_once.cache_clear()
        yield


def _restore_variables(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _end_helpers(first: int) -> None:
    while len(fork_servers) > first:
        with fork_servers.pop() as server:
            server.kill()
    if compiler := sys.modules.get("torch._inductor.async_compile"):  # It starts new ones when it needs them.
        compiler.shutdown_compile_workers()


def _show_progress_bars() -> None:
    if library := sys.modules.get("transformers.utils.logging"):
        library.enable_progress_bar()


def free_memory(*, thaw: bool = False) -> None:
    """The model lies in reference cycles, and the next job needs its memory."""
    if thaw:
        gc.unfreeze()
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
