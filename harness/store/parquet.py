"""Samples to Parquet and back: a small summary file, and a token file with one row group per group."""

import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.runtime.redaction import scrub
from harness.state import RolloutState, Status
from harness.store import token_file
from harness.store.files import atomically
from harness.store.image_file import ImageReader
from harness.store.json_text import scrubbed, to_json
from harness.store.layout import Part

_JSON = ("episode", "rewards", "metrics", "metadata")
_SUMMARY = pa.schema(
    {
        **dict.fromkeys(("step", "group_index", "index"), pa.int64()),
        **dict.fromkeys(("env", "task", "agent", "status", "fate", "cause", "error"), pa.string()),
        **dict.fromkeys(("reward", "advantage"), pa.float64()),
        "remove_sample": pa.bool_(),
        **dict.fromkeys(_JSON, pa.string()),
    }
)


def write(part: Part, samples: list[RolloutState], *, with_tokens: bool) -> None:
    """The summary comes last, so that a reader who finds it finds the tokens too."""
    part.tokens.parent.mkdir(parents=True, exist_ok=True)
    if with_tokens:
        token_file.write(part, samples)
    columns = [[_cell(sample, column) for sample in samples] for column in _SUMMARY]
    with atomically(part.summary) as path:
        pq.write_table(pa.table(columns, schema=_SUMMARY), path, compression="zstd")


def _cell(sample: RolloutState, column: pa.Field) -> object:
    value = getattr(sample, column.name)
    if column.name == "metadata":
        value = scrubbed(value)
    if column.name in _JSON:
        return to_json(value)
    if column.type == pa.bool_():
        return bool(value)
    if value is None or column.type != pa.string():
        return value
    text = scrub(str(value)) if column.name in ("cause", "error") else str(value)
    return text.encode(errors="replace")


def read_summary(part: Part) -> list[RolloutState]:
    samples = []
    for row in pq.ParquetFile(part.summary).read().to_pylist():
        row |= {name: json.loads(row[name]) for name in _JSON}
        row["status"] = Status(row["status"])
        samples.append(RolloutState(**row))
    return samples


def _open(path: Path) -> pq.ParquetFile | None:
    try:
        return pq.ParquetFile(path)
    except FileNotFoundError:  # Older steps lose their tokens and images, even while a reader runs.
        return None


def open_images(part: Part) -> ImageReader:
    return ImageReader(_open(part.images))


def read(part: Part, only_group: int | None = None, *, with_images: bool = True) -> Iterator[RolloutState]:
    """Without images, their references stand in for them."""
    samples = read_summary(part)
    images = open_images(part) if with_images else ImageReader(None)  # First, as they are removed last.
    file = _open(part.tokens)
    for number, (group_index, members) in enumerate(itertools.groupby(samples, lambda s: s.group_index)):
        if only_group in (None, group_index):
            group = list(members)
            if file:
                token_file.fill_in(group, file.read_row_group(number), images)
            yield from group


def read_one_of_each(part: Part, summary: list[RolloutState], groups: Collection[int | None]) -> Iterator[RolloutState]:
    """Yields each group's first sample that has messages, with its text and no tokens."""
    if (file := _open(part.tokens)) is None:
        return
    names = [name for name in token_file.TEXT_COLUMNS if name in file.schema_arrow.names]
    for number, (group_index, members) in enumerate(itertools.groupby(summary, lambda s: s.group_index)):
        if group_index in groups:
            rows = file.read_row_group(number, names, use_threads=False).to_pylist()
            for sample, row in zip(members, rows, strict=True):
                token_file.fill_in_text(sample, row, ImageReader(None))
                if sample.messages or sample.conversations:
                    yield sample
                    break
