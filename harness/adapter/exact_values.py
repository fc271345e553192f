"""Stores a value only if it comes back exactly as it was. `None` stands for one that would not."""

import ast
import functools
import math
from typing import Any

from pydantic import BaseModel, TypeAdapter

from harness.runtime.redaction import MIN_LENGTH, REDACTED, scrub, without_secrets

MAX_LENGTH = 65_536
"""Characters in one stored value. Metadata is kept for every rollout of a run."""

Encoded = str | dict[str, str] | None
"""A Python literal, or under the key "json" what the type of a model's field reads."""


def encode(value: object) -> str | None:
    """Takes plain Python values. Unlike JSON, a literal tells a tuple from a list, and 1 from "1" as a key."""
    try:
        return _checked(repr(value)) if _is_literal(value) else None
    except (RecursionError, ValueError):  # A cycle, or an integer of over 4,300 digits.
        return None


def encode_field(model: BaseModel, name: str) -> Encoded:
    value = getattr(model, name)
    field = type(model).model_fields.get(name)
    if field and field.exclude:
        return None
    if (literal := encode(value)) or field is None:
        return literal
    try:
        codec = _codec(type(model), name)
        text = _checked(codec.dump_json(value, warnings="error").decode())
        is_exact = text and type(back := codec.validate_json(text)) is type(value) and back == value
    except Exception:  # It may be any object.
        return None
    return {"json": text} if text and is_exact else None


def decode(stored: Encoded, kind: type[BaseModel] = BaseModel, name: str = "") -> Any:
    """Raises `ValueError` if the value was not stored, or if the field `name` of `kind` no longer takes it."""
    text = stored["json"] if isinstance(stored, dict) else stored
    if text is None or REDACTED in text:
        raise ValueError("it was not stored")
    return _codec(kind, name).validate_json(text) if isinstance(stored, dict) else ast.literal_eval(text)


@functools.cache
def _codec(kind: type[BaseModel], name: str) -> TypeAdapter[Any]:
    if name not in kind.model_fields:
        raise ValueError(f"{kind.__name__} has no field {name!r}")
    annotation: Any = kind.model_fields[name].annotation
    return TypeAdapter(annotation)


def _checked(text: str) -> str | None:
    if len(text) < MIN_LENGTH:  # Too short for a secret.
        return text
    return text if len(text) <= MAX_LENGTH and scrub(without_secrets(text), is_data=True) == text else None


def _is_literal(value: Any) -> bool:
    kind = type(value)
    if kind is dict:
        return all(map(_is_literal, value)) and all(map(_is_literal, value.values()))
    if kind in (list, tuple, set):
        return all(map(_is_literal, value))
    return kind in (str, int, bool, bytes, type(None)) or (kind is float and math.isfinite(value))
