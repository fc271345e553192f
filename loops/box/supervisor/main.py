"""The spawner forks a supervisor for each socket that the harness sends, and ends with the harness."""

import _socket
import gc
import os
import select
import signal
import sys

from loops.box.supervisor.server import BoxSupervisor, receive
from loops.linux import kernel


def main() -> None:
    harness = os.getppid()
    os.close(int(sys.argv[1]))  # The loader.
    requests = _socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    os.umask(0o022)
    with open("/proc/self/comm", "w") as name:
        name.write("harness-supervisor")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        signal.signal(number, signal.SIG_DFL)  # A worker ignores some, and commands would inherit that.
    signal.signal(signal.SIGCHLD, _reap)
    sys.meta_path.clear()  # In a box, an import would run the model's files.
    gc.disable()
    while os.getppid() == harness:
        if select.select([requests], [], [], 1)[0]:
            message, fds = receive(requests, 1)
            if not message:
                return
            if not os.fork():
                requests.close()
                _become_supervisor(*fds)
            os.close(*fds)


def _become_supervisor(control: int) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        supervisor = BoxSupervisor(_socket.socket(fileno=control))
        kernel.signal_when_parent_ends(signal.SIGKILL)
        supervisor.run()
    finally:
        os._exit(0)


def _reap(*_: object) -> None:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        pass
