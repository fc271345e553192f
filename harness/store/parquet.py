"""Samples to Parquet and back: a small summary file, and a token file with one row group per group."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness.redaction import scrub
from harness.state import Branch, RolloutState, Status, set_stream, shared_length
from harness.store.files import atomically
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
_ARRAYS = {"tokens": pa.int32(), "loss_mask": pa.uint8(), "logprobs": pa.float32(), "versions": pa.int32()}
_BRANCH = pa.struct({"base": pa.int32(), "shared": pa.int32(), **{n: pa.list_(t) for n, t in _ARRAYS.items()}})
_TOKENS = pa.schema({"index": pa.int64(), "messages": pa.string(), "branches": pa.list_(_BRANCH)})
_STREAM = pa.struct(
    {"branch": pa.int32(), "name": pa.string(), "dtype": pa.string(), "shape": pa.list_(pa.int64())}
    | {"data": pa.large_binary()}
)
_STREAMS = pa.field("streams", pa.list_(_STREAM))
"""A further column of the token file, in steps that have any."""

_NO_BASE = -1


def write(part: Part, samples: list[RolloutState], *, with_tokens: bool) -> None:
    """The summary comes last, so that a reader who finds it finds the tokens too."""
    part.tokens.parent.mkdir(parents=True, exist_ok=True)
    if with_tokens:
        _write_tokens(part, samples)
    columns = [[_cell(sample, column) for sample in samples] for column in _SUMMARY]
    with atomically(part.summary) as path:
        pq.write_table(pa.table(columns, schema=_SUMMARY), path, compression="zstd")


def _to_json(value: object) -> str:
    return json.dumps(value, skipkeys=True, default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))


def _scrubbed(value: object) -> object:
    if isinstance(value, dict):
        return {key: _scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item) for item in value]
    return scrub(value, is_data=True) if isinstance(value, str) else value


def _cell(sample: RolloutState, column: pa.Field) -> object:
    value = getattr(sample, column.name)
    if column.name == "metadata":  # Through JSON first, which turns odd objects, such as errors, into text.
        value = _scrubbed(json.loads(_to_json(value)))
    if column.name in _JSON:
        return _to_json(value)
    if column.type == pa.bool_():
        return bool(value)
    if value is None or column.type != pa.string():
        return value
    text = scrub(str(value)) if column.name in ("cause", "error") else str(value)
    return text.encode(errors="replace")


def _write_tokens(part: Part, samples: list[RolloutState]) -> None:
    has_streams = any(branch.streams for sample in samples for branch in sample.branches)
    schema = _TOKENS.append(_STREAMS) if has_streams else _TOKENS
    with (
        atomically(part.tokens) as path,
        pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False) as file,
    ):
        for _, members in itertools.groupby(samples, lambda sample: sample.group_index):
            group = list(members)
            columns = {
                "index": [sample.index for sample in group],
                "messages": [_to_json(sample.messages) for sample in group],
                "branches": _branches_column(group),
                "streams": [_streams_cell(sample) for sample in group],
            }
            file.write_table(pa.table([columns[name] for name in schema.names], schema=schema))


def _lists(lengths: list[int], values: pa.Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), values)


def _branches_column(group: list[RolloutState]) -> pa.ListArray:
    """Each branch leaves out the tokens that it shares with its base."""
    branches = [branch for sample in group for branch in sample.branches]
    ids = [np.asarray(branch.tokens) for branch in branches]
    # In sorted order, the branch that shares the most with one is its neighbour.
    order = sorted(range(len(ids)), key=lambda i: ids[i].tobytes())
    base = [_NO_BASE] * len(ids)
    shared = [0] * len(ids)
    for before, i in itertools.pairwise(order):
        base[i] = before
        shared[i] = shared_length(ids[before], ids[i])
    columns = [pa.array(base, pa.int32()), pa.array(shared, pa.int32())]
    for name, kind in _ARRAYS.items():
        starts = shared if name == "tokens" else [0] * len(ids)
        arrays = [np.asarray(getattr(branch, name))[start:] for branch, start in zip(branches, starts, strict=True)]
        columns.append(_lists(list(map(len, arrays)), pa.array(np.concatenate(arrays) if arrays else [], kind)))
    return _lists([len(sample.branches) for sample in group], pa.StructArray.from_arrays(columns, type=_BRANCH))


def _streams_cell(sample: RolloutState) -> list[dict[str, object]]:
    return [
        {"branch": number, "name": name, "dtype": values.dtype.str, "shape": values.shape, "data": values.tobytes()}
        for number, branch in enumerate(sample.branches)
        for name, values in branch.streams.items()
    ]


def read_summary(part: Part) -> list[RolloutState]:
    samples = []
    for row in pq.ParquetFile(part.summary).read().to_pylist():
        row |= {name: json.loads(row[name]) for name in _JSON}
        row["status"] = Status(row["status"])
        samples.append(RolloutState(**row))
    return samples


def read(part: Part, only_group: int | None = None) -> Iterator[RolloutState]:
    samples = read_summary(part)
    file = None
    with contextlib.suppress(FileNotFoundError):  # Older steps lose their tokens, even while a reader runs.
        file = pq.ParquetFile(part.tokens)
    for number, (group_index, members) in enumerate(itertools.groupby(samples, lambda s: s.group_index)):
        if only_group in (None, group_index):
            group = list(members)
            if file:
                _add_tokens(group, file.read_row_group(number))
            yield from group


def _add_tokens(group: list[RolloutState], table: pa.Table) -> None:
    column = table["branches"].combine_chunks()
    branches = _read_branches(list(column.flatten()))
    bounds = itertools.pairwise(column.offsets.to_pylist())
    for sample, messages, (start, end) in zip(group, table["messages"], bounds, strict=True):
        sample.messages = json.loads(messages.as_py())
        sample.branches = [branches[i] for i in range(start, end)]
    if "streams" in table.column_names:
        for sample, streams in zip(group, table["streams"].to_pylist(), strict=True):
            for stream in streams:
                values = np.frombuffer(bytearray(stream["data"]), stream["dtype"]).reshape(stream["shape"])
                set_stream(sample.branches[stream["branch"]], stream["name"], values)


def _read_branches(stored: list[pa.StructScalar]) -> dict[int, Branch]:
    """The bases form one chain, so each branch is rebuilt from the one before it."""
    following = {row["base"].as_py(): i for i, row in enumerate(stored)}
    branches = {}
    tokens = np.empty(0, np.int32)
    i = _NO_BASE
    while i in following:
        i = following[i]
        arrays: dict[str, Any] = {name: stored[i][name].values.to_numpy() for name in _ARRAYS}
        tokens = np.concatenate([tokens[: stored[i]["shared"].as_py()], arrays["tokens"]])
        arrays["tokens"] = tokens
        branches[i] = Branch(**arrays)
    return branches
