"""Samples to Parquet and back: a small summary file, and a token file with one row group per group."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness.state import Branch, RolloutState, Status
from harness.store.files import atomically
from harness.store.layout import Part
from harness.train.packing import shared_length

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


def _to_json(value: Any) -> str:
    return json.dumps(value, skipkeys=True, default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))


def _cell(sample: RolloutState, column: pa.Field) -> Any:
    value = getattr(sample, column.name)
    if column.name in _JSON:
        return _to_json(value)
    if value is not None and column.type == pa.string():
        return str(value).encode(errors="replace")
    return bool(value) if column.type == pa.bool_() else value


def write(part: Part, samples: list[RolloutState], *, with_tokens: bool) -> None:
    """The summary comes last, so that a reader who finds it finds the tokens too."""
    part.tokens.parent.mkdir(parents=True, exist_ok=True)
    if with_tokens:
        with (
            atomically(part.tokens) as path,
            pq.ParquetWriter(path, _TOKENS, compression="zstd", use_dictionary=False) as file,
        ):
            for _, group in itertools.groupby(samples, lambda sample: sample.group_index):
                file.write_table(_token_table(list(group)))
    columns = [[_cell(sample, column) for sample in samples] for column in _SUMMARY]
    with atomically(part.summary) as path:
        pq.write_table(pa.table(columns, schema=_SUMMARY), path, compression="zstd")


def _lists(lengths: list[int], values: Any) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), values)


def _token_table(group: list[RolloutState]) -> pa.Table:
    branches = [branch for sample in group for branch in sample.branches]
    ids = [np.asarray(branch.tokens) for branch in branches]
    # In sorted order, the branch that shares the most with one is its neighbour.
    order = sorted(range(len(ids)), key=lambda i: ids[i].tobytes())
    base, shared = [-1] * len(ids), [0] * len(ids)
    for before, i in itertools.pairwise(order):
        base[i], shared[i] = before, shared_length(ids[before], ids[i])
    columns = [pa.array(base, pa.int32()), pa.array(shared, pa.int32())]
    for name, kind in _ARRAYS.items():
        starts = shared if name == "tokens" else [0] * len(ids)
        arrays = [np.asarray(getattr(branch, name))[start:] for branch, start in zip(branches, starts, strict=True)]
        columns.append(_lists(list(map(len, arrays)), pa.array(np.concatenate(arrays) if arrays else [], kind)))
    nested = _lists([len(sample.branches) for sample in group], pa.StructArray.from_arrays(columns, type=_BRANCH))
    return pa.table([[s.index for s in group], [_to_json(s.messages) for s in group], nested], schema=_TOKENS)


def read_summary(part: Part) -> list[RolloutState]:
    rows = pq.ParquetFile(part.summary).read().to_pylist()
    return [
        RolloutState(**row | {name: json.loads(row[name]) for name in _JSON} | {"status": Status(row["status"])})
        for row in rows
    ]


def read(part: Part, only_group: int | None = None) -> Iterator[RolloutState]:
    samples, file = read_summary(part), None
    with contextlib.suppress(FileNotFoundError):  # Older steps lose their tokens, even while a reader runs.
        file = pq.ParquetFile(part.tokens)
    for number, (group_index, members) in enumerate(itertools.groupby(samples, lambda s: s.group_index)):
        if only_group in (None, group_index):
            group = list(members)
            if file:
                _add_tokens(group, file.read_row_group(number))
            yield from group


def _add_tokens(group: list[RolloutState], table: pa.Table) -> None:
    nested = table["branches"].combine_chunks()
    stored = list(nested.flatten())
    following = {row["base"].as_py(): i for i, row in enumerate(stored)}
    branches: dict[int, Branch] = {}
    i, tokens = -1, np.empty(0, np.int32)
    while (i := following.get(i)) is not None:  # type: ignore[assignment]
        arrays: dict[str, Any] = {name: stored[i][name].values.to_numpy() for name in _ARRAYS}
        tokens = arrays["tokens"] = np.concatenate([tokens[: stored[i]["shared"].as_py()], arrays["tokens"]])
        branches[i] = Branch(**arrays)
    offsets = nested.offsets.to_pylist()
    for sample, messages, start, end in zip(group, table["messages"], offsets, offsets[1:], strict=False):
        sample.messages = json.loads(messages.as_py())
        sample.branches = [branches[i] for i in range(start, end)]
