"""Makes an image of one layer from a folder that holds a root file system."""

import glob
import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.runtime.aio import in_thread
from loops.images.image import Image, Source
from loops.images.layers import Stack
from loops.images.pull import ARCHITECTURE
from loops.images.tools import require, run_tool
from loops.linux.ids import as_owner, host_ids

_FROM_THE_KERNEL = ("proc", "sys", "dev")


class RootFolder(Source):
    """An ordinary user's own files become root's in the image, and those of their subordinate ids the other users'."""

    is_stamped_once = True

    def __init__(self, name: str, folder: Path, hidden: Sequence[Path]) -> None:
        """What is in the `hidden` folders, which are relative to `folder`, is left out."""
        super().__init__(name, f"folder:{folder}")
        self._folder = folder
        self._hidden = [*_FROM_THE_KERNEL, *map(str, hidden)]

    def check_programs(self) -> None:
        require("tar", "a root folder")

    @property
    def _reader(self) -> list[str]:
        """Another user's folder is read from outside, where its owners have their own numbers."""
        return as_owner() if self._folder.stat().st_uid == os.geteuid() else []

    def _list(self, fields: str) -> bytes:
        pruned = [word for name in self._hidden for word in ("-path", f"./{glob.escape(name)}/*", "-prune", "-o")]
        words = [*self._reader, "find", ".", *pruned, "-printf", rf"{fields}\0"]
        return subprocess.run(words, cwd=self._folder, capture_output=True).stdout  # tar reports what is unreadable.

    def stamp(self) -> str:
        return hashlib.sha256(self._list("%p %s %C@")).hexdigest()

    async def make(self, work: Path, stack: Stack, bases: Sequence[Image]) -> dict[str, Any]:
        archive = work / "root.tar"
        paths = b"\0".join(sorted((await in_thread(self._list, "%p")).split(b"\0")[:-1]))
        options = ["--numeric-owner", "--xattrs", "--pax-option=delete=atime,delete=ctime", "--no-recursion", "--null"]
        options += ["--warning=no-file-ignored"]
        if os.geteuid() == self._folder.stat().st_uid != 0 and not host_ids().has_several:
            options += ["--owner=0", "--group=0"]
        await run_tool(
            "tar", "-cf", str(archive), "-C", str(self._folder), *options, "-T", "-", before=self._reader, given=paths
        )
        with archive.open("rb") as blob:
            diff_id = f"sha256:{(await in_thread(hashlib.file_digest, blob, 'sha256')).hexdigest()}"
            blob.seek(0)
            await stack.add(diff_id, blob)
        return {"architecture": ARCHITECTURE, "os": "linux", "rootfs": {"type": "layers", "diff_ids": [diff_id]}}
