"""Packs rows into micro-batches, as trees in which a shared token stands once.

Tokens are in depth-first order, so token i may see token j exactly when j <= i < ends[j].
"""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from harness.algorithms.batch import Row
from harness.models.vision.positions import ImagePositions, keys_of
from harness.state import ROUTED_EXPERTS, Branch, equally_wide
from harness.state.compact import tail, token_ids
from harness.state.prefixes import shared_entries, shared_length

MicroBatch = list[Row]


class Packing(Enum):
    """What one forward pass may hold, from the densest on."""

    TREES = auto()
    ROWS = auto()
    """Several rows, which share no token."""
    NONE = auto()


@dataclass(kw_only=True)
class Tree:
    """A tree is one micro-batch, packed so that a token which rows share stands once."""

    # What the model reads, each [tokens].
    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    pictures: ImagePositions
    input_streams: dict[str, np.ndarray]
    """For a stream that steers the model. A shared token has the value of the first row that holds it.

    Rows whose tokens were routed to other experts do not share them.
    """
    # What is trained, each [trained tokens]. A token that two rows train stands here twice.
    sources: np.ndarray
    """The token whose logits predict it."""
    targets: np.ndarray
    sampled_logprobs: np.ndarray
    versions: np.ndarray
    rows: np.ndarray
    streams: dict[str, np.ndarray]

    @property
    def is_chain(self) -> bool:
        """Whether it has no fork, so that plain causal attention serves."""
        return bool(self.ends.min() == len(self.ends))


def length_of(row: Row) -> int:
    """The tokens before the last trained one: the rest predict nothing."""
    start, loss_mask, _, _ = tail(row.branch)
    return start + loss_mask.tobytes().rindex(1)


def inputs_of(row: Row) -> np.ndarray:
    """What must be equal for two rows to share a token."""
    ids = token_ids(row.branch).astype(np.int64)
    for position, key in keys_of(row.branch.pictures).items():
        ids[position] = key
    return ids[: length_of(row)]


def _at(stream: np.ndarray, places: np.ndarray) -> np.ndarray:
    return stream[places] if stream.ndim else np.full(len(places), stream)


def shared_tokens(row: Row, earlier: Row, packing: Packing) -> int:
    """Counts the first tokens that `row` need not compute again."""
    if packing is not Packing.TREES:
        return 0
    length = shared_length(inputs_of(row), inputs_of(earlier))
    if length and ROUTED_EXPERTS in row.streams:
        return shared_entries(row.streams[ROUTED_EXPERTS], earlier.streams[ROUTED_EXPERTS], length)
    return length


def filler(like: Row) -> MicroBatch:
    """The smallest micro-batch with `like`'s streams. Their values are real ones, on which a loss is finite."""
    start, loss_mask, _, _ = tail(like.branch)
    first_trained = np.full(2, start + loss_mask.index(1))
    streams = {name: _at(values, first_trained) for name, values in like.streams.items()}
    return [Row(Branch([0, 0], [0, 1], [0, 0], [0, 0]), streams)]


def pack(rows: MicroBatch, packing: Packing = Packing.TREES) -> Tree:
    """`rows` are in the order that a `Planner` gives, where rows with a common prefix are neighbours."""
    overlaps = [shared_tokens(row, rows[number - 1], packing) if number else 0 for number, row in enumerate(rows)]
    ends = np.zeros(sum(map(length_of, rows)) - sum(overlaps), dtype=np.int64)
    columns: dict[str, list[np.ndarray]] = defaultdict(list)
    streams: dict[str, list[np.ndarray]] = defaultdict(list)
    input_streams: dict[str, list[np.ndarray]] = defaultdict(list)
    path = np.empty(0, dtype=np.int64)  # Where each of the current row's tokens stands in the tree.
    pictures = ImagePositions()
    size = 0
    for number, (row, shared) in enumerate(zip(rows, overlaps, strict=True)):
        tokens = token_ids(row.branch)
        positions = np.arange(shared, length_of(row))
        path = np.concatenate([path[:shared], size + np.arange(len(positions))])
        size += len(positions)
        ends[path] = size
        columns["tokens"].append(tokens[positions].astype(np.int64))
        columns["positions"].append(positions)
        pictures.add(row.branch.pictures, positions)

        start, loss_mask, logprobs, versions = tail(row.branch)
        in_tail = np.flatnonzero(np.asarray(loss_mask))
        trained = start + in_tail
        columns["sources"].append(path[trained - 1])
        columns["targets"].append(tokens[trained].astype(np.int64))
        columns["sampled_logprobs"].append(np.asarray(logprobs)[in_tail])
        columns["versions"].append(np.asarray(versions)[in_tail])
        columns["rows"].append(np.full(len(trained), number))
        for name, values in row.streams.items():
            values = np.asarray(values)  # A compact one is put together each time that it is read.
            streams[name].append(_at(values, trained))
            input_streams[name].append(_at(values, positions))
    return Tree(
        ends=ends, pictures=pictures, input_streams=_joined(input_streams), streams=_joined(streams), **_joined(columns)
    )


def _joined(pieces: dict[str, list[np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate(equally_wide(arrays)) for name, arrays in pieces.items()}
