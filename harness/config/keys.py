"""Checks a table against its schema, and names a misspelt key with the nearest valid one."""

import copy
import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from harness.config.schema import OpenTable, SamplingConfig
from harness.errors import UsageError

Model = TypeVar("Model", bound=BaseModel)
Schema = type[BaseModel]
Narrow = Callable[[Schema, dict[str, Any]], Schema]
"""(the declared schema, the table) -> the subclass that the table chooses, as by its `id`."""

_NEAR_MISS = 0.85
"""Tells `temprature` from `temperature`, and lets `min_tokens` stand beside `max_tokens`."""


@dataclass(frozen=True)
class Found:
    """A table inside a config, with its type: a schema, or a `dict[...]`."""

    path: tuple[str, ...]
    table: dict[str, Any]
    kind: Any


def _is_schema(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


def table_type(annotation: Any) -> Schema | None:
    """The table that a field holds, directly, optionally or in a list."""
    return next(filter(_is_schema, (annotation, *get_args(annotation))), None)


def walk(
    value: Any, annotation: Any, narrow: Narrow | None = None, path: tuple[str, ...] = (), default: object = None
) -> Iterator[Found]:
    """Every table in `value` whose type is known, outermost first. `value` need not be valid."""
    kinds = alternatives(annotation)
    if isinstance(value, list):
        for kind in kinds:
            if get_origin(kind) in (list, tuple, Sequence) and get_args(kind):
                for item in value:
                    yield from walk(item, get_args(kind)[0], narrow, path)
    if not isinstance(value, dict):
        return
    if schemas := list(filter(_is_schema, kinds)):
        schema = _by_type(schemas, value.get("type", getattr(default, "type", None)))
        schema = narrow(schema, value) if narrow else schema
        yield Found(path, value, schema)
        for key, item in list(value.items()):
            if field := schema.model_fields.get(key):
                yield from walk(item, field.annotation, narrow, (*path, key), field.default)
    elif free := next((kind for kind in kinds if get_origin(kind) in (dict, Mapping) and get_args(kind)), None):
        yield Found(path, value, free)
        for key, item in list(value.items()):
            yield from walk(item, get_args(free)[1], narrow, (*path, key))


def _by_type(schemas: list[Schema], name: object) -> Schema:
    """The member of a union that a table's `type` names."""
    for schema in schemas:
        if "type" in schema.model_fields and schema.model_fields["type"].default == name:
            return schema
    return schemas[0]


def validate(
    schema: type[Model],
    table: dict[str, Any],
    prefix: str = "",
    *,
    also: Schema | None = None,
    narrow: Narrow | None = None,
) -> Model:
    """`table` as a `schema`, or a `UsageError` that names the key. It repeats no value, which might be a secret.

    `prefix` is the table's own dotted key, with a final dot. `also` has further keys that are valid in the table.
    """
    tables = [found for found in walk(table, schema, narrow) if _is_schema(found.kind)]
    if also:
        tables.append(Found((), {}, also))
    try:
        # A copy, because Verifiers' validators write to what they are given.
        model = schema.model_validate(copy.deepcopy(table))
    except ValidationError as error:
        raise UsageError(_explain(error, tables, prefix)) from None
    for found in tables:
        _refuse_near_misses(found, prefix)
    return model


def _explain(error: ValidationError, tables: list[Found], prefix: str) -> str:
    faults = error.errors()
    # An unknown key comes first: it is often a missing one, misspelt.
    fault = next((each for each in faults if each["type"] == "extra_forbidden"), faults[0])
    path = tuple(part for part in fault["loc"] if isinstance(part, str))
    if fault["type"] != "extra_forbidden":
        message = fault["msg"].removeprefix("Value error, ")
        key = (prefix + ".".join(path)).rstrip(".")
        return f"{key}: {message}" if key else message
    # pydantic's own path has union tags in it, and lacks the steps that a validator took by itself.
    leaf = path[-1]
    owners = (each.path for each in tables if leaf in each.table and leaf not in each.kind.model_fields)
    owner = next(owners, path[:-1])
    return _unknown(prefix, (*owner, leaf), _nearest(owner, leaf, tables))


def _nearest(owner: tuple[str, ...], leaf: str, tables: list[Found]) -> tuple[str, ...]:
    """The same key in another table, or else a similar one in the same table, or else the closest of all."""
    valid = [(*found.path, *key) for found in tables for key in _keys_under(found.kind)]
    misplaced = [key for key in valid if key[-1] == leaf]
    siblings = [key[-1] for key in valid if key[:-1] == owner]
    if not misplaced and (similar := difflib.get_close_matches(leaf, siblings, n=1)):
        return (*owner, similar[0])
    candidates = [".".join(key) for key in misplaced or valid]
    return tuple(difflib.get_close_matches(".".join((*owner, leaf)), candidates, n=1, cutoff=0))


def _keys_under(schema: Schema, depth: int = 4) -> Iterator[tuple[str, ...]]:
    for name, field in schema.model_fields.items():
        yield (name,)
        inner = table_type(field.annotation)
        # Which keys a union has depends on its `type`, so those count only where the table is given.
        if depth and inner and sum(map(_is_schema, alternatives(field.annotation))) <= 1:
            yield from ((name, *key) for key in _keys_under(inner, depth - 1))


def _refuse_near_misses(found: Found, prefix: str) -> None:
    """A lenient table, such as a seat's `sampling`, passes any key on or drops it. Only a near miss is surely wrong."""
    if found.kind.model_config.get("extra") == "forbid" or issubclass(found.kind, OpenTable):
        return
    fields = found.kind.model_fields
    known = [*fields, *(field.alias for field in fields.values() if field.alias)]
    if found.path[-1:] == ("sampling",):
        known += SamplingConfig.model_fields
    for key in found.table:
        if key not in known and (similar := difflib.get_close_matches(key, known, n=1, cutoff=_NEAR_MISS)):
            raise UsageError(_unknown(prefix, (*found.path, key), (*found.path, similar[0])))


def _unknown(prefix: str, key: tuple[str, ...], nearest: tuple[str, ...]) -> str:
    return f"unknown key {prefix}{'.'.join(key)}; the nearest valid one is {prefix}{'.'.join(nearest)}"
