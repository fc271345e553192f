"""A bubblewrap box as a Verifiers runtime. Its files are held in memory, so it leaves nothing on the host."""

import asyncio
import os
import posixpath
import socket
import stat
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import verifiers.v1 as vf
from verifiers.v1.runtimes import BaseRuntimeInfo, NetworkPolicyConfig

from harness.aio import patient_timeout
from harness.config.schema import SandboxConfig
from harness.errors import UsageError
from loops.box import layout
from loops.box.box import Box, Reply
from loops.box.output import FLOOD_BYTES, Clipped, Pipe
from loops.box.process import LiveProcess
from loops.box.relay import Relay

_INLINE_BYTES = 2**20


class BubblewrapConfig(NetworkPolicyConfig):
    type: Literal["bubblewrap"] = "bubblewrap"
    options: SandboxConfig = SandboxConfig()
    workdir: str = "/workspace"
    image: str | None = None
    run_folder: Path | None = None

    def runtime_class(self) -> Callable[..., "BubblewrapRuntime"]:
        return BubblewrapRuntime

    def root(self) -> Path | None:
        """The folder that is the box's root file system, or None for the host's system folders."""
        if self.image is not None and self.image not in self.options.images:
            raise UsageError(f"a task needs the image {self.image!r}: map it to a folder in env.sandbox.images")
        root = self.options.rootfs if self.image is None else self.options.images[self.image]
        if root and not root.is_dir():
            raise UsageError(f"env.sandbox: the root file system {root} is not a folder")
        return root


@dataclass(frozen=True)
class Ended:
    code: int
    stdout: Clipped
    stderr: Clipped
    killed_for: str
    """time, memory, processes, or nothing."""


class BubblewrapRuntime(vf.Runtime):
    def __init__(self, config: BubblewrapConfig, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = BaseRuntimeInfo(id=self.name)
        self._boxes: list[Box] = []
        self._online = False
        self._killed_its_program = False
        self._pipes: list[Pipe] = []
        self._live: list[LiveProcess] = []
        self._ports: list[int] = []
        self._relays: dict[int, Relay] = {}

    async def start(self) -> None:
        await self._open_box(network=bool(self.config.options.network))
        if layout.has_seed(self.config.root(), self.config.workdir):
            copied = await self.run(["cp", "-RP", "--preserve=mode,timestamps", f"{layout.SEED}/.", "."], {})
            if copied.exit_code:
                raise vf.SandboxError(f"cannot copy the image's {self.config.workdir}: {copied.stderr[-300:]}")

    async def _open_box(self, *, network: bool) -> None:
        config = self.config
        words = layout.command_line(
            config.options, config.root(), config.workdir, network=network, run_folder=config.run_folder
        )
        self._boxes.append(Box(words))
        self._online = network
        await self._boxes[-1].started()

    async def teardown(self) -> None:
        for relay in self._relays.values():
            await relay.close()
        for pipe in self._pipes:
            pipe.close()
        for process in self._live:
            process.close()
        while self._boxes:
            await self._boxes.pop().close()

    @property
    def _box(self) -> Box:
        if not self._boxes:
            raise vf.SandboxError("the box is not running")
        return self._boxes[-1]

    async def _spawn(
        self, box: Box, argv: list[str], env: dict[str, str], fds: list[int]
    ) -> tuple[int, asyncio.Future[Reply]]:
        return await box.request(*self._spawn_fields(argv, env), fds=fds)

    def _spawn_fields(self, argv: list[str], env: dict[str, str]) -> list[str]:
        variables = [f"{name}={value}" for name, value in (layout.ENVIRONMENT | self.process_env(env)).items()]
        return ["spawn", self.config.workdir, str(len(argv)), *argv, *variables]

    async def execute(
        self,
        argv: list[str],
        env: dict[str, str],
        *,
        stdin: bytes = b"",
        limit: int = FLOOD_BYTES,
        seconds: float | None = None,
        merge: bool = False,
    ) -> Ended:
        """Returns when the command ends, whatever it leaves running in the background."""
        box = self._box
        pipes = [Pipe(limit) for _ in range(1 if merge else 2)]
        self._pipes = [*(pipe for pipe in self._pipes if pipe.is_open), *pipes]
        with ExitStack() as ours:
            source = os.memfd_create("stdin")
            for fd in (source, *(pipe.write_end for pipe in pipes)):
                ours.callback(os.close, fd)
            os.pwrite(source, stdin, 0)
            request, ended = await self._spawn(box, argv, env, [source, pipes[0].write_end, pipes[-1].write_end])
        try:
            with suppress(TimeoutError):
                async with patient_timeout(seconds) if seconds else nullcontext():
                    await asyncio.wait([ended])
        finally:
            in_time = ended.done()
            if not in_time:
                box.kill(request)
        reply = await ended
        return Ended(reply.number, pipes[0].finish(), pipes[-1].finish(), reply.text if in_time else "time")

    async def run(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        return _result(await self.execute(argv, env))

    async def _open_routes(self) -> None:
        """For an agent's program, which alone needs a way to the model and the tools."""
        for port in self._ports:
            if not self._online and port not in self._relays:
                listener = socket.socket(fileno=await self._box.descriptor("listen", str(port)))
                self._relays[port] = Relay(listener, port)

    async def run_program(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        await self._open_routes()
        ended = await self.execute(argv, env, limit=2**20)
        self._killed_its_program = bool(ended.killed_for and ended.code)
        return _result(ended)

    async def open_process(self, argv: list[str], env: dict[str, str]) -> LiveProcess:
        await self._open_routes()
        self._live.append(await LiveProcess.start(self._box, self._spawn_fields(argv, env)))
        return self._live[-1]

    @property
    def killed_its_agent(self) -> bool:
        """Whether a limit ended the last `run_program`, or a live process."""
        return self._killed_its_program or any(process.was_killed_by_a_limit for process in self._live)

    async def run_background(self, argv: list[str], env: dict[str, str], log: str) -> None:
        with (
            open(await self._open("w", log), "wb") as output,
            open(os.memfd_create("stdin"), "rb") as nothing,
        ):
            await self._spawn(self._box, argv, env, [nothing.fileno(), output.fileno(), output.fileno()])

    async def _open(self, mode: str, path: str) -> int:
        fd = await self._box.descriptor("open", mode, posixpath.join(self.config.workdir, path))
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise vf.SandboxError(f"{path} is not a regular file")
        return fd

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        with open(await self._open("r", path), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            size = size if max_bytes is None else min(size, max_bytes)
            if size > self.config.options.disk_mb * 2**20:  # A sparse file can claim any size.
                raise vf.SandboxError(f"{path} is larger than the box's disk")
            return file.read(size) if size < _INLINE_BYTES else await asyncio.to_thread(file.read, size)

    async def write(self, path: str, data: bytes) -> None:
        try:
            with open(await self._open("w", path), "wb") as file:
                if len(data) < _INLINE_BYTES:
                    file.write(data)
                else:
                    await asyncio.to_thread(file.write, data)
        except OSError as error:
            raise vf.SandboxError(f"cannot write {path}: {error.strerror}") from None

    async def prepare_execution(self, routes: list[str] | None) -> None:
        if routes is None:
            return
        self._ports = [url.port for url in map(urlsplit, routes) if url.hostname == "127.0.0.1" and url.port]
        if self.config.network_restricted and self.config.allow:
            raise vf.SandboxError("the task filters the network by host, and a box has all of it or none")
        if self._online and (self.config.options.network == "setup" or self.config.network_restricted):
            await self._go_offline()

    async def _go_offline(self) -> None:
        """A box cannot lose its network, so its files move to one that has none."""
        online = self._box
        await self._open_box(network=False)
        # Only the box's own files: `-fstype` leaves out the mount points that `-xdev` stops at.
        pack = 'cd / && find . ".$0" -xdev -mindepth 1 \\( -path ./etc -o -path ./dev -o -path ./.harness \\) -prune'
        pack += " -o -fstype tmpfs -print0 | tar --null --no-recursion -T - -cf -"
        with ExitStack() as ours:
            read, write = os.pipe()
            null = os.memfd_create("messages")
            for fd in (read, write, null):
                ours.callback(os.close, fd)
            _, packed = await self._spawn(online, ["bash", "-c", pack, self.config.workdir], {}, [null, write, null])
            _, unpacked = await self._spawn(
                self._box, ["tar", "-C", "/", "-xpf", "-", "--no-same-owner"], {}, [read, null, null]
            )
        if (await packed).number or (await unpacked).number:
            raise vf.SandboxError("cannot move the set-up's files into a box without network")
        self._boxes.remove(online)
        await online.close()


def _result(ended: Ended) -> vf.ProgramResult:
    return vf.ProgramResult(ended.code, ended.stdout.text(), ended.stderr.text())


async def try_box(config: BubblewrapConfig) -> None:
    """Start one box, so that a missing or blocked bubblewrap is one clear error before any rollout."""
    if sys.platform != "linux":
        raise UsageError(
            "the sandbox needs Linux. On macOS, run the harness in a Linux VM or container, "
            "or set env.agent.runtime.type = 'docker'"
        )
    box = BubblewrapRuntime(config)
    try:
        await box.start()
        if (result := await box.run(["bash", "-c", "true"], {})).exit_code:
            raise vf.SandboxError(result.stderr.strip())
    except vf.SandboxError as error:
        raise UsageError(
            f"the sandbox does not start: {error}\n"
            "It needs bubblewrap 0.8 or newer (apt install bubblewrap), user namespaces, and bash and Python 3.8+ in "
            "the box. In Docker, add --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined. On macOS, use a Linux VM or env.agent.runtime.type = 'docker'."
        ) from None
    finally:
        await box.stop()
