"""A live box, reached through its supervisor. Nothing that comes out of it is trusted."""

import asyncio
import itertools
import marshal
import os
import signal
import socket
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import verifiers.v1 as vf

from loops.box.cgroups import Cgroups
from loops.box.spawn import send, start_supervisor
from loops.box.supervisor.spec import LIMIT_MET, BoxSpec

START_TIMEOUT_S = 120
END_TIMEOUT_S = 30


@dataclass(frozen=True)
class Reply:
    """This is one answer of a box's supervisor."""

    number: int
    text: str
    fd: int | None


class Box:
    """A box takes requests for its supervisor, and hands back the replies."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._loop = asyncio.get_running_loop()
        self._socket, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._ended = asyncio.Event()
        self._limits_met: list[str] = []
        self._loop.add_reader(self._socket, self._receive)

    async def start(self, spec: BoxSpec) -> str:
        """Returns why the host's system is read-only in the box, or nothing. That is the answer to request 0."""
        started = self._waiting[0] = self._loop.create_future()
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                with self._theirs:
                    await send(self._socket, marshal.dumps(vars(spec)))
                    await start_supervisor(self._theirs)
                reply = await started
        except TimeoutError:
            raise vf.SandboxError(f"the box did not start in {START_TIMEOUT_S} s") from None
        except OSError as error:
            raise vf.SandboxError(f"cannot start the box's supervisor: {error}") from None
        if reply.number:
            raise vf.SandboxError(reply.text)
        return reply.text

    def _receive(self) -> bool:
        """Whether there may be more."""
        try:
            message, fds, _, _ = socket.recv_fds(self._socket, 4096, 1)
            request, number, text = message.decode().split(" ", 2)
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            self._disconnect("the box ended")
            return False
        reply = Reply(int(number), text, fds[0] if fds else None)
        if reply.fd is not None:
            os.set_inheritable(reply.fd, False)
        waiter = self._waiting.pop(int(request), None)
        if int(request) == LIMIT_MET:
            self._limits_met.append(text)
        elif waiter and not waiter.done():
            waiter.set_result(reply)
        elif reply.fd is not None:
            os.close(reply.fd)
        return True

    def _disconnect(self, why: str) -> None:
        if not self._ended.is_set():
            self._ended.set()
            self._loop.remove_reader(self._socket)
            self._socket.close()
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_exception(vf.SandboxError(why))
                waiter.exception()  # A background command's has no reader.
        self._waiting.clear()

    async def tell(self, *fields: str, request: int | None = None, fds: Sequence[int] = ()) -> int:
        """The request's id. The supervisor takes requests in order."""
        if any("\0" in field for field in fields):
            raise vf.SandboxError("an argument, path or variable holds a NUL character")
        request = request or next(self._ids)
        for fd in fds:
            if stat.S_ISFIFO(os.fstat(fd).st_mode):
                os.fchmod(fd, 0o666)  # Any user of the box may open it again, as /dev/stdout.
        try:
            await send(self._socket, "\0".join([str(request), *fields]).encode(errors="replace"), fds)
        except OSError as error:
            raise vf.SandboxError(f"cannot reach the box: {error.strerror}") from None
        return request

    async def request(self, *fields: str, fds: Sequence[int] = ()) -> tuple[int, asyncio.Future[Reply]]:
        """The request's id and its reply, which for `spawn` comes when the command ends."""
        request = await self.tell(*fields, fds=fds)
        self._waiting[request] = self._loop.create_future()
        return request, self._waiting[request]

    async def open_file(self, account: str, mode: str, path: str) -> int:
        """Opens a regular file of the box as that user, with the mode "r" or "w"."""
        fd = await self.descriptor("open", account, mode, path)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise vf.SandboxError(f"{path} is not a regular file")
        return fd

    async def descriptor(self, *fields: str) -> int:
        """A file, a listening socket or the network namespace of the box."""
        _, replied = await self.request(*fields)
        reply = await replied
        if reply.fd is None:
            raise vf.SandboxError(f"{fields[-1]}: {reply.text}")
        return reply.fd

    def kill(self, request: int, number: int = signal.SIGKILL) -> None:
        with suppress(OSError):  # The box has ended, and the command with it.
            self._socket.send(f"{request}\0kill\0{int(number)}".encode())

    async def make_room(self) -> None:
        self._cgroups.double_memory()
        await self.tell("make_room")

    async def kill_all_for(self, limit: str) -> None:
        self._limits_met.append(limit)
        await self.tell("kill_all")

    def limits_met(self) -> int:
        """How often processes have been killed for a limit so far."""
        while not self._ended.is_set() and self._receive():  # The supervisor says so before it kills.
            pass
        self._limits_met += ["memory"] * self._cgroups.new_memory_kills()
        return len(self._limits_met)

    def limit_met_since(self, count: int) -> str:
        """memory, processes, disk, or nothing."""
        return self._limits_met[-1] if self.limits_met() > count else ""

    async def close(self) -> None:
        """Returns when all its processes have ended, as the supervisor then closes its end."""
        self._theirs.close()
        try:
            with suppress(OSError):  # It has, or TimeoutError.
                self._socket.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(END_TIMEOUT_S):
                    await self._ended.wait()
        finally:
            self._disconnect("the box was closed")
