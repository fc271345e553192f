"""Questions and answers from a file's rows, under the names that people and other trainers give them."""

import json
import re
from pathlib import Path
from typing import Any

from qa_file.files import Row, normal, read_rows, written_out

QUESTION_NAMES = ("question", "prompt", "problem", "messages")
"""The first that a file has."""
VERL_ANSWER = "reward_model.ground_truth"
ANSWER_NAMES = ("answer", VERL_ANSWER)
"""Likewise."""
OTHER_ANSWER_NAMES = ("ground_truth", "label", "solution")
"""For a file that has none of those, and only one of these."""

Question = str | list[dict[str, str]]

_ABSENT = object()
_SETTINGS = "see question_column and answer_column"


def read_pairs(path: Path, question: str | None, answer: str | None) -> list[tuple[Question, str]]:
    """A column that is not named is looked for in the first row."""
    questions = (normal(question),) if question else QUESTION_NAMES
    answers = (normal(answer),) if answer else (*ANSWER_NAMES, *OTHER_ANSWER_NAMES)
    rows = read_rows(path, questions, answers)
    if not rows:
        return []
    if _find(rows[0], VERL_ANSWER) is not _ABSENT and _find(rows[0], "prompt") is not _ABSENT:
        # verl's files may keep the columns of the data that they were made from.
        questions = questions if question else ("prompt",)
        answers = answers if answer else (VERL_ANSWER,)
    question_column = _present(rows[0], questions)[0]
    answer_column, *rivals = _present(rows[0], answers)
    if rivals and answer_column in OTHER_ANSWER_NAMES:
        raise ValueError(f"{rows[0].place}: the answer may be {answer_column!r} or {rivals[0]!r}; set answer_column")
    return [(_question(row, question_column), _text(row, answer_column)) for row in rows]


def _present(row: Row, names: tuple[str, ...]) -> list[str]:
    if found := [name for name in names if _find(row, name) is not _ABSENT]:
        return found
    raise ValueError(f"{row.place}: no {' or '.join(map(repr, names))} among {[n for n, _ in row.cells]}; {_SETTINGS}")


def _find(row: Row, column: str) -> Any:
    """A dotted name that is no column's leads into one."""
    values = [value for name, value in row.cells if name == column]
    if len(values) > 1:
        raise ValueError(f"{row.place}: two columns are called {column!r}")
    if values:
        return values[0]
    outer, _, key = column.rpartition(".")
    inner = _find(row, outer) if outer else None
    return (
        {normal(name): value for name, value in inner.items()}.get(key, _ABSENT) if isinstance(inner, dict) else _ABSENT
    )


def _text(row: Row, column: str) -> str:
    value = _find(row, _present(row, (column,))[0])
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{row.place}: the {column} is a {type(value).__name__}, not text or a number")
    if value is None or value != value or not str(value).strip():  # NaN differs from itself.
        raise ValueError(f"{row.place}: the {column} is empty")
    if isinstance(value, float):
        return written_out(repr(value))
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()


def _question(row: Row, column: str) -> Question:
    value = _find(row, column)
    has_images = any(cell for name, cell in row.cells if name in ("image", "images", "videos"))
    if has_images and (column != "question" or "<image" in str(value)):
        raise ValueError(f"{row.place}: it comes with images, and qa-file reads only text")
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content)["']\s*:""", value):
        raise ValueError(f"{row.place}: the {column} is messages written as text; save them as JSON or Parquet lists")
    if not isinstance(value, list):
        return _text(row, column)
    messages = [_message(f"{row.place}: message {n} of the {column}", each) for n, each in enumerate(value, 1)]
    if not messages or messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
        raise ValueError(f"{row.place}: the {column} must end with a user's message, for the model to answer")
    return messages


def _message(place: str, message: Any) -> dict[str, str]:
    match message:
        case {"tool_calls": [_, *_]}:
            raise ValueError(f"{place} calls a tool, and qa-file has none")
        case {"role": "system" | "user" | "assistant" as role, "content": str(content)}:
            return {"role": role, "content": content}
        case {"role": "system" | "user" | "assistant" as role, "content": list(parts)} if all(map(_is_text, parts)):
            return {"role": role, "content": "\n".join(part["text"] for part in parts)}
    raise ValueError(f"{place} needs a `role` of system, user or assistant, and text as its `content`")


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
