"""The fork server has imported what workers need, and forks them, so that a replacement skips seconds of imports.

It never runs an environment's code, so no thread, lock or GPU of theirs is forked. It ends with the job.
"""

import contextlib
import functools
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Sequence

import psutil

from harness.config.rules import is_on_a_cluster, worker_count
from harness.config.schema import Config
from harness.runtime.garbage import freezing_new_objects
from harness.runtime.process_state import fork_servers
from harness.runtime.signals import STOP_SIGNALS
from harness.workers.process import descendants, monitor

TIDY_INTERVAL_S = 0.5
_PRELOADED = (
    "harness.adapter.loop",
    "harness.engines.sglang.router",
    "loops",
)
_PRELOAD_TOKENIZERS = b"t"


class ForkServer:
    """The job starts the fork server with this, and asks it for workers."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as server; server.serve()"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the job.
            )
        fork_servers.append(self._process)

    def preload_tokenizers(self) -> None:
        with contextlib.suppress(ConnectionError):  # The first worker then starts another server.
            self._control.send(_PRELOAD_TOKENIZERS)

    def fork(self, descriptors: Sequence[int]) -> None:
        """A monitor and its worker get these: the control socket, the channel, stdout and stderr."""
        socket.send_fds(self._control, [b"f"], descriptors)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None


@functools.cache
def _fork_server_of(pid: int) -> ForkServer:
    return ForkServer()


def running_fork_server() -> ForkServer:
    if not _fork_server_of(os.getpid()).is_running:
        _fork_server_of.cache_clear()
    return _fork_server_of(os.getpid())


def prepare_workers(args: Config) -> None:
    """Call this early, and the imports of a job's local workers overlap with its own."""
    if worker_count(args) and not is_on_a_cluster(args):
        server = running_fork_server()
        if not args.client.base_url:
            server.preload_tokenizers()


def _preload(*names: str) -> None:
    with freezing_new_objects(), contextlib.suppress(Exception):  # A worker meets the same error, and can report it.
        for name in names:
            pkgutil.resolve_name(name)


def serve() -> None:
    # A scheduler may signal every process of a job. A handler, unlike SIG_IGN, is not passed on to programs.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _preload(*_PRELOADED)
    descendants.adopt_orphans()
    monitors: set[int] = set()
    while True:
        if select.select([control], [], [], TIDY_INTERVAL_S)[0]:
            request, descriptors, _, _ = socket.recv_fds(control, 1, 4)
            if request == _PRELOAD_TOKENIZERS:
                _preload("transformers:PreTrainedTokenizerFast")
                continue
            if not descriptors:
                return
            if not (pid := os.fork()):
                control.close()
                _become_monitor(*descriptors)
            monitors.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
        if ended := descendants.reap():
            monitors -= ended.keys()
            _kill_orphans(monitors)


def _kill_orphans(monitors: set[int]) -> None:
    """There are some only if a monitor was killed."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            for orphan in () if child.pid in monitors else (*child.children(recursive=True), child):
                orphan.kill()


def _become_monitor(control: int, channel: int, stdout: int, stderr: int) -> None:
    try:
        for ours, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(ours, standard)
            os.close(ours)
        for descriptor in (control, channel):
            os.set_inheritable(descriptor, False)
        monitor.run(socket.socket(fileno=control), socket.socket(fileno=channel))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
