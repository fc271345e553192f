"""A box's files on a disk instead of in memory. No file system limits their size there, so they are measured."""

import asyncio
import os
import time
from pathlib import Path

from harness.runtime.aio import cancel, in_thread
from loops.box.box import Box
from loops.images.folders import disk_bytes, remove
from loops.linux.claims import Claim, abandoned_in
from loops.linux.ids import Ids

MEASURE_INTERVAL_S = 0.5
MEASURING_SHARE = 0.05
"""Of the time, however many files there are."""


def sweep(parent: Path) -> None:
    """Remove what killed processes have left."""
    parent.mkdir(parents=True, exist_ok=True)
    for folder in abandoned_in(parent):
        remove(folder)


class Scratch:
    """This is the folder of one box's files, held to a size."""

    def __init__(self, parent: Path, limit_bytes: int, ids: Ids) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self._claim = Claim(parent)
        self.path = self._claim.path
        self.files = self.path / "files"
        """This is the box's root's, inside a folder that keeps the host's other users from what it holds."""
        self.files.mkdir()
        os.chown(self.files, *ids.root)
        self._limit_bytes = limit_bytes
        self._allowed_bytes = limit_bytes
        self._measuring: list[asyncio.Task[None]] = []

    def watch(self, box: Box) -> None:
        self._measuring.append(asyncio.create_task(self._measure(box)))

    async def _measure(self, box: Box) -> None:
        """A box that is over may still run commands, such as `rm`, as long as it does not grow."""
        used = 0
        took_s = 0.0
        while True:
            await asyncio.sleep(max(MEASURE_INTERVAL_S, took_s / MEASURING_SHARE))
            began = time.monotonic()
            before, used = used, await in_thread(disk_bytes, self.path)
            took_s = time.monotonic() - began
            if used > max(self._allowed_bytes, before):
                await box.kill_all_for("disk")

    async def make_room(self, box: Box) -> None:
        used = await in_thread(disk_bytes, self.path)
        self._allowed_bytes = self._limit_bytes + used
        if used >= self._limit_bytes:
            await box.tell("kill_all")

    async def remove(self) -> None:
        await cancel(self._measuring)
        await in_thread(remove, self.path)
        self._claim.release()
