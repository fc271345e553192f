"""Finds a text in rollouts. It has no index, so a request reads for a short while and says where it got to."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from harness.store.columns import read_columns
from harness.view.index import RolloutTable, first_key
from harness.view.text import flattened, readable, shown_metadata, texts_of

SECONDS_PER_REQUEST = 0.3
_CONTEXT = 60


class Excerpt(NamedTuple):
    before: str
    match: str
    after: str


@dataclass
class SearchResult:
    excerpts: dict[int, Excerpt] = field(default_factory=dict)
    """By row."""
    last_row: int | None = None
    """The last that was looked at, if others are left."""
    lacks_messages: bool = False
    """Whether some step had none to search."""


def search(table: RolloutTable, rows: np.ndarray, text: str, limit: int) -> SearchResult:
    found = SearchResult()
    deadline = time.monotonic() + SECONDS_PER_REQUEST
    keys = table.columns["key"]
    while len(rows):
        [first] = table.listed(rows[:1])
        part = table.parts[first.step, first.kind.mode]
        start = first_key(part.step, part.mode)
        rows_here, rows = np.split(rows, [rows.searchsorted(keys.searchsorted(start + 2**31))])
        places = keys[rows_here] - start
        stored = _read(part.summary, ["error", "metadata"], places)
        stored |= _read(part.tokens, ["messages", "conversations", "task_data"], places)
        found.lacks_messages |= "messages" not in stored or pc.all(pc.equal(stored["messages"], "[]")).as_py()
        for position, excerpt in _matches(stored, text):
            if len(found.excerpts) == limit:
                found.last_row = max(found.excerpts)
                return found
            found.excerpts[int(rows_here[position])] = excerpt
        if len(rows) and time.monotonic() > deadline:
            found.last_row = int(rows_here[-1])
            break
    return found


def _matches(stored: dict[str, Any], text: str) -> Iterator[tuple[int, Excerpt]]:
    """Each comes with its position in the `stored` columns."""
    # JSON escapes no ASCII letter or digit, so a cell that lacks this word need not be parsed.
    word = max(re.findall("[A-Za-z0-9]*", text), key=len)
    has_word = [pc.match_substring(column, word, ignore_case=True).fill_null(False) for column in stored.values()]
    may_match = np.any([each.to_numpy() for each in has_word], axis=0)
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    for position in np.flatnonzero(may_match).tolist():
        cells = {name: column[position].as_py() for name, column in stored.items()}
        if match := next(filter(None, map(pattern.search, _texts(cells))), None):
            before = match.string[max(0, match.start() - _CONTEXT) : match.start()]
            yield position, Excerpt(before, match[0], match.string[match.end() : match.end() + _CONTEXT])


def _read(path: Path, names: list[str], places: np.ndarray) -> dict[str, Any]:
    """A file that a resume has replaced since it was indexed may be shorter, and is then passed over."""
    return {name: column.take(places) for name, column in read_columns(path, names).items() if len(column) > places[-1]}


def _texts(cells: dict[str, str | None]) -> Iterator[str]:
    yield cells.get("error") or ""
    others = json.loads(cells.get("conversations") or "{}").get("messages", [])  # Those that the last one lacks.
    for message in (*others, *json.loads(cells.get("messages") or "[]")):
        yield from texts_of(message)
    for name, shown in (("task_data", flattened), ("metadata", shown_metadata)):
        yield from map(readable, shown(json.loads(cells.get(name) or "{}")).values())
