"""Processes and nodes share images through one folder, which has a part for each set of ids that owns files.

There, `names/HASH` holds the config and the names of the layers that a source gave when it was last read.
"""

import asyncio
import contextvars
import hashlib
import json
import logging
import os
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

from harness.config.schema import SandboxConfig
from harness.errors import UsageError
from harness.runtime.activity import waiting_for
from harness.runtime.aio import cancel, in_thread
from harness.runtime.error_text import describe
from harness.runtime.redaction import scrub
from loops.images.folders import disk_bytes, remove
from loops.images.image import Image, ImageError, Source
from loops.images.layers import LayerStore, Stack, locked
from loops.images.tools import ImageFailed
from loops.linux.claims import Claim, abandoned_in
from loops.linux.ids import host_ids

log = logging.getLogger(__name__)

PULLS_AT_ONCE = 4
BUILDS_AT_ONCE = max(2, (os.cpu_count() or 1) // 8)
PROGRESS_INTERVAL_S = 10
RETRY_AFTER_S = 60
"""Until then, whoever wants an image that could not be had gets the same error."""
_FAILURES = (ImageFailed, ImageError, UsageError, OSError, ValueError, LookupError, TypeError)
"""The last three come of a malformed manifest or config."""


class _Entry(NamedTuple):
    """This says where a source's image is recorded, and which stamp the record must have."""

    file: Path
    stamp: str
    has_network: bool

    def read(self) -> dict[str, Any] | None:
        try:
            record = json.loads(self.file.read_bytes())
        except FileNotFoundError:
            return None
        return record if self.stamp in ("", record["stamp"]) and record["had_network"] >= self.has_network else None


class ImageCache:
    """The cache makes each image once, and keeps it while a box uses it."""

    _by_loop: ClassVar[weakref.WeakKeyDictionary[object, dict[object, "ImageCache"]]] = weakref.WeakKeyDictionary()

    def __init__(self, folder: Path, limit_gb: float) -> None:
        self.folder = folder.expanduser().absolute() / f"ids-{_digest(host_ids())[:8]}"
        self._store = LayerStore(self.folder, limit_gb * 2**30)
        self._making: dict[_Entry, asyncio.Task[None]] = {}
        self._failures: dict[_Entry, tuple[float, str]] = {}
        self._stamps: dict[str, asyncio.Future[str]] = {}
        self._refreshed: set[_Entry] = set()
        self._pulls = asyncio.Semaphore(PULLS_AT_ONCE)
        self._builds = asyncio.Semaphore(BUILDS_AT_ONCE)

    @classmethod
    def of(cls, options: SandboxConfig) -> "ImageCache":
        caches = cls._by_loop.setdefault(asyncio.get_running_loop(), {})
        settings = options.image_cache, options.image_cache_gb
        if settings not in caches:
            caches[settings] = cls(*settings)
        return caches[settings]

    def peek(self, source: Source) -> Image | None:
        """Returns the source's image if it is at hand, with no promise that it stays."""
        ids = []
        for base in source.bases():
            if not (record := self._entry(base, "", []).read()):
                return None
            ids.append(_identity(record))
        return self._find(self._entry(source, "" if source.is_stamped_once else source.stamp(), ids).read())

    @asynccontextmanager
    async def holding(self, source: Source, *, refresh: bool = False) -> AsyncIterator[Image]:
        """A tag stays what it was at its first pull, unless this is to `refresh` it."""
        try:
            entry = await self._locate(source, refresh)
            while not (leased := self._lease(entry)):
                await self._make_once(source, entry)
        except _FAILURES as error:
            why = str(error) if isinstance(error, ImageFailed | ImageError) else describe(error)
            raise ImageError(f"the image {source.name} cannot be had: {why}") from None
        lease, image = leased
        with lease:
            if why_unusable := image.why_unusable:
                raise ImageError(f"the image {source.name} cannot be used: {why_unusable}")
            yield image

    def _entry(self, source: Source, stamp: str, base_ids: list[str]) -> _Entry:
        name = _digest([stamp, base_ids] if source.is_built else source.key)
        return _Entry(self.folder / "names" / name, stamp, source.has_network)

    async def _locate(self, source: Source, refresh: bool) -> _Entry:
        ids = []
        for base in source.bases():
            if not (record := (await self._locate_base(base, refresh)).read()):
                async with self.holding(base):
                    record = (await self._locate(base, refresh=False)).read()
            ids.append(_identity(record))
        entry = self._entry(source, await self._stamp(source), ids)
        if refresh and not entry.stamp and entry not in self._refreshed:
            await self._make_once(source, entry, again=True)
            self._refreshed.add(entry)
        return entry

    async def _locate_base(self, base: Source, refresh: bool) -> _Entry:
        try:
            return await self._locate(base, refresh)
        except ImageFailed as error:
            raise ImageFailed(f"the image {base.name} cannot be had: {error}") from None

    async def _stamp(self, source: Source) -> str:
        if not source.is_stamped_once:
            return await in_thread(source.stamp) if source.is_built else source.stamp()
        if source.key not in self._stamps:
            self._stamps[source.key] = asyncio.create_task(in_thread(source.stamp), context=contextvars.Context())
        return await asyncio.shield(self._stamps[source.key])

    def _find(self, record: dict[str, Any] | None) -> Image | None:
        layers = self._store.find(record["layers"]) if record else None
        return Image(config=record["config"], layers=layers) if record and layers else None

    def _lease(self, entry: _Entry) -> tuple[BinaryIO, Image] | None:
        if (record := entry.read()) and (lease := self._store.lease(record["layers"][-1])):
            if image := self._find(record):
                return lease, image
            lease.close()
        return None

    async def _make_once(self, source: Source, entry: _Entry, *, again: bool = False) -> None:
        """The work is nobody's: it goes on if the rollout that began it is cancelled."""
        failed_at, why = self._failures.get(entry, (-RETRY_AFTER_S, ""))
        if not why or time.monotonic() - failed_at >= RETRY_AFTER_S:
            if entry not in self._making:
                making = self._try_to_make(source, entry, again)
                self._making[entry] = asyncio.create_task(making, context=contextvars.Context())
            with waiting_for("an image"):
                await asyncio.shield(self._making[entry])
        if entry in self._failures:
            raise ImageFailed(self._failures[entry][1])

    async def _try_to_make(self, source: Source, entry: _Entry, again: bool) -> None:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # It holds setuid programs.
            for name in ("names", "layers", "locks", "work"):
                (self.folder / name).mkdir(exist_ok=True)
            async with self._builds if source.is_built else self._pulls:
                await self._make_in_turn(source, entry, again)
            self._failures.pop(entry, None)
        except _FAILURES as error:
            self._failures[entry] = time.monotonic(), scrub(str(error))
        finally:
            del self._making[entry]

    async def _make_in_turn(self, source: Source, entry: _Entry, again: bool) -> None:
        """A process that has waited for another takes its result, even a failure."""
        lock = self._store.locks / entry.file.name
        failure = lock.with_suffix(".failed")
        earlier_failure = failure.stat().st_mtime_ns if failure.exists() else None
        async with locked(lock):
            if self._find(entry.read()) and not again:
                return await asyncio.sleep(0.01)  # It may be on its way out.
            if failure.exists() and failure.stat().st_mtime_ns != earlier_failure:
                raise ImageFailed(failure.read_text())
            source.check_programs()
            await in_thread(remove, *abandoned_in(self.folder / "work"))
            claim = Claim(self.folder / "work")
            progress = asyncio.create_task(_show_progress(source, claim.path))
            try:
                await self._make(source, entry, claim.path)
            except ImageFailed as error:
                failure.write_text(scrub(str(error)))
                raise
            finally:
                await cancel([progress])
                await in_thread(remove, claim.path)
                claim.release()

    async def _make(self, source: Source, entry: _Entry, work: Path) -> None:
        began = time.monotonic()
        log.info("image %s: %s", source.name, "building" if source.is_built else "fetching")
        async with AsyncExitStack() as held:
            bases = [await held.enter_async_context(self.holding(base)) for base in source.bases()]
            stack = Stack(self._store, work, held.enter_context(ExitStack()))
            image = Image(config=json.dumps(await source.make(work, stack, bases)), layers=stack.layers)
            if not image.layers:
                raise ImageFailed("it has no files")
            image.settings  # noqa: B018 (a malformed config raises here, and not in every box)
            names = [layer.folder.name for layer in image.layers]
            record = {"stamp": entry.stamp, "had_network": entry.has_network, "config": image.config, "layers": names}
            (work / "name").write_text(json.dumps(record))
            (work / "name").rename(entry.file)
            await self._store.make_room(work)
        megabytes = sum(layer.bytes for layer in image.layers) >> 20
        log.info("image %s: ready, %d MB in %.0f s", source.name, megabytes, time.monotonic() - began)


async def _show_progress(source: Source, work: Path) -> None:
    began = time.monotonic()
    while True:
        await asyncio.sleep(PROGRESS_INTERVAL_S)
        progress = source.progress or f"{await in_thread(disk_bytes, work) >> 20} MB written"
        log.info("image %s: %s, after %.0f s", source.name, progress, time.monotonic() - began)


def _identity(record: Any) -> str:
    return _digest([record["config"], record["layers"]])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
