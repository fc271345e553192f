"""Any value as JSON: what JSON cannot hold becomes text, and nothing raises."""

import json
import reprlib
from typing import Any

from harness.runtime.redaction import scrub


def _odd(value: Any) -> object:
    if hasattr(value, "model_dump"):  # Such as a judge's verdict.
        return value.model_dump(mode="json")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def to_json(value: object, depth: int = 3) -> str:
    """A part that fails, such as a cycle or an object whose `__str__` raises, spoils none of its neighbours."""
    try:
        return json.dumps(value, skipkeys=True, default=_odd)
    except Exception:
        if depth and isinstance(value, dict):
            return "{" + ", ".join(f"{_as_text(key)}: {to_json(item, depth - 1)}" for key, item in value.items()) + "}"
        if depth and isinstance(value, list | tuple):
            return "[" + ", ".join(to_json(item, depth - 1) for item in value) + "]"
        return _as_text(value)


def _as_text(value: object) -> str:
    try:
        return json.dumps(value if isinstance(value, str) else reprlib.repr(value))
    except ValueError:  # An integer of over 4,300 digits.
        return json.dumps(f"<{type(value).__name__}>")


def plain(value: object) -> Any:
    """`value`, as it would be read back."""
    return json.loads(to_json(value))


def scrubbed(value: object) -> object:
    """Takes out credentials. The value goes through JSON first, which turns odd objects, such as errors, into text."""

    def clean(part: object) -> object:
        if isinstance(part, dict):
            return {key: clean(item) for key, item in part.items()}
        if isinstance(part, list):
            return [clean(item) for item in part]
        return scrub(part, is_data=True) if isinstance(part, str) else part

    return clean(plain(value))
