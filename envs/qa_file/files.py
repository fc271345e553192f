"""The rows of a file, as people and spreadsheets save it. What is ambiguous is an error."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

MAX_TITLE_ROWS = 20
MAX_CELL_CHARACTERS = 2**24

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
"""Each may also be followed by .gz."""


class Row(NamedTuple):
    place: str
    cells: list[tuple[str, Any]]
    """With their columns' normal names."""


def normal(name: str) -> str:
    return name.strip().casefold()


def written_out(number: str) -> str:
    """42.0 is 42, as data frames turn whole numbers into floats; 1e-05 is 0.00001; 1.10 stays."""
    return re.sub(r"\.0+$", "", f"{Decimal(repr(float(number))):f}" if "e" in number.lower() else number)


def read_rows(path: Path, questions: tuple[str, ...], answers: tuple[str, ...]) -> list[Row]:
    """Less the blank ones. A table's header has one of `questions` and one of `answers`."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in _SUFFIXES and not name.endswith(".parquet"):
        raise ValueError(f"{path} must end in .parquet, or in one of {', '.join(_SUFFIXES)} with or without .gz")
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    if suffix == ".parquet":
        rows = _parquet(path)
    else:
        rows = _table(path, questions, answers) if suffix in (".csv", ".tsv") else _json(path)
    return [row for row in rows if any(str(value).strip() for _, value in row.cells if value is not None)]


def _row(place: str, cells: Iterable[tuple[str, Any]]) -> Row:
    return Row(place, [(normal(name), value) for name, value in cells])


def _text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path}: not a whole gzip file ({error})") from None
    if "\0" in text:
        raise ValueError(f"{path}: not UTF-8 text; save the file as UTF-8")
    return text


def _json(path: Path) -> Iterator[Row]:
    """An array or lines, whatever the suffix: the datasets library writes lines to `.json`."""
    text = _text(path)
    if text.lstrip().startswith("["):
        records = ((f"{path}, item {number}", item) for number, item in enumerate(_parsed(path, 1, text), 1))
    else:
        lines = enumerate(text.split("\n"), 1)  # Not splitlines(), which also splits at U+2028 inside a string.
        records = ((f"{path}, line {number}", _parsed(path, number, line)) for number, line in lines if line.strip())
    for place, record in records:
        if not isinstance(record, dict):
            raise ValueError(f"{place}: each task must be one JSON object")
        yield _row(place, record.items())


def _parsed(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text, parse_float=written_out)
    except ValueError as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise ValueError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)})") from None


def _table(path: Path, questions: tuple[str, ...], answers: tuple[str, ...]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = list(io.StringIO(_text(path)))
    start, delimiter, header = _find_header(path, lines, questions, answers)
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, strict=True, skipinitialspace=True)
    place = f"{path}, line {start + 2}"
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise ValueError(f"{place}: more cells than the header has; quote text that holds {delimiter!r}")
            if [normal(cell) for cell in row[: len(header)]] != header:  # Joined files repeat the header.
                yield _row(place, zip(header, row + [""] * len(header), strict=False))
            place = f"{path}, line {start + 2 + rows.line_num}"
    except csv.Error as error:
        raise ValueError(f"{place}: broken quoting ({error})") from None


def _find_header(
    path: Path, lines: list[str], questions: tuple[str, ...], answers: tuple[str, ...]
) -> tuple[int, str, list[str]]:
    """The header is the first row that names both columns, and so shows the delimiter."""
    for number, line in enumerate(lines[: MAX_TITLE_ROWS + 1]):
        for delimiter in ",;\t|":
            header = [normal(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if set(header) & set(questions) and set(header) & set(answers):
                while not header[-1]:
                    header.pop()
                return number, delimiter, header
    raise ValueError(f"{path}: no header row names a question and an answer; see question_column and answer_column")


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    for number, row in enumerate(zip(*(column.to_pylist() for column in table.columns), strict=True), 1):
        yield _row(f"{path}, row {number}", zip(table.column_names, row, strict=True))
