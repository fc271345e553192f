"""Packs rows into micro-batches, as trees in which a shared token stands once.

Tokens are in depth-first order, so token i may see token j exactly when j <= i < ends[j].
"""

from dataclasses import dataclass

import numpy as np

from harness.algorithms.batch import Row


@dataclass
class Tree:
    tokens: np.ndarray  # [tokens]
    positions: np.ndarray
    ends: np.ndarray
    sources: np.ndarray  # [trained tokens]: the token whose logits predict each of them
    targets: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    advantages: np.ndarray
    temperatures: np.ndarray
    rows: np.ndarray

    @property
    def is_chain(self) -> bool:
        return bool(self.ends.min() == len(self.ends))


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    n = min(len(a), len(b))
    differ = np.flatnonzero(a[:n] != b[:n])
    return int(differ[0]) if len(differ) else n


def _inputs(row: Row) -> np.ndarray:
    """The tokens before the last trained one: the rest predict nothing."""
    return np.asarray(row.branch.tokens)[: row.branch.loss_mask.tobytes().rindex(1)]


def plan(rows: list[Row], budget: int, ranks: int, *, share: bool) -> list[list[list[Row]]]:
    """Each rank's micro-batches. No path is cut: a row beyond the budget goes alone."""
    entries = sorted(((_inputs(row), row) for row in rows), key=lambda entry: entry[0].tobytes())
    previous = [np.empty(0), *(tokens for tokens, _ in entries)]
    added = [
        len(tokens) - shared_length(tokens, before) for (tokens, _), before in zip(entries, previous, strict=False)
    ]
    if ranks > 1:
        budget = min(budget, -(-sum(added) // ranks))
    batches: list[list[Row]] = []
    sizes: list[int] = []
    for (tokens, row), extra in zip(entries, added, strict=True):
        if share and batches and sizes[-1] + extra <= budget:
            batches[-1].append(row)
            sizes[-1] += extra
        else:
            batches.append([row])
            sizes.append(len(tokens))
    shares: list[list[list[Row]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(batches)), key=lambda i: -sizes[i]):
        rank = loads.index(min(loads))
        shares[rank].append(batches[index])
        loads[rank] += sizes[index]
    return shares


def pack(rows: list[Row]) -> Tree:
    """`rows` are in the order that `plan` gives, where rows with a common prefix are neighbours."""
    inputs = [_inputs(row) for row in rows]
    ends = np.zeros(sum(map(len, inputs)), dtype=np.int64)
    path, previous, size = np.empty(0, dtype=np.int64), np.empty(0), 0
    parts = []
    for number, (row, tokens) in enumerate(zip(rows, inputs, strict=True)):
        shared = shared_length(tokens, previous)
        path = np.concatenate([path[:shared], np.arange(size, size + len(tokens) - shared)])
        size, previous = size + len(tokens) - shared, tokens
        ends[path] = size
        trained = np.flatnonzero(np.asarray(row.branch.loss_mask))
        parts.append(
            {
                "tokens": tokens[shared:].astype(np.int64),
                "positions": np.arange(shared, len(tokens)),
                "sources": path[trained - 1],
                "targets": np.asarray(row.branch.tokens)[trained].astype(np.int64),
                "logprobs": np.asarray(row.branch.logprobs)[trained],
                "versions": np.asarray(row.branch.versions)[trained],
                "advantages": np.full(len(trained), row.advantage, dtype=np.float32),
                "temperatures": np.full(len(trained), row.temperature, dtype=np.float32),
                "rows": np.full(len(trained), number),
            }
        )
    return Tree(ends=ends[:size], **{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
