"""A step's tokens and messages, as Parquet with one row group per group. What branches share stands once.

Format 2 lacks `conversations`. Format 1 also lacks `turns`, `tools`, `task_data`, `padding`, and a stream's `base` and
`shared`. A resumed run may hold files of several formats.
"""

import itertools
import json
from array import array
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness.state import Branch, Picture, RolloutState, Turn, conversations_of
from harness.state.compact import CompactBranch, Tail, compact_branch, shortest_tail, tail, token_ids, turns_by_mask
from harness.state.prefixes import NO_BASE, CompactArray, Piece, PrefixTree
from harness.store import conversations
from harness.store.files import atomically
from harness.store.image_file import REFERENCE, ImageReader, ImageWriter
from harness.store.json_text import scrubbed, to_json
from harness.store.layout import Part

TEXT_COLUMNS = ("messages", "tools", "task_data", "conversations")

_ARRAYS = {"tokens": pa.int32(), "loss_mask": pa.uint8(), "logprobs": pa.float32(), "versions": pa.int32()}
_BRANCH = pa.struct(
    {"base": pa.int32(), "shared": pa.int32()}
    | {name: pa.list_(kind) for name, kind in _ARRAYS.items()}
    | {"padding": pa.int32()}
)
_TURN = pa.struct(dict.fromkeys(Turn._fields, pa.int32()))
_TOKENS = pa.schema(
    {"index": pa.int64(), "messages": pa.string(), "branches": pa.list_(_BRANCH)}
    | {"turns": pa.list_(_TURN), "tools": pa.string(), "task_data": pa.string(), "conversations": pa.string()}
)
_STREAM = pa.struct(
    {"branch": pa.int32(), "name": pa.string(), "dtype": pa.string(), "shape": pa.list_(pa.int64())}
    | {"data": pa.large_binary(), "base": pa.int32(), "shared": pa.int32()}
)
_STREAMS = pa.field("streams", pa.list_(_STREAM))
_PICTURE = pa.struct(dict.fromkeys(("branch", "start", "end", "width"), pa.int32()) | {"digest": pa.string()})
_PICTURES = pa.field("pictures", pa.list_(_PICTURE))
ALL_COLUMNS = _TOKENS.append(_STREAMS).append(_PICTURES)


def write(part: Part, samples: list[RolloutState]) -> None:
    """Its images are in place before it is."""
    schema = _TOKENS
    for column in (_STREAMS, _PICTURES):  # Only in steps that have any.
        if any(getattr(branch, column.name) for sample in samples for branch in sample.branches):
            schema = schema.append(column)
    images = ImageWriter()
    with (
        atomically(part.tokens) as partial,
        pq.ParquetWriter(partial, schema, compression="zstd", use_dictionary=False) as file,
    ):
        for _, members in itertools.groupby(samples, lambda sample: sample.group_index):
            file.write_table(group_table(list(members), schema, images))
        images.write(part.images)


def group_table(group: list[RolloutState], schema: pa.Schema, images: ImageWriter) -> pa.Table:
    distinct_tasks = {id(sample.task_data): sample.task_data for sample in group}
    task_texts = {key: to_json(scrubbed(images.take_from(data))) for key, data in distinct_tasks.items()}
    columns = {
        "index": [sample.index for sample in group],
        "messages": [_json_cell(sample.messages, images) for sample in group],
        "branches": _branches_column(group),
        "turns": [sample.turns for sample in group],
        "tools": [to_json(sample.tools) for sample in group],
        "task_data": [task_texts[id(sample.task_data)] for sample in group],
        "conversations": [_json_cell(conversations.pack(sample), images) for sample in group],
        "streams": [_streams_cell(sample) for sample in group],
        "pictures": [_pictures_cell(sample, images) for sample in group],
    }
    return pa.table([columns[name] for name in schema.names], schema=schema)


def _json_cell(value: object, images: ImageWriter) -> str:
    text = to_json(value, depth=5)
    return to_json(images.take_from(value), depth=5) if '"data:' in text else text


def _pictures_cell(sample: RolloutState, images: ImageWriter) -> list[tuple[int, int, int, int, str]]:
    return [
        (number, picture.start, picture.end, picture.width, images.add(picture.url))
        for number, branch in enumerate(sample.branches)
        for picture in branch.pictures
    ]


def _lists(lengths: list[int], values: pa.Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), values)


def _branches_column(group: list[RolloutState]) -> pa.ListArray:
    prefixes = PrefixTree()
    tails = []
    for sample in group:
        for branch in sample.branches:
            prefixes.add(token_ids(branch).astype(np.int32, copy=False))
            # A lone branch keeps its padding, so that the usual file is simple to read.
            tails.append(shortest_tail(branch) if len(sample.branches) > 1 else tail(branch))
    columns = {
        "base": pa.array([base for base, _, _ in prefixes.pieces], pa.int32()),
        "shared": pa.array([shared for _, shared, _ in prefixes.pieces], pa.int32()),
        "padding": pa.array([each.start for each in tails], pa.int32()),
    }
    for name, kind in _ARRAYS.items():
        if name == "tokens":
            arrays = [np.frombuffer(own, np.int32) for _, _, own in prefixes.pieces]
        else:
            arrays = [np.asarray(getattr(each, name)) for each in tails]
        columns[name] = _lists(list(map(len, arrays)), pa.array(np.concatenate(arrays) if arrays else [], kind))
    branches = pa.StructArray.from_arrays([columns[field.name] for field in _BRANCH], type=_BRANCH)
    return _lists([len(sample.branches) for sample in group], branches)


def _streams_cell(sample: RolloutState) -> list[dict[str, object]]:
    trees: dict[object, PrefixTree] = defaultdict(PrefixTree)
    places: dict[object, list[int]] = defaultdict(list)  # Of each tree's arrays, in the cell.
    cell: list[dict[str, object]] = []
    for number, branch in enumerate(sample.branches):
        for name, values in branch.streams.items():
            kind = (name, values.dtype, values.shape[1:])
            trees[kind].add(np.asarray(values))
            places[kind].append(len(cell))
            base, shared, own = trees[kind].pieces[-1]
            described = {"branch": number, "name": name, "dtype": values.dtype.str, "shape": values.shape}
            place = NO_BASE if base == NO_BASE else places[kind][base]
            cell.append(described | {"data": own, "base": place, "shared": shared})
    return cell


def fill_in(group: list[RolloutState], table: pa.Table, images: ImageReader) -> None:
    """Give the samples of `group` what their row group holds. Each one's last branch is expanded."""
    column = table["branches"].combine_chunks()
    branches = _read_branches(list(column.flatten()))
    bounds = itertools.pairwise(column.offsets.to_pylist())
    rows = table.select([name for name in ("turns", *TEXT_COLUMNS) if name in table.column_names]).to_pylist()
    for sample, row, (start, end) in zip(group, rows, bounds, strict=True):
        sample.branches = branches[start:end]
        sample.branches[-1:] = [Branch(b.tokens, b.loss_mask, b.logprobs, b.versions) for b in sample.branches[-1:]]
        sample.turns = [Turn(**turn) for turn in row["turns"]] if "turns" in row else turns_by_mask(sample.branches)
        fill_in_text(sample, row, images)
    if "pictures" in table.column_names:
        for sample, pictures in zip(group, table["pictures"].to_pylist(), strict=True):
            for stored in pictures:
                branch = sample.branches[stored.pop("branch")]
                branch.pictures += (Picture(**stored, url=images.url(REFERENCE + stored["digest"])),)
    if "streams" in table.column_names:
        for sample, streams in zip(group, table["streams"].to_pylist(), strict=True):
            pieces = [(stream.get("base", NO_BASE), stream.get("shared", 0), stream["data"]) for stream in streams]
            for place, stream in enumerate(streams):
                values = CompactArray(pieces, place, np.dtype(stream["dtype"]), tuple(stream["shape"]))
                branch = sample.branches[stream["branch"]]
                is_last = branch is sample.branches[-1]
                branch.streams = {**branch.streams, stream["name"]: np.array(values) if is_last else values}


def fill_in_text(sample: RolloutState, row: dict[str, Any], images: ImageReader) -> None:
    """`row` has those of `TEXT_COLUMNS` that its format knows."""
    sample.messages = images.put_back(json.loads(row["messages"]))
    sample.tools = json.loads(row.get("tools", "[]"))
    sample.task_data = images.put_back(json.loads(row.get("task_data", "{}")))
    if "conversations" in row:
        sample.conversations = conversations.unpack(images.put_back(json.loads(row["conversations"])), sample)
    else:
        sample.conversations = conversations_of(sample)


def _read_branches(stored: list[pa.StructScalar]) -> list[Branch]:
    pieces: list[Piece] = []
    branches = []
    for number, row in enumerate(stored):
        arrays = {name: row[name].values.to_numpy() for name in _ARRAYS}
        own = arrays.pop("tokens")
        shared = row["shared"].as_py()
        pieces.append((row["base"].as_py(), shared, own.tobytes()))
        padding = row["padding"].as_py() if "padding" in row else 0
        kept = Tail(padding, **{name: array(values.dtype.char, values.tobytes()) for name, values in arrays.items()})
        branches.append(
            compact_branch(CompactBranch(CompactArray(pieces, number, own.dtype, (shared + len(own),)), kept))
        )
    return branches
