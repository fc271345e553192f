"""Questions and answers from a file, as people and spreadsheets save it. What is ambiguous is an error."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_TITLE_ROWS = 20
MAX_CELL_CHARACTERS = 2**24

Record = tuple[str, dict[str, Any]]
"""Where it stands, and its cells by normalised column name."""


def _normal(name: str) -> str:
    return name.strip().casefold()


def read_pairs(path: Path, question: str, answer: str) -> list[tuple[str, str]]:
    readers = {
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".csv": _table,
        ".tsv": _table,
        ".parquet": _parquet,
    }
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path} must end in one of {', '.join(readers)}")
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    columns = _normal(question), _normal(answer)
    return [
        (_cell(place, cells, columns[0]), _cell(place, cells, columns[1]))
        for place, cells in readers[path.suffix.lower()](path, columns)
        if any(str(value).strip() for value in cells.values() if value is not None)
    ]


def _cell(place: str, cells: dict[str, Any], column: str) -> str:
    if column not in cells:
        raise ValueError(f"{place}: no {column!r} among {list(cells)}; see question_column and answer_column")
    value = cells[column]
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{place}: the {column} is a {type(value).__name__}, not text or a number")
    if value is None or value != value or not str(value).strip():  # NaN differs from itself.
        raise ValueError(f"{place}: the {column} is empty")
    if isinstance(value, float) and value.is_integer():  # Data frames turn whole numbers into floats.
        value = int(value)
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()


def _named(place: str, pairs: Any, columns: tuple[str, str]) -> Record:
    pairs = [(_normal(name), value) for name, value in pairs]
    for column in columns:
        if sum(name == column for name, _ in pairs) > 1:
            raise ValueError(f"{place}: two columns are called {column!r}")
    return place, dict(pairs)


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path}: not UTF-8 text; save the file as UTF-8")
    return text


def _json_lines(path: Path, columns: tuple[str, str]) -> Iterator[Record]:
    # Not splitlines(), which also splits at U+2028 inside a string.
    for number, line in enumerate(_text(path).split("\n"), 1):
        place = f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            row = json.loads(line, parse_float=lambda text: re.sub(r"\.0+$", "", text))  # 42.0 is 42; 1.10 stays.
        except ValueError as error:
            raise ValueError(f"{place}: not valid JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(row, dict):
            raise ValueError(f"{place}: each line must be one JSON object")
        yield _named(place, row.items(), columns)


def _table(path: Path, columns: tuple[str, str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = list(io.StringIO(_text(path)))
    start, delimiter, header = _find_header(path, lines, columns)
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, strict=True, skipinitialspace=True)
    place = f"{path}, line {start + 2}"
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise ValueError(f"{place}: more cells than the header has; quote text that holds {delimiter!r}")
            if [_normal(cell) for cell in row[: len(header)]] != header:  # Joined files repeat the header.
                yield _named(place, zip(header, row + [""] * len(header), strict=False), columns)
            place = f"{path}, line {start + 2 + rows.line_num}"
    except csv.Error as error:
        raise ValueError(f"{place}: broken quoting ({error})") from None


def _find_header(path: Path, lines: list[str], columns: tuple[str, str]) -> tuple[int, str, list[str]]:
    """The header is the first row that names both columns, and so shows the delimiter."""
    for number, line in enumerate(lines[: MAX_TITLE_ROWS + 1]):
        for delimiter in ",;\t|":
            header = [
                _normal(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if set(columns) <= set(header):
                while not header[-1]:
                    header.pop()
                return number, delimiter, header
    raise ValueError(
        f"{path}: no header row names {columns[0]!r} and {columns[1]!r}; see question_column and answer_column"
    )


def _parquet(path: Path, columns: tuple[str, str]) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    for number, row in enumerate(zip(*(column.to_pylist() for column in table.columns), strict=True), 1):
        yield _named(f"{path}, row {number}", zip(table.column_names, row, strict=True), columns)
