"""Real processes that skip the imports: each is forked from one server that has torch and Verifiers loaded.

Such a process may start others that use CUDA, but cannot use it itself.
"""

import contextlib
import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

from harness.cli import main
from harness.workers.process import forkserver

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.helpers.preloaded"])


class _PreloadedForkServer(forkserver.ForkServer):
    """It skips the imports too. Jobs in the test's own process, and those on Ray, start a real one."""

    is_running = True

    def __init__(self):
        self._control, theirs = socket.socketpair()
        if not os.fork():
            os.setsid()
            os.dup2(theirs.fileno(), 0)
            os.closerange(3, 1024)
            try:
                forkserver.serve()
            finally:
                os._exit(0)
        theirs.close()


def _child(fn, args, env, cwd, stdout, stderr):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY), number)
    forked = _PreloadedForkServer()
    forkserver._fork_server_of = lambda pid: forked
    sys.exit(fn(*args))


class Forked(contextlib.AbstractContextManager):
    """`fn(*args)`, whose result is the exit code. Leaving `with` kills it."""

    def __init__(self, fn, *args, stdout=None, **variables):
        self._files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        outputs = (stdout or self._files[0].name, self._files[1].name)
        self._process = FORKS.Process(target=_child, args=(fn, args, os.environ | variables, os.getcwd(), *outputs))
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return Path(self._files[0].name).read_text()

    @property
    def stderr(self):
        return Path(self._files[1].name).read_text()

    def wait(self, seconds=600):
        """The exit code, or None if it still runs."""
        self._process.join(seconds)
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def __exit__(self, *exception):
        self._process.kill()
        self._process.join()


def start_harness(*words, **options):
    return Forked(main, list(map(str, words)), **options)


def finished(process):
    """`process`, which has ended with exit code 0."""
    with process:
        assert process.wait(1800) == 0, process.stdout + process.stderr
    return process


def all_finished(*ranks):
    """Shows the output of every rank, as the first to fail ends the others with an error that says nothing."""
    codes = [rank.wait(1800) for rank in ranks]
    assert codes == [0] * len(ranks), "\n".join(rank.stdout + rank.stderr for rank in ranks)
