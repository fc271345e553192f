"""The store holds unpacked layers, each once, for all the images and processes that use them.

A layer's name is the digest of it and of all below it. Its folder appears whole or not at all. Whoever uses an image
holds a shared lock on its top layer's `layer.json`, and only a layer that nobody holds or stands on is evicted.
"""

import asyncio
import fcntl
import hashlib
import heapq
import json
import logging
import os
import subprocess
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

import pyarrow as pa

from harness.runtime.aio import in_thread
from loops.images.folders import disk_bytes, remove
from loops.images.tools import ImageFailed, ending_with_us
from loops.linux.bare_python import command_for
from loops.linux.ids import as_owner, host_ids

log = logging.getLogger(__name__)

MAX_LAYERS = 500
"""An overlay has no more. Docker allows 125."""
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}


@dataclass(frozen=True, kw_only=True)
class Layer:
    """This is one unpacked layer."""

    folder: Path
    parent: str | None
    diff_id: str
    """This is the digest of its tar file, and `blob` that of the file as it was fetched."""
    blob: str
    bytes: int
    is_diff: bool
    """Its files are only the changes, in an overlay's form. Otherwise they are the whole root."""
    lost_owner: str | None

    @classmethod
    def read(cls, folder: Path) -> "Layer":
        return cls(folder=folder, **json.loads((folder / "layer.json").read_bytes()))


def overlay_of(layers: Sequence[Layer]) -> list[str]:
    """Returns the folders that make up the root of these layers, from the top."""
    whole = max((place for place, layer in enumerate(layers) if not layer.is_diff), default=0)
    return [str(layer.folder / "files") for layer in reversed(layers[whole:])]


def try_lock(file: BinaryIO, how: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@asynccontextmanager
async def locked(path: Path) -> AsyncIterator[None]:
    """Waits until no other process or task has this lock."""
    with path.open("ab") as lock:
        while not try_lock(lock):
            await asyncio.sleep(0.05)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough, as a fork may have it too.


class LayerStore:
    """The store finds, leases and evicts layers."""

    def __init__(self, cache: Path, limit_bytes: float) -> None:
        self.folder = cache / "layers"
        self.locks = cache / "locks"
        self._limit_bytes = limit_bytes

    def find(self, names: Sequence[str]) -> list[Layer] | None:
        with suppress(FileNotFoundError):
            if all((self.folder / name / "files").is_dir() for name in names):
                return [Layer.read(self.folder / name) for name in names]
        return None

    def lease(self, name: str) -> BinaryIO | None:
        """While the file is open, that layer and all below it stay."""
        path = self.folder / name / "layer.json"
        with suppress(FileNotFoundError):
            lease = path.open("rb")
            with suppress(FileNotFoundError):  # It has just been evicted.
                if try_lock(lease, fcntl.LOCK_SH) and os.path.samestat(os.fstat(lease.fileno()), path.stat()):
                    with suppress(OSError):  # The cache may be read-only.
                        os.utime(lease.fileno())
                    return lease
            lease.close()
        return None

    def all(self) -> list[Layer]:
        return [layer for name in os.listdir(self.folder) for layer in self.find([name]) or ()]

    async def make_room(self, work: Path) -> None:
        """Moves the layers that were used longest ago into `work`, until the rest are within the limit."""
        async with locked(self.locks / "layers"):
            excess = await in_thread(self._evict, work)
        if excess > 0:
            log.warning("the images in use exceed env.sandbox.image_cache_gb by %.1f GB", excess / 2**30)

    def _evict(self, work: Path) -> float:
        layers = {layer.folder.name: layer for layer in self.all()}
        excess = sum(layer.bytes for layer in layers.values()) - self._limit_bytes
        children = Counter(layer.parent for layer in layers.values())

        def aged(name: str) -> tuple[float, str]:
            return (self.folder / name / "layer.json").stat().st_mtime, name

        tops = sorted(aged(name) for name in layers if excess > 0 and not children[name])
        while tops and excess > 0:
            layer = layers[heapq.heappop(tops)[1]]
            with (layer.folder / "layer.json").open("r+b") as lock:
                if not try_lock(lock):
                    continue
                layer.folder.rename(work / uuid.uuid4().hex)
            excess -= layer.bytes
            children[layer.parent] -= 1
            if layer.parent in layers and not children[layer.parent]:
                heapq.heappush(tops, aged(layer.parent))
        return excess


class Stack:
    """A stack is the layers of an image that is being made. They stay in the store until `leases` is closed."""

    def __init__(self, store: LayerStore, work: Path, leases: ExitStack) -> None:
        self.store = store
        self.layers: list[Layer] = []
        self._work = work
        self._leases = leases

    def _name_for(self, diff_id: str) -> str:
        below = self.layers[-1].folder.name if self.layers else ""
        return hashlib.sha256(f"{below} {diff_id}".encode()).hexdigest()

    def take(self, diff_id: str) -> bool:
        """Puts that layer on top, if the store has it over these."""
        name = self._name_for(diff_id)
        if lease := self.store.lease(name):
            self._leases.enter_context(lease)
            if found := self.store.find([name]):
                self.layers += found
                return True
        return False

    async def add(self, diff_id: str, blob: BinaryIO, blob_digest: str = "") -> None:
        """Puts that layer on top, unpacked from `blob` unless the store has it."""
        if len(self.layers) >= MAX_LAYERS:
            raise ImageFailed(f"it has more than {MAX_LAYERS} layers")
        name = self._name_for(diff_id)
        async with locked(self.store.locks / name):
            if self.take(diff_id):
                return
            folder = self._work / name
            folder.mkdir()
            os.chown(folder, *host_ids().root)
            record = await self._unpack(blob, diff_id, folder)
            record |= {"diff_id": diff_id, "blob": blob_digest, "bytes": await in_thread(self._tidy, folder, record)}
            record["parent"] = self.layers[-1].folder.name if self.layers else None
            (folder / "layer.json").write_text(json.dumps(record))
            async with locked(self.store.locks / "layers"):
                with suppress(FileNotFoundError):  # Someone has begun to delete it.
                    (self.store.folder / name).rename(self._work / uuid.uuid4().hex)
                folder.rename(self.store.folder / name)
                if not self.take(diff_id):
                    raise ImageFailed("a layer was deleted from the cache as it arrived")

    def _tidy(self, folder: Path, record: dict[str, object]) -> int:
        """Returns the bytes that the layer adds."""
        remove(folder / "work", folder / "merged", folder / "empty")
        is_linked = self.layers and not record["is_diff"]
        return disk_bytes(folder, less=self.layers[-1].folder if is_linked else None)

    async def _unpack(self, blob: BinaryIO, diff_id: str, folder: Path) -> dict[str, object]:
        ids = host_ids()
        options = {"below": overlay_of(self.layers), "id_maps": ids.maps, "has_several_ids": ids.has_several}
        command = [*command_for("loops.images.unpack"), json.dumps(options | {"folder": str(folder)})]
        pipe = subprocess.PIPE
        process = subprocess.Popen([*as_owner(), *ending_with_us(command)], stdin=pipe, stdout=pipe, stderr=pipe)
        try:
            assert process.stdin
            digest = await in_thread(_decompress, blob, process.stdin)
            record, said = await in_thread(process.communicate)
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            raise ImageFailed(said.decode(errors="replace").strip()[-500:] or "unpacking a layer was killed")
        if digest != diff_id:
            raise ImageFailed(f"a layer has the digest {digest}, and its config says {diff_id}")
        return json.loads(record)


def _decompress(blob: BinaryIO, target: IO[bytes]) -> str:
    """Returns the digest of all of it, though `target` may stop reading at the end of the tar file."""
    digest = hashlib.sha256()
    stream = pa.input_stream(blob, compression=_COMPRESSIONS.get(os.pread(blob.fileno(), 2, 0)))
    while data := stream.read(2**20):
        digest.update(data)
        with suppress(BrokenPipeError):
            target.write(data)
    return f"sha256:{digest.hexdigest()}"
