"""A live process in a box, which the harness talks to through its standard streams."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from typing import Self

import verifiers.v1 as vf
from verifiers.v1.runtimes import RuntimeProcess

from loops.box.box import Box, Reply


class LiveProcess(RuntimeProcess):
    """Its output waits in the pipes until it is read, so it cannot flood the harness."""

    _request: int
    _ended: asyncio.Future[Reply]

    def __init__(self, box: Box) -> None:
        self._box = box
        self._limits_met = box.limits_met()
        self._transports: list[asyncio.BaseTransport] = []

    @classmethod
    async def start(cls, box: Box, spawn_fields: list[str]) -> Self:
        process = cls(box)
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = (os.pipe() for _ in range(3))
        try:
            process._stdin = await process._writer(to_stdin)
            process.stdout = _chunks(await process._reader(from_stdout))
            process.stderr = _chunks(await process._reader(from_stderr))
            process._request, process._ended = await box.request(*spawn_fields, fds=[stdin, stdout, stderr])
        except BaseException:
            process.close()
            raise
        finally:
            for fd in (stdin, stdout, stderr):
                os.close(fd)
        return process

    async def _reader(self, fd: int) -> asyncio.StreamReader:
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(fd, "rb", 0))
        self._transports.append(transport)
        return reader

    async def _writer(self, fd: int) -> asyncio.StreamWriter:
        loop = asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
        transport, _ = await loop.connect_write_pipe(lambda: protocol, os.fdopen(fd, "wb", 0))
        self._transports.append(transport)
        return asyncio.StreamWriter(transport, protocol, None, loop)

    async def write(self, data: bytes) -> None:
        try:
            self._stdin.write(data)
            await self._stdin.drain()
        except ConnectionError:
            raise vf.SandboxError("the process no longer reads its input") from None

    async def wait(self) -> int:
        return (await asyncio.shield(self._ended)).number

    async def poll(self) -> int | None:
        return self._ended.result().number if self._ended.done() else None

    async def terminate(self) -> None:
        self._box.kill(self._request, signal.SIGTERM)

    async def kill(self) -> None:
        self._box.kill(self._request)

    @property
    def was_killed_by_a_limit(self) -> bool:
        ended = self._ended
        has_met_a_limit = self._box.limits_met() > self._limits_met
        return ended.done() and not ended.exception() and ended.result().number != 0 and has_met_a_limit

    def close(self) -> None:
        for transport in self._transports:
            transport.close()


async def _chunks(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while data := await reader.read(2**16):
        yield data
