"""Starts a supervisor for each box, by asking one small process to fork."""

import asyncio
import fcntl
import os
import re
import socket
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from harness.runtime.process_state import fork_servers
from loops.linux import kernel
from loops.linux.bare_python import command_for


class _SupervisorSpawner:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        self._owner = os.getpid()
        command = command_for("loops.box.supervisor.main")
        variables = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        with theirs, open(_sealed_loader(), "rb") as loader:
            # With a session of its own, so that Ctrl-C reaches the harness and not the boxes.
            self._process = subprocess.Popen(
                [command[0], *command, str(loader.fileno())],
                executable=f"/proc/self/fd/{loader.fileno()}",
                pass_fds=[loader.fileno()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=variables,
                cwd="/",
                start_new_session=True,
            )
        fork_servers.append(self._process)

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None


def _sealed_loader() -> int:
    """A copy of the dynamic loader, to start Python with.

    A script in a box can name /proc/self/exe as its interpreter, and so get hold of the program that forked it.
    That must be no file of the host's.
    """
    loader = re.findall(r"/\S*/ld-[^/\s]*\.so[.\d]*", Path("/proc/self/maps").read_text())[0]
    copy = kernel.memory_file("loader")
    os.write(copy, Path(loader).read_bytes())
    fcntl.fcntl(copy, kernel.F_ADD_SEALS, kernel.ALL_SEALS)
    return copy


_spawner: _SupervisorSpawner | None = None
_starting = threading.Lock()


async def send(target: socket.socket, message: bytes, fds: Sequence[int] = ()) -> None:
    while True:
        try:
            socket.send_fds(target, [message], fds)
            return
        except BlockingIOError:
            await asyncio.sleep(0.01)


async def start_supervisor(control: socket.socket) -> None:
    """It serves whoever has the other end of `control`."""
    global _spawner
    with _starting:
        if not (_spawner and _spawner.is_usable):
            _spawner = _SupervisorSpawner()
    await send(_spawner.socket, b".", [control.fileno()])
