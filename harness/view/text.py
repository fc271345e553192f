"""Stored values as a person reads them. All of it is plain text, which the templates escape."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.store.image_file import REFERENCE

_GRADING = "grading"
"""The adapter keeps a private record under this key of `metadata`. Importing its name would load Verifiers."""


def exact(value: Any) -> str:
    """Two numbers look alike only if they are equal."""
    if value is None:
        return ""
    return repr(value).removesuffix(".0") if isinstance(value, float) else readable(value)


def rounded(value: Any) -> str:
    """This suits figures that nobody compares. One that lost digits keeps its zeros: 1.0000 is not 1."""
    loses_digits = isinstance(value, float) and float(f"{value:.5g}") != value
    return f"{value:#.5g}" if loses_digits else exact(value)


def readable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def short_key(task: str) -> str:
    """Most tasks' keys are digests, whose start will do."""
    return task[:12] if re.fullmatch("[0-9a-f]{32,}", task) else task


def own_fields_first(task_data: dict[str, Any]) -> dict[str, Any]:
    """Verifiers' fields are stored before the task's own, such as the answer, and end with `resources`."""
    fields = list(task_data.items())
    start = list(task_data).index("resources") + 1 if "resources" in task_data else 0
    return dict(fields[start:] + fields[:start])


def flattened(value: Any, name: str = "") -> dict[str, Any]:
    """Gives each value inside tables, and inside lists of tables, a dotted name of its own."""
    is_nested = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if name and not (value and (is_nested or isinstance(value, dict))):
        return {name: value}
    items: Any = enumerate(value) if is_nested else value.items()
    parts = (flattened(item, f"{name}.{at}" if name else at or " ") for at, item in items)
    return {key: leaf for part in parts for key, leaf in part.items()}


def shown_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    return flattened({key: value for key, value in metadata.items() if key != _GRADING})


class ImageRef(NamedTuple):
    digest: str


def _part(part: Any) -> str | ImageRef:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith(REFERENCE):
            return ImageRef(url.removeprefix(REFERENCE))
    return readable(part.get("text", part) if isinstance(part, dict) else part)


def shown_parts(message: Any) -> Iterator[str | ImageRef]:
    """Yields its images, and the text between them. A rollout function may store anything as a message."""
    content = message.get("content") if isinstance(message, dict) and "role" in message else message
    if not isinstance(content, list):
        yield "" if content is None else readable(content)
        return
    for kind, run in itertools.groupby(map(_part, content), type):
        parts = list(run)
        yield from parts if kind is ImageRef else ["\n".join(map(str, parts))]


def content_of(message: Any) -> str:
    return "\n".join(part for part in shown_parts(message) if isinstance(part, str))


def calls_of(message: Any) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Yields each tool's name and decoded arguments. What is no JSON object stays as the model wrote it."""
    calls = message.get("tool_calls") if isinstance(message, dict) else None
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict):
            yield "", [("", readable(call))]
            continue
        written = function.get("arguments", {})
        try:
            arguments = json.loads(written) if isinstance(written, str) else written
        except (ValueError, RecursionError):
            arguments = None
        named = arguments.items() if isinstance(arguments, dict) else [("", written)]
        yield readable(function.get("name", "")), [(name, readable(value)) for name, value in named]


def texts_of(message: Any) -> Iterator[str]:
    """Yields all that a transcript shows of it."""
    if isinstance(message, dict) and message.get("reasoning_content"):
        yield readable(message["reasoning_content"])
    yield content_of(message)
    for name, arguments in calls_of(message):
        yield name
        for argument in arguments:
            yield from argument
