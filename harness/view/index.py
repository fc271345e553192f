"""A run's rollouts as columns of numbers, so that a filter reads no file. Each summary is read once."""

import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from harness.runtime.error_text import describe
from harness.state.rewards import least_to_reach
from harness.store import layout
from harness.store.lineage import Lineage
from harness.view.error_kinds import gist, kind_of, label_of
from harness.view.query import Query

_SETTLED_S = 3
"""A younger time on a folder may hide a later change, as file systems round it."""

_COLUMNS = {
    **dict.fromkeys(("key", "group_index", "index"), np.int64),
    **dict.fromkeys(("kind", "task", "error", "error_kind"), np.int32),
    **dict.fromkeys(("reward", "advantage"), np.float64),
}
Columns = dict[str, np.ndarray]


class Kind(NamedTuple):
    """What many rollouts have in common. A run has few kinds, so filters and counts go by them."""

    mode: str
    env: str
    agent: str
    fate: str
    status: str
    cause: str


class Listed(NamedTuple):
    """One rollout, as far as the index knows it."""

    key: int
    step: int
    group_index: int
    number: int
    kind: Kind
    task: str
    error: str
    reward: float | None
    advantage: float | None


class ErrorCount(NamedTuple):
    """This counts the errors of one kind."""

    kind: str
    label: str
    rollouts: int


def first_key(step: int, mode: str) -> int:
    """A rollout's key is this plus its row in the step's file. Keys put the newest step first, and never change."""
    return -(2 * step + (mode == "eval")) << 31


def steps_of(keys: np.ndarray) -> np.ndarray:
    return -(keys >> 31) // 2


class _Vocabulary:
    """Numbers texts as they come. It only grows, so the numbers in an older table still hold."""

    def __init__(self, shorten: Callable[[str], str] = str) -> None:
        self.texts = [""]
        self.numbers = {"": 0}
        self._shorten = shorten

    def starting_with(self, text: str) -> list[int]:
        """Only its own number, if it is a whole text."""
        if text in self.numbers:
            return [self.numbers[text]]
        return [number for number, each in enumerate(self.texts) if each.startswith(text)]

    def encode(self, column: pa.ChunkedArray) -> np.ndarray:
        encoded = column.fill_null("").combine_chunks().dictionary_encode()
        distinct = [self._shorten(text) for text in encoded.dictionary.to_pylist()]
        for text in distinct:
            if text not in self.numbers:
                self.numbers[text] = len(self.texts)
                self.texts.append(text)
        return np.array([self.numbers[text] for text in distinct], np.int32)[encoded.indices.to_numpy()]


@dataclass(frozen=True)
class RolloutTable:
    """The rollouts at one moment, in the order of their keys. "Rows" are positions in it."""

    columns: Columns
    kinds: list[Kind]
    tasks: _Vocabulary
    errors: _Vocabulary
    error_kinds: _Vocabulary
    parts: dict[tuple[int, str], layout.Part]
    """By step and mode, the oldest first."""
    unreadable: list[str]

    def select(self, query: Query) -> np.ndarray:
        """The rows that pass every filter but `text`."""
        start, end = 0, len(self.columns["key"])
        if query.step is not None:
            bounds = (first_key(query.step, "eval"), first_key(query.step - 1, "eval"))
            start, end = map(int, self.columns["key"].searchsorted(bounds))
        columns = {name: values[start:end] for name, values in self.columns.items()}
        wanted = {name: value for name in Kind._fields if (value := getattr(query, name)) is not None}
        kind_passes = [all(getattr(kind, name) == value for name, value in wanted.items()) for kind in self.kinds]
        passes = np.take(kind_passes, columns["kind"]) if wanted else np.ones(end - start, bool)
        if query.task is not None:
            passes &= np.isin(columns["task"], self.tasks.starting_with(query.task))
        if query.error is not None:
            passes &= columns["error_kind"] == self.error_kinds.numbers.get(query.error, -1)
        if query.min_reward is not None:
            passes &= columns["reward"] >= least_to_reach(query.min_reward)
        if query.max_reward is not None:
            passes &= columns["reward"] <= -least_to_reach(-query.max_reward)
        return start + np.flatnonzero(passes)

    def after(self, rows: np.ndarray, key: int | None) -> np.ndarray:
        return rows if key is None else rows[rows.searchsorted(self.columns["key"].searchsorted(key, "right")) :]

    def count_kinds(self, rows: np.ndarray) -> Counter[Kind]:
        counts = np.bincount(self.columns["kind"][rows])
        return Counter({self.kinds[number]: int(counts[number]) for number in np.flatnonzero(counts)})

    def count_errors(self, rows: np.ndarray, mode: str, limit: int) -> tuple[list[ErrorCount], int]:
        """Returns the commonest kinds, and how many rollouts have another."""
        rows = rows[self.columns["error"][rows] > 0]
        rows = rows[np.take([kind.mode == mode for kind in self.kinds], self.columns["kind"][rows])]
        errors, kinds = self.columns["error"][rows], self.columns["error_kind"][rows]
        counts = np.bincount(kinds)
        found = []
        for number in np.argsort(-counts, kind="stable")[: min(limit, np.count_nonzero(counts))]:
            alike = errors[kinds == number]
            label = label_of([self.errors.texts[each] for each in (alike.min(), alike.max())])
            found.append(ErrorCount(self.error_kinds.texts[number], label, len(alike)))
        return found, len(rows) - sum(each.rollouts for each in found)

    @functools.cached_property
    def all_kinds(self) -> Counter[Kind]:
        return self.count_kinds(np.arange(len(self.columns["key"])))

    @functools.cached_property
    def eval_steps(self) -> list[int]:
        return [step for step, mode in self.parts if mode == "eval"]

    def choices(self, name: str) -> list[str]:
        return sorted({getattr(kind, name) for kind in self.all_kinds} - {""})

    def listed(self, rows: Iterable[int]) -> list[Listed]:
        chosen = np.fromiter(rows, int)
        values = (self.columns[name][chosen].tolist() for name in _COLUMNS if name != "error_kind")
        steps = steps_of(self.columns["key"][chosen]).tolist()
        return [
            Listed(
                *(key, step, group_index, index),
                *(self.kinds[kind], self.tasks.texts[task], self.errors.texts[error]),
                *(None if np.isnan(value) else value for value in (reward, advantage)),
            )
            for step, key, group_index, index, kind, task, error, reward, advantage in zip(steps, *values, strict=True)
        ]


def stamp_of(path: Path) -> tuple[int, ...]:
    """It changes when the file does, or the folder's list of files."""
    try:
        status = os.stat(path)
    except OSError:
        return (0,)
    return status.st_mtime_ns, status.st_size, status.st_ino


class Index:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kinds = _Vocabulary()
        self._tasks = _Vocabulary()
        self._errors = _Vocabulary(gist)
        self._error_kinds = _Vocabulary(kind_of)
        self._parts: dict[tuple[layout.Part, tuple[int, ...]], Columns | str] = {}
        """By part and stamp, as a resume writes steps anew. A text says why a part cannot be read."""
        self._trusted: object = None
        self._table = self._joined()

    def table(self, lineage: Lineage) -> RolloutTable:
        with self._lock:
            stamps = [stamp_of(folder / "rollouts") for folder in lineage.folders]
            if (lineage, stamps) != self._trusted:
                is_settled = all(abs(time.time() - stamp[0] / 1e9) > _SETTLED_S for stamp in stamps)
                self._refresh(lineage)
                self._trusted = (lineage, stamps) if is_settled else None
            return self._table

    def _refresh(self, lineage: Lineage) -> None:
        present = [(part, stamp_of(part.summary)) for part in reversed(lineage.parts())]
        if present != list(self._parts):
            self._parts = {each: self._parts.get(each) or self._read(each[0]) for each in present}
            self._table = self._joined()

    def _joined(self) -> RolloutTable:
        parts = [part for part in self._parts.values() if not isinstance(part, str)]
        return RolloutTable(
            {name: np.concatenate([np.empty(0, kind), *(p[name] for p in parts)]) for name, kind in _COLUMNS.items()},
            [Kind(*(text or "\0" * 5).split("\0", 5)) for text in self._kinds.texts],
            self._tasks,
            self._errors,
            self._error_kinds,
            {(part.step, part.mode): part for part, _ in reversed(self._parts)},
            [part for part in self._parts.values() if isinstance(part, str)],
        )

    def _read(self, part: layout.Part) -> Columns | str:
        names = [name for name in (*Kind._fields, *_COLUMNS) if name not in ("mode", "key", "kind", "error_kind")]
        try:
            table = pq.ParquetFile(part.summary).read(names, use_threads=False)
            texts = (table[name] for name in Kind._fields[1:])
            kinds = pc.binary_join_element_wise(part.mode, *texts, "\0", null_handling="replace")
        except (OSError, KeyError, pa.ArrowException) as error:
            return f"{part.summary}: {describe(error)}"
        errors = self._errors.encode(table["error"])
        gists = pa.chunked_array([[self._errors.texts[number] for number in errors.tolist()]], pa.string())
        return {
            "key": first_key(part.step, part.mode) + np.arange(len(table)),
            "kind": self._kinds.encode(kinds),
            "task": self._tasks.encode(table["task"]),
            "error": errors,
            "error_kind": self._error_kinds.encode(gists),
            **{name: table[name].fill_null(-1).to_numpy() for name in ("group_index", "index")},
            **{name: table[name].to_numpy() for name in ("reward", "advantage")},
        }
