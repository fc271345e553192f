"""A way out of a box's own network, through slirp4netns. It can come and go while the box's servers run on."""

import asyncio
import fcntl
import os
import shutil
import subprocess
from contextlib import ExitStack

import verifiers.v1 as vf

from harness.runtime.aio import in_thread
from loops.box.box import Box
from loops.linux.kernel import NS_GET_USERNS

PROGRAM = "slirp4netns"
NAME_SERVER = "10.0.2.3"


class Uplink:
    """The uplink connects one box to the network, and disconnects it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._switching = asyncio.Lock()

    @property
    def is_up(self) -> bool:
        return self._process is not None

    async def connect(self, box: Box) -> None:
        async with self._switching:
            if not self._process:
                await self._start(await box.descriptor("network"))

    async def _start(self, network: int) -> None:
        with ExitStack() as theirs:
            users = fcntl.ioctl(network, NS_GET_USERNS)
            for fd in (network, users):
                theirs.callback(os.close, fd)
            if not shutil.which(PROGRAM):
                raise vf.SandboxError(f"env.sandbox.network needs {PROGRAM} (apt install {PROGRAM})")
            # It ends when its input closes, and says on its output that it is ready.
            words = [PROGRAM, "--configure", "--mtu=65520", "--disable-host-loopback", "--exit-fd=0", "--ready-fd=1"]
            words += ["--netns-type=path", f"--userns-path=/proc/self/fd/{users}", f"/proc/self/fd/{network}", "tap0"]
            pipe = subprocess.PIPE
            process = self._process = subprocess.Popen(
                words, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=[network, users], start_new_session=True
            )
        if not await in_thread(_becomes_ready, process):
            _, said = await in_thread(process.communicate)
            self._process = None
            raise vf.SandboxError(f"{PROGRAM} failed: {said.decode(errors='replace').strip()[-500:]}")

    async def disconnect(self) -> None:
        async with self._switching:
            if process := self._process:
                self._process = None
                process.kill()
                await in_thread(process.communicate)


def _becomes_ready(process: subprocess.Popen[bytes]) -> bool:
    assert process.stdout
    return process.stdout.read(1) == b"1"
