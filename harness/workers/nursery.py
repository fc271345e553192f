"""A process that has imported what workers need, and forks them, so that a replacement skips seconds of imports.

It never runs an environment's code, so no thread, lock or GPU of theirs is forked. It ends with the job.
"""

import atexit
import contextlib
import functools
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Sequence

import psutil

from harness.collector import loading_for_good
from harness.signals import STOP_SIGNALS
from harness.workers import descendants, keeper

TIDY_INTERVAL_S = 0.5
_PRELOADED = (
    "harness.adapter.environments",
    "harness.adapter.tasksets",
    "harness.engines.sglang.router",
    "loops",
)


class Nursery:
    """The job's end."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as nursery; nursery.serve()"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the job.
            )
        atexit.register(self._close)

    def fork(self, descriptors: Sequence[int]) -> None:
        """A keeper and its worker get these: a lifeline, a channel, stdout and stderr."""
        socket.send_fds(self._control, [b"f"], descriptors)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def _close(self) -> None:
        self._process.kill()
        self._process.wait()


@functools.cache
def _nursery_of(pid: int) -> Nursery:
    return Nursery()


def running_nursery() -> Nursery:
    """One serves all the jobs of a process. Call this early, and its imports overlap with the job's own."""
    if not _nursery_of(os.getpid()).is_running:
        _nursery_of.cache_clear()
    return _nursery_of(os.getpid())


def serve() -> None:
    # A scheduler may signal every process of a job. A handler, unlike SIG_IGN, is not passed on to programs.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with loading_for_good(), contextlib.suppress(Exception):  # A worker meets the same error, and can report it.
        for module in _PRELOADED:
            importlib.import_module(module)
        importlib.import_module("transformers").PreTrainedTokenizerFast  # noqa: B018 (it is imported on first use)
    descendants.adopt_orphans()
    keepers: set[int] = set()
    while True:
        if select.select([control], [], [], TIDY_INTERVAL_S)[0]:
            if not (descriptors := socket.recv_fds(control, 1, 4)[1]):
                return
            if not (pid := os.fork()):
                control.close()
                _become_keeper(*descriptors)
            keepers.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
        if ended := descendants.reap():
            keepers -= ended.keys()
            _kill_orphans(keepers)


def _kill_orphans(keepers: set[int]) -> None:
    """There are some only if a keeper was killed."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            for orphan in () if child.pid in keepers else (*child.children(recursive=True), child):
                orphan.kill()


def _become_keeper(lifeline: int, channel: int, stdout: int, stderr: int) -> None:
    try:
        for ours, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(ours, standard)
            os.close(ours)
        for descriptor in (lifeline, channel):
            os.set_inheritable(descriptor, False)
        keeper.keep(socket.socket(fileno=lifeline), socket.socket(fileno=channel))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
