"""Runs the programs that fetch and unpack images."""

import asyncio
import shutil
import subprocess
from collections.abc import Sequence

from harness.errors import UsageError
from harness.runtime.aio import cancel


class ImageFailed(Exception):
    """This says why an image could not be made."""


def require(program: str, purpose: str) -> str:
    """Returns the program's path."""
    if not (path := shutil.which(program)):
        raise UsageError(f"{purpose} needs {program} (apt install {program}; see docs/guides/container-tasks.md)")
    return path


def ending_with_us(words: Sequence[str]) -> list[str]:
    """Returns a command that is killed when the thread that started it ends, even by SIGKILL."""
    return ["setpriv", "--pdeathsig=KILL", *words]


async def run_tool(*words: str, before: Sequence[str] = (), given: bytes = b"") -> bytes:
    """Returns its output. `before` is a command that runs it."""
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *before, *ending_with_us(words), stdin=pipe, stdout=pipe, stderr=pipe
    )
    ending = asyncio.ensure_future(process.communicate(given))
    try:
        output, said = await asyncio.shield(ending)
    finally:
        if process.returncode is None:
            process.kill()
            await cancel([ending])
    if process.returncode:
        lines = said.decode(errors="replace").strip().splitlines() or [f"exit code {process.returncode}"]
        reason = lines[-1].rpartition('msg="')[2].rstrip('"') if words[0] == "skopeo" else lines[0]
        raise ImageFailed(f"{words[0]}: {reason[-500:]}")
    return output
