"""Samples to Parquet and back: a small summary file, and a token file with one row group per group."""

import itertools
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.errors import UsageError
from harness.runtime.redaction import scrub
from harness.state import RolloutState, Status
from harness.store import token_file
from harness.store.files import atomically
from harness.store.image_file import ImageReader
from harness.store.json_text import scrubbed, to_json
from harness.store.layout import Part, damaged

_JSON = ("episode", "rewards", "metrics", "metadata")
SUMMARY = pa.schema(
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
    with atomically(part.summary) as path:
        pq.write_table(summary_table(samples), path, compression="zstd")


def summary_table(samples: list[RolloutState]) -> pa.Table:
    return pa.table([[_cell(sample, column) for sample in samples] for column in SUMMARY], schema=SUMMARY)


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


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        lost = "rollouts" if path.parent.name == "rollouts" else path.parent.name
        raise damaged(path, error, f"move it away, to go on without that step's {lost}") from None


def read_summary(part: Part) -> list[RolloutState]:
    with naming_damage(part.summary):
        return from_summary(pq.ParquetFile(part.summary).read())


def from_summary(table: pa.Table) -> list[RolloutState]:
    samples = []
    for row in table.to_pylist():
        row |= {name: json.loads(row[name]) for name in _JSON}
        row["status"] = Status(row["status"])
        samples.append(RolloutState(**row))
    return samples


def _open(path: Path) -> pq.ParquetFile | None:
    try:
        with naming_damage(path):
            return pq.ParquetFile(path)
    except FileNotFoundError:  # Older steps lose their tokens and images, even while a reader runs.
        return None


def open_images(part: Part) -> ImageReader:
    if not (file := _open(part.images)):
        return ImageReader()

    def url_at(row: int) -> str:
        with naming_damage(part.images):
            return file.read_row_group(row, ["url"])["url"][0].as_py()

    with naming_damage(part.images):
        return ImageReader(file.read(["digest"])["digest"].to_pylist(), url_at)


def read(
    part: Part, only_group: int | None = None, *, with_images: bool = True, needs_tokens: bool = True
) -> Iterator[RolloutState]:
    """Without images, their references stand in for them. A live run may prune the tokens at any moment."""
    samples = read_summary(part)
    images = open_images(part) if with_images else ImageReader()  # First, as they are removed last.
    file = _open(part.tokens)
    if needs_tokens and not file:
        raise UsageError(f"step {part.step} of {part.run} no longer has its tokens; see keep_token_steps")
    for number, (group_index, members) in enumerate(itertools.groupby(samples, lambda s: s.group_index)):
        if only_group in (None, group_index):
            group = list(members)
            if file:
                with naming_damage(part.tokens):
                    token_file.fill_in(group, file.read_row_group(number), images)
            yield from group


def read_one_of_each(part: Part, summary: list[RolloutState], groups: Collection[int | None]) -> Iterator[RolloutState]:
    """Yields each group's first sample that has messages, with its text and no tokens."""
    if (file := _open(part.tokens)) is None:
        return
    names = [name for name in token_file.TEXT_COLUMNS if name in file.schema_arrow.names]
    for number, (group_index, members) in enumerate(itertools.groupby(summary, lambda s: s.group_index)):
        if group_index in groups:
            with naming_damage(part.tokens):
                rows = file.read_row_group(number, names, use_threads=False).to_pylist()
            for sample, row in zip(members, rows, strict=True):
                token_file.fill_in_text(sample, row, ImageReader())
                if sample.messages or sample.conversations:
                    yield sample
                    break
