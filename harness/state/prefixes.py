"""Arrays that begin alike, kept so that what they share stands once."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

NO_BASE = -1

Piece = tuple[int, int, bytes]
"""(base, shared, own): the first `shared` entries of the array numbered `base`, and then these."""


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Measures the prefix that two flat arrays have in common."""
    shorter = min(len(a), len(b))
    differences = a[:shorter] != b[:shorter]
    first = int(differences.argmax()) if shorter else 0
    return first if shorter and differences[first] else shorter


@dataclass(frozen=True, eq=False)
class CompactArray:
    """Reads as a NumPy array, and is put together anew each time."""

    pieces: list[Piece]
    number: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.frombuffer(self.tobytes(), self.dtype).reshape(self.shape), dtype, copy=copy)

    def spans(self) -> list[tuple[int, int, int]]:
        """Lists, in order, each piece that it draws on, with the positions at which that part starts and ends."""
        spans = []
        number = self.number
        missing = len(self)
        while missing:
            base, shared, _ = self.pieces[number]
            if shared < missing:
                spans.append((number, shared, missing))
                missing = shared
            number = base
        return spans[::-1]

    @property
    def width(self) -> int:
        """The bytes of one entry."""
        return self.dtype.itemsize * math.prod(self.shape[1:])

    def tobytes(self) -> bytes:
        width = self.width
        return b"".join([memoryview(self.pieces[at][2])[: (end - start) * width] for at, start, end in self.spans()])

    def part(self, start: int, end: int) -> np.ndarray:
        """Returns those entries, and puts no others together."""
        width = self.width
        parts = [
            memoryview(self.pieces[at][2])[max(0, start - first) * width : (min(end, last) - first) * width]
            for at, first, last in self.spans()
            if first < end and start < last
        ]
        return np.frombuffer(b"".join(parts), self.dtype).reshape(-1, *self.shape[1:])

    def is_start_of(self, data: bytes) -> bool:
        _, shared, own = self.pieces[self.number]
        # The first is quick to fail.
        return data.startswith(own, shared * self.width) and data.startswith(self.tobytes())


def shared_entries(a: np.ndarray | CompactArray, b: np.ndarray | CompactArray, limit: int) -> int:
    """Counts the entries, up to `limit`, with which two arrays both begin. What they hold in one piece is not read."""
    start = 0
    if isinstance(a, CompactArray) and isinstance(b, CompactArray) and a.pieces is b.pieces:
        common = (min(x[2], y[2]) for x, y in zip(a.spans(), b.spans(), strict=False) if x[:2] == y[:2])
        start = min(limit, max(common, default=0))
    if start == limit:
        return limit
    x, y = (each.part(start, limit) if isinstance(each, CompactArray) else each[start:limit] for each in (a, b))
    return start + shared_length(x.ravel(), y.ravel()) // math.prod(x.shape[1:])


def with_own_pieces(arrays: list[CompactArray]) -> list[CompactArray]:
    """Returns equal arrays that still share their pieces with each other, and hold nothing of any other array."""
    needed: dict[int, dict[int, int]] = defaultdict(dict)  # By the id() of their list, the bytes used of each piece.
    for each in arrays:
        used = needed[id(each.pieces)]
        for number, start, end in each.spans():
            used[number] = max(used.get(number, 0), (end - start) * each.width)
    cut = {
        key: [(base, shared, own[: needed[key].get(at, 0)]) for at, (base, shared, own) in enumerate(pieces)]
        for key, pieces in {id(each.pieces): each.pieces for each in arrays}.items()
    }
    return [replace(each, pieces=cut[id(each.pieces)]) for each in arrays]


class PrefixTree:
    """Of arrays with one dtype and one shape of entry. They are numbered as they are added."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._forks: dict[tuple[int, int, bytes], int] = {}  # (base, shared, first own entry) -> number
        self._latest = b""

    def add(self, values: np.ndarray) -> CompactArray:
        data = values.tobytes()
        width = max(1, values.itemsize * math.prod(values.shape[1:]))
        # Most arrays share the most with the one before, so the search begins where these two part.
        shared = _shared_bytes(self._latest, data) // width
        base = len(self.pieces) - 1
        while base != NO_BASE and self.pieces[base][1] >= shared:
            base = self.pieces[base][0]
        while True:
            if base != NO_BASE:
                _, start, own = self.pieces[base]
                shared = start + _shared_bytes(own, memoryview(data)[start * width :]) // width
            fork = (base, shared, data[shared * width : (shared + 1) * width])
            if fork not in self._forks:
                break
            base = self._forks[fork]
        number = self._forks[fork] = len(self.pieces)
        self.pieces.append((base, shared, data[shared * width :]))
        self._latest = data
        return CompactArray(self.pieces, number, values.dtype, values.shape)

    def depth_first(self) -> Iterator[int]:
        """The arrays' numbers, in an order in which those with a common prefix are neighbours."""
        children = defaultdict(list)
        for number, (base, shared, _) in enumerate(self.pieces):
            children[base].append((shared, -number))
        ahead = [NO_BASE]
        while ahead:
            if (number := ahead.pop()) != NO_BASE:
                yield number
            ahead += [-negated for _, negated in sorted(children[number])]  # The latest fork is taken first.


def _shared_bytes(a: bytes, b: bytes | memoryview) -> int:
    return shared_length(np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8))
