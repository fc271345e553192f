"""A bubblewrap box as a Verifiers runtime. It leaves nothing on the host."""

import asyncio
import os
import posixpath
import re
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

import verifiers.v1 as vf
from verifiers.v1.runtimes import BaseRuntimeInfo

from harness.adapter.box_use import note_lack
from loops.box.box import Box
from loops.box.config import BoxConfig
from loops.box.entrypoint import Entrypoint
from loops.box.layout import WORKDIR
from loops.box.opening import OpenBox, open_box
from loops.box.output import FLOOD_BYTES, Clipped, Pipe
from loops.box.process import LiveProcess
from loops.box.relay import Relay
from loops.box.sources import source_of
from loops.box.uplink import Uplink
from loops.images.cache import ImageCache
from loops.images.root_folder import RootFolder
from loops.linux.ids import HOW_TO_GET_IDS, host_ids
from loops.linux.kernel import memory_file

_INLINE_BYTES = 2**20
_NO_NETWORK = re.compile(
    "Network is unreachable|Temporary failure (in name resolution|resolving)|Could not resolve|"
    "Name or service not known|EAI_AGAIN|dns error|bad address '"
)
_NO_SUCH_ID = re.compile(r"(ch(own|grp)|ownership|set[a-z]*[ug]id|set ?groups).{0,200}: (Invalid arg|Operation not p)")


class BubblewrapConfig(BoxConfig):
    """This config makes Verifiers start a `BubblewrapRuntime`."""

    def runtime_class(self) -> type["BubblewrapRuntime"]:
        return BubblewrapRuntime


@dataclass(frozen=True)
class Ended:
    """This says how a command ended, and what it printed."""

    code: int
    stdout: Clipped
    stderr: Clipped
    killed_for: str
    """time, output, background output, memory, processes, disk, or nothing."""
    has_ended_its_shell: bool = False


class BubblewrapRuntime(vf.Runtime):
    """This runtime goes through set-up, the agent's turn and grading. A grader's fresh box has no agent's turn."""

    supports_user = True

    def __init__(self, config: BubblewrapConfig, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = BaseRuntimeInfo(id=self.name)
        self._opened: OpenBox | None = None
        self._resources = AsyncExitStack()
        self._shares_network = config.options.network == "host"
        self._entrypoint: Entrypoint | None = None
        self._uplink = Uplink()
        self._agents_at_work = 0
        self._grades_offline = False
        self._killed_its_program = False
        self._pipes: list[Pipe] = []
        self._live: list[LiveProcess] = []
        self._ports: list[int] = []
        self._routes: set[int] = set()

    async def start(self) -> None:
        config = self.config
        image = None
        if source := source_of(config):
            image = await self._resources.enter_async_context(ImageCache.of(config.options).holding(source))
        if isinstance(source, RootFolder) and not config.workdir:
            config = config.model_copy(update={"workdir": WORKDIR})
        try:
            self._opened = opened = await open_box(config, image, self._resources)
        except vf.SandboxError as error:
            raise vf.SandboxError(f"no box starts over the image {source.name}: {error}" if source else error) from None
        self.config = config.model_copy(update={"workdir": opened.workdir})
        if config.options.network:
            await self._connect()
        if image:
            self._entrypoint = Entrypoint(opened, image.settings)
            self._resources.callback(self._entrypoint.close)
            await self._entrypoint.start(self.env)

    async def wait_until_healthy(self) -> None:
        """Raises if the image's ENTRYPOINT has failed, or its HEALTHCHECK does."""
        if self._entrypoint:
            await self._entrypoint.wait_until_healthy(lambda argv: self.run(argv, {}))

    async def teardown(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._live:
            process.close()
        await self._uplink.disconnect()
        await self._resources.aclose()
        self._opened = None

    @property
    def _open_box(self) -> OpenBox:
        if not self._opened:
            raise vf.SandboxError("the box is not running")
        return self._opened

    @property
    def box(self) -> Box:
        return self._open_box.box

    @property
    def has_image(self) -> bool:
        return self._entrypoint is not None

    def on_teardown(self, close: Callable[[], None]) -> None:
        self._resources.callback(close)

    def spawn_fields(self, argv: list[str], env: dict[str, str]) -> list[str]:
        return self._open_box.spawn_fields(argv, self.process_env(env), self.user)

    async def execute(self, argv: list[str], env: dict[str, str], limit: int = FLOOD_BYTES) -> Ended:
        """Returns when the command ends, whatever it leaves running in the background."""
        box = self.box
        fields = self.spawn_fields(argv, env)
        limits_met = box.limits_met()
        stdout = Pipe(limit)
        stderr = Pipe(limit)
        self._pipes = [*(pipe for pipe in self._pipes if pipe.is_open), stdout, stderr]
        request, ended = await self._open_box.start(fields, stdout, stderr)
        try:
            reply = await asyncio.shield(ended)
        except asyncio.CancelledError:
            box.kill(request)
            raise
        if reply.number < 0:
            raise vf.SandboxError(f"cannot start a command in the box: {reply.text}")
        return Ended(reply.number, stdout.finish(), stderr.finish(), box.limit_met_since(limits_met))

    async def run(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        ended = await self.execute(argv, env)
        result = _result(ended)
        if ended.killed_for:
            note_lack("room", f"the box met its limit on {ended.killed_for}", result)
        elif not (self._shares_network or self._uplink.is_up):
            note_lack("the network", _NO_NETWORK, result)
        if self.has_image and not host_ids().has_several:
            note_lack(f"user ids ({HOW_TO_GET_IDS})", _NO_SUCH_ID, result)
        return result

    async def alive(self) -> bool:
        """Verifiers' runs a program, which the model could have deleted."""
        try:
            os.close(await self.box.descriptor("network"))
        except vf.SandboxError:
            return False
        return True

    async def _open_routes(self) -> None:
        """For an agent's program, which alone needs a way to the model and the tools."""
        for port in self._ports:
            if not self._shares_network and port not in self._routes:
                self._routes.add(port)
                listener = socket.socket(fileno=await self.box.descriptor("listen", str(port)))
                self._resources.push_async_callback(Relay(listener, port).close)

    async def run_program(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        await self._open_routes()
        ended = await self.execute(argv, env, limit=2**20)
        self._killed_its_program = bool(ended.killed_for and ended.code)
        return _result(ended)

    async def open_process(self, argv: list[str], env: dict[str, str]) -> LiveProcess:
        await self._open_routes()
        self._live.append(await LiveProcess.start(self.box, self.spawn_fields(argv, env)))
        return self._live[-1]

    @property
    def killed_its_agent(self) -> bool:
        """Whether a limit ended the last `run_program`, or a live process."""
        return self._killed_its_program or any(process.was_killed_by_a_limit for process in self._live)

    async def run_background(self, argv: list[str], env: dict[str, str], log: str) -> None:
        with (
            open(await self._open("w", log), "wb") as output,
            open(memory_file("stdin"), "rb") as nothing,
        ):
            await self.box.tell(*self.spawn_fields(argv, env), fds=[nothing.fileno(), output.fileno(), output.fileno()])

    async def _open(self, mode: str, path: str) -> int:
        opened = self._open_box
        return await opened.box.open_file(self.user or opened.account, mode, posixpath.join(opened.workdir, path))

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        with open(await self._open("r", path), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            size = size if max_bytes is None else min(size, max_bytes)
            if size > 2 * self.config.disk_mb * 2**20:  # A sparse file can claim any size.
                raise vf.SandboxError(f"{path} is larger than the box's disk")
            return file.read(size) if size < _INLINE_BYTES else await asyncio.to_thread(file.read, size)

    async def write(self, path: str, data: bytes) -> None:
        opened = self._open_box
        with open(memory_file("content"), "wb") as content:
            if len(data) < _INLINE_BYTES:
                content.write(data)
            else:
                await asyncio.to_thread(content.write, data)
            content.flush()
            fields = self.user or opened.account, posixpath.join(opened.workdir, path)
            _, replied = await opened.box.request("write", *fields, fds=[content.fileno()])
        if (reply := await replied).number:
            raise vf.SandboxError(f"cannot write {path}: {reply.text}")

    async def prepare_execution(self, routes: list[str] | None) -> None:
        """Verifiers gives None before trusted work, and no routes in a box that only grades."""
        config = self.config
        if routes is None:
            return await self._connect_if_allowed()
        self._agents_at_work += bool(routes)
        self._ports = [url.port for url in map(urlsplit, routes) if url.hostname == "127.0.0.1" and url.port]
        if config.network_restricted and config.allow:
            raise vf.SandboxError("the task filters the network by host, and a box has all of it or none")
        network = config.options.network
        if config.network_restricted or network == "setup" or (routes and network == "setup+grading"):
            await self._close_network()

    def keep_grading_offline(self) -> None:
        self._grades_offline = True

    async def _close_network(self) -> None:
        """What runs on the host's network is killed, as it cannot be taken off it."""
        await self._uplink.disconnect()
        if self._shares_network:
            self._shares_network = False
            await self.box.tell("isolate")

    async def begin_grading(self) -> None:
        """Called when an agent has ended. Others may share the box."""
        self._agents_at_work = max(0, self._agents_at_work - 1)
        if not self._agents_at_work and not self.stopped:
            await self._open_box.make_room()
            await self._connect_if_allowed()

    async def _connect_if_allowed(self) -> None:
        if self._agents_at_work:
            return
        if self._grades_offline:
            await self._close_network()
        elif self.config.options.network in (True, "setup+grading"):
            await self._connect()

    async def _connect(self) -> None:
        if not self._shares_network:
            await self._uplink.connect(self.box)


def _result(ended: Ended) -> vf.ProgramResult:
    return vf.ProgramResult(ended.code, ended.stdout.text(), ended.stderr.text())
