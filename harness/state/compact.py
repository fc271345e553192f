"""Stores the branches of a run whose history is rewritten at every turn in the space of their distinct tokens.

Each of its branches repeats the history as prompt. A compact branch shares that with the others, and leaves out the
masks, logprobs and versions that only pad it. Reading a field of the `Branch` expands that field for good, as the
reader may change it. So our own code reads through the functions here, which leave the branch compact.
"""

import copy
import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from harness.state import Branch, RolloutState, Turn
from harness.state.prefixes import CompactArray, PrefixTree, shared_entries, shared_length, with_own_pieces

_PADDED = {"loss_mask": "B", "logprobs": "f", "versions": "i"}


class Tail(NamedTuple):
    """A branch from `start` on. Before that, masks and logprobs are 0, and versions are the first of these."""

    start: int
    loss_mask: array
    logprobs: array
    versions: array


@dataclass(frozen=True)
class CompactBranch:
    """This form of a branch holds no copy of the prefix that it shares with another."""

    tokens: CompactArray
    tail: Tail

    def expand(self, name: str) -> array:
        if name == "tokens":
            return array("i", self.tokens.tobytes())
        values: array = getattr(self.tail, name)
        padding = values[:1] if name == "versions" else array(values.typecode, [0])
        return padding * self.tail.start + values


def compact_branch(compact: CompactBranch) -> Branch:
    branch = Branch.__new__(Branch)
    branch._compact = compact
    return branch


def _still_compact(branch: Branch, *names: str) -> CompactBranch | None:
    compact = branch._compact
    return compact if isinstance(compact, CompactBranch) and vars(branch).keys().isdisjoint(names) else None


def token_ids(branch: Branch) -> np.ndarray:
    compact = _still_compact(branch, "tokens")
    return np.asarray(compact.tokens if compact else branch.tokens)


def token_count(branch: Branch) -> int:
    compact = _still_compact(branch, "tokens")
    return len(compact.tokens if compact else branch.tokens)


def is_start_of(branch: Branch, ids: bytes) -> bool:
    compact = _still_compact(branch, "tokens")
    return compact.tokens.is_start_of(ids) if compact else ids.startswith(branch.tokens.tobytes())


def tail(branch: Branch) -> Tail:
    """It holds every trained token."""
    compact = _still_compact(branch, *_PADDED)
    return compact.tail if compact else Tail(0, branch.loss_mask, branch.logprobs, branch.versions)


def trained_count(branch: Branch) -> int:
    return bytes(tail(branch).loss_mask).count(1)


def trained_positions(branch: Branch) -> np.ndarray:
    start, loss_mask, _, _ = tail(branch)
    return start + np.flatnonzero(np.asarray(loss_mask))


def trained_versions(branch: Branch) -> np.ndarray:
    _, loss_mask, _, versions = tail(branch)
    return np.asarray(versions)[np.asarray(loss_mask) == 1]


def turns_by_mask(branches: list[Branch]) -> list[Turn]:
    """Where none were recorded: each stretch of trained tokens is a turn."""
    turns = []
    for number, branch in enumerate(branches):
        start, loss_mask, _, _ = tail(branch)
        stretches = re.finditer(b"\1+", bytes(loss_mask))
        turns += [Turn(number, start + stretch.start(), start + stretch.end()) for stretch in stretches]
    return turns


def fill(branch: Branch, name: str, value: int) -> None:
    """Set every entry of a field. As padding follows, `value` must be 0 for any but `versions`."""
    values = array(_PADDED[name], [value]) * len(tail(branch).loss_mask)
    if compact := _still_compact(branch, *_PADDED):
        branch._compact = replace(compact, tail=compact.tail._replace(**{name: values}))  # type: ignore[arg-type]
    else:
        setattr(branch, name, values)


def shortest_tail(branch: Branch) -> Tail:
    start, *arrays = tail(branch)
    mask, logprobs, versions = (np.asarray(values, code) for values, code in zip(arrays, _PADDED.values(), strict=True))
    zeros = np.zeros(len(mask), np.int32)
    same_version = shared_length(versions, versions[:1] + zeros)
    padding = max(0, min(shared_length(mask, zeros), shared_length(logprobs.view(np.int32), zeros), same_version - 1))
    kept = (array(values.dtype.char, values[padding:].tobytes()) for values in (mask, logprobs, versions))
    return Tail(start + padding, *kept)


class BranchCompactor:
    """This makes the branches of one run share their history."""

    def __init__(self) -> None:
        self._tokens = PrefixTree()
        self._streams: dict[object, PrefixTree] = defaultdict(PrefixTree)

    def compact(self, branch: Branch) -> None:
        compact = CompactBranch(self._tokens.add(token_ids(branch).astype(np.int32, copy=False)), shortest_tail(branch))
        for name in ("tokens", *_PADDED):
            vars(branch).pop(name, None)
        branch._compact = compact
        if branch.streams:
            branch.streams = {name: self.compact_stream(name, values) for name, values in branch.streams.items()}

    def compact_stream(self, name: str, values: np.ndarray | CompactArray) -> CompactArray:
        return self._streams[name, values.dtype, values.shape[1:]].add(np.asarray(values))


def compact_all(branches: list[Branch]) -> None:
    """The last is left out, so that the usual run of one branch stays as it is."""
    compactor = BranchCompactor()
    for branch in branches[:-1]:
        if not _still_compact(branch, "tokens", *_PADDED):
            compactor.compact(branch)


def detached(rows: list[tuple[Branch, Mapping[str, Any]]]) -> list[tuple[Branch, dict[str, Any]]]:
    """Copies branches, each with the streams that it needs, so that they pickle without the rest of their samples."""
    arrays = [values for _, streams in rows for values in streams.values() if isinstance(values, CompactArray)]
    arrays += [compact.tokens for branch, _ in rows if (compact := _still_compact(branch))]
    own = dict(zip(map(id, arrays), with_own_pieces(arrays), strict=True))
    copies = []
    for branch, streams in rows:
        copied = copy.copy(branch)
        vars(copied).pop("streams", None)
        if compact := _still_compact(branch):
            copied._compact = replace(compact, tokens=own[id(compact.tokens)])
        copies.append((copied, {name: own.get(id(values), values) for name, values in streams.items()}))
    # A sample's last branch is not compact, though it shares its history with its neighbour.
    for (_, first), (_, second) in itertools.pairwise(copies):
        for name in first:
            first[name], second[name] = _beside(first[name], second[name]), _beside(second[name], first[name])
    return copies


def _beside(values: Any, other: Any) -> Any:
    """Makes a plain array a further piece of the compact `other`'s, if that saves half of it."""
    is_plain = isinstance(values, np.ndarray) and values.ndim
    if not (is_plain and isinstance(other, CompactArray)):
        return values
    is_alike = (values.dtype, values.shape[1:]) == (other.dtype, other.shape[1:])
    shared = shared_entries(values, other, min(len(values), len(other))) if is_alike else 0
    if 2 * shared <= len(values):
        return values
    other.pieces.append((other.number, shared, values[shared:].tobytes()))
    return CompactArray(other.pieces, len(other.pieces) - 1, values.dtype, values.shape)


def restore_masks(sample: RolloutState) -> None:
    """A flagged sample is stored with masks of 0, and only its turns say what it sampled."""
    for turn in sample.turns:
        sample.branches[turn.branch].loss_mask[turn.start : turn.end] = array("B", [1]) * (turn.end - turn.start)


def clear_masks(sample: RolloutState) -> None:
    for branch in sample.branches:
        fill(branch, "loss_mask", 0)
