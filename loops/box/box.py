"""A live box, reached through its supervisor. Nothing that comes out of it is trusted."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

import verifiers.v1 as vf

START_TIMEOUT_S = 120


@dataclass(frozen=True)
class Reply:
    number: int
    text: str
    fd: int | None


class Box:
    def __init__(self, command_line: list[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            # With a session of its own, so that Ctrl-C reaches the harness and not the boxes.
            self._process = subprocess.Popen(
                command_line,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            self._socket.close()
            raise vf.SandboxError(f"cannot run {command_line[0]}: {error.strerror}") from None
        finally:
            theirs.close()
        self._socket.setblocking(False)
        self._ids = itertools.count(1)
        # The supervisor says that it is up by answering request 0.
        self._waiting = {0: self._loop.create_future()}
        self._started: asyncio.Future[Reply] = self._waiting[0]
        self._loop.add_reader(self._socket, self._receive)

    async def started(self) -> None:
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                await self._started
        except TimeoutError:
            raise vf.SandboxError(f"the box did not start in {START_TIMEOUT_S} s") from None

    def _receive(self) -> None:
        try:
            message, fds, _, _ = socket.recv_fds(self._socket, 4096, 1, socket.MSG_CMSG_CLOEXEC)
            request, number, text = message.decode().split(" ", 2)
            reply = Reply(int(number), text, fds[0] if fds else None)
            waiter = self._waiting.pop(int(request), None)
        except BlockingIOError:
            return
        except (OSError, ValueError):
            assert self._process.stderr
            os.set_blocking(self._process.stderr.fileno(), False)
            said = " ".join((self._process.stderr.read(2000) or b"").decode(errors="replace").split())
            return self._disconnect(f"the box ended: {said or 'it was killed'}")
        if waiter and not waiter.done():
            waiter.set_result(reply)
        elif reply.fd is not None:
            os.close(reply.fd)

    def _disconnect(self, why: str) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_exception(vf.SandboxError(why))
                waiter.exception()  # A background command's has no reader.
        self._waiting.clear()

    async def request(self, *fields: str, fds: Sequence[int] = ()) -> tuple[int, asyncio.Future[Reply]]:
        """The request's id and its reply, which for `spawn` comes when the command ends."""
        if any("\0" in field for field in fields):
            raise vf.SandboxError("an argument, path or variable holds a NUL character")
        request = next(self._ids)
        message = "\0".join([str(request), *fields]).encode(errors="replace")
        while True:
            try:
                socket.send_fds(self._socket, [message], fds)
            except BlockingIOError:
                await asyncio.sleep(0.01)
            except OSError as error:
                raise vf.SandboxError(f"cannot reach the box: {error.strerror}") from None
            else:
                self._waiting[request] = self._loop.create_future()
                return request, self._waiting[request]

    async def descriptor(self, *fields: str) -> int:
        """A file or a listening socket, opened inside the box."""
        _, replied = await self.request(*fields)
        reply = await replied
        if reply.fd is None:
            raise vf.SandboxError(f"{fields[-1]}: {reply.text}")
        return reply.fd

    def kill(self, request: int, number: int = signal.SIGKILL) -> None:
        try:  # noqa: SIM105
            self._socket.send(f"{request}\0kill\0{int(number)}".encode())
        except OSError:
            pass  # The box has ended, and the command with it.

    async def close(self) -> None:
        """The supervisor exits when its socket closes, and the kernel then ends all that it started."""
        self._disconnect("the box was closed")
        delay = 0.002
        while self._process.poll() is None:
            await asyncio.sleep(delay)
            delay = min(delay * 1.5, 4)
            if delay == 4:
                self._process.kill()
        assert self._process.stderr
        self._process.stderr.close()
