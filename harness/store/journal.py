"""An eval's finished rollouts, each on disk as soon as it ends: one stream of Arrow records for each attempt.

A record holds the samples of one call of the rollout function, in the columns of a step's files. The last record of a
call is the one that counts.
"""

import asyncio
import itertools
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from harness.state import RolloutState
from harness.store import layout, parquet, token_file
from harness.store.files import remove
from harness.store.image_file import ImageReader, ImageWriter

log = logging.getLogger(__name__)

_IMAGES = pa.field("images", pa.map_(pa.string(), pa.large_string()))
"""A record's first row has all its images, by digest."""
_TOKENS = token_file.ALL_COLUMNS.remove(token_file.ALL_COLUMNS.get_field_index("index"))
_SCHEMA = pa.schema([pa.field("call", pa.string()), *parquet.SUMMARY, *_TOKENS, _IMAGES])


class Journal:
    """This appends records on a thread of its own."""

    def __init__(self, run: Path) -> None:
        attempt = 1 + max((int(path.stem) for path in layout.journals(run)), default=0)
        self._path = run / "rollouts" / "journal" / f"{attempt:06d}.arrows"
        self._thread = ThreadPoolExecutor(1, "journal")
        self._writer: pa.RecordBatchStreamWriter | None = None
        self._asked = 0

    async def add(self, call: str, samples: list[RolloutState]) -> None:
        """Returns once they outlast this process."""
        self._asked += 1
        await asyncio.wrap_future(self._thread.submit(self._write, call, samples, self._asked))

    def _write(self, call: str, samples: list[RolloutState], number: int) -> None:
        if not self._writer:  # Only now, as an eval that has finished no rollout leaves its folder free.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = pa.OSFile(str(self._path), "w")
            options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
            self._writer = pa.ipc.new_stream(self._file, _SCHEMA, options=options)
        images = ImageWriter()
        columns = [*parquet.summary_table(samples).columns, *token_file.group_table(samples, _TOKENS, images).columns]
        held = [[(digest, url) for url, digest in images.digests.items()], *[None] * (len(samples) - 1)]
        self._writer.write_table(pa.table([[call] * len(samples), *columns, held], schema=_SCHEMA))
        if number == self._asked:  # Records that wait in line share one.
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._thread.shutdown()
        if self._writer:
            self._file.close()


def read_journal(run: Path) -> dict[str, list[RolloutState]]:
    """Returns each call's samples."""
    return dict(record for path in layout.journals(run) for record in _records(path))


def read_unfinished(run: Path) -> list[RolloutState]:
    """Returns the samples in the order of their tasks. They have no `index` yet."""
    return sorted(itertools.chain(*read_journal(run).values()), key=lambda sample: sample.group_index or 0)


def remove_journal(run: Path) -> None:
    remove(run / "rollouts" / "journal")


def _records(path: Path) -> Iterator[tuple[str, list[RolloutState]]]:
    try:
        with pa.OSFile(str(path)) as file:
            for record in pa.ipc.open_stream(file):
                record.validate(full=True)
                table = pa.table(record)
                samples = parquet.from_summary(table.select(parquet.SUMMARY.names))
                images = dict(table["images"][0].as_py())
                token_file.fill_in(samples, table, ImageReader(list(images), list(images.values()).__getitem__))
                yield table["call"][0].as_py(), samples
    except (OSError, ValueError, pa.ArrowException):  # A kill may come in the middle of a record.
        log.warning("%s breaks off; the rollouts from there on count as not played", path)
