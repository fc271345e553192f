"""`--dotted.flags value` laid over a recipe's tables."""

import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from harness.config.schema import Config
from harness.errors import UsageError


def table_type(annotation: Any) -> type[BaseModel] | None:
    """The table that a field holds, directly, optionally or in a list."""
    for kind in (annotation, *get_args(annotation)):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
    return None


def env_name(table: dict[str, Any]) -> Any:
    taskset = table.get("taskset")
    return table.get("name") or (taskset.get("id") if isinstance(taskset, dict) else None)


def apply_flags(recipe: dict[str, Any], flags: Sequence[str]) -> None:
    for flag, words in _split(flags):
        _assign(recipe, Config, flag.split("."), words, flag)


def _split(flags: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    found: list[tuple[str, list[str]]] = []
    for word in flags:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            found.append((flag, [value] if equals else []))
        elif found:
            found[-1][1].append(word)
        else:
            raise UsageError(f"expected a flag such as --steps, not {word!r}")
    for flag, words in found:
        negated = flag.startswith("no-") and not words
        yield (flag[3:], ["false"]) if negated else (flag, words)


def _assign(
    table: dict[str, Any], schema: type[BaseModel] | None, path: list[str], words: list[str], flag: str
) -> None:
    key, rest = path[0].replace("-", "_"), path[1:]
    field = schema.model_fields.get(key) if schema else None
    annotation = field.annotation if field else None
    if not rest:
        table[key] = _value(words, annotation, flag)
        return
    if get_origin(annotation) is list:
        inner, rest = _choose_env(table.setdefault(key, []), rest, flag)
    else:
        inner = table.setdefault(key, {})
    if not isinstance(inner, dict):
        raise UsageError(f"--{flag}: {key} is not a table")
    _assign(inner, table_type(annotation), rest, words, flag)


def _choose_env(envs: list[dict[str, Any]], path: list[str], flag: str) -> tuple[dict[str, Any], list[str]]:
    for env in envs:
        if len(path) > 1 and str(env_name(env)).replace("_", "-") == path[0].replace("_", "-"):
            return env, path[1:]
    if len(envs) > 1:
        names = ", ".join(str(env_name(env)) for env in envs)
        raise UsageError(f"--{flag}: name one of the environments ({names}), as in --env.NAME.KEY")
    if not envs:
        envs.append({})
    return envs[0], path


def _value(words: list[str], annotation: Any, flag: str) -> Any:
    is_text = annotation in (str, str | None, Path | None)
    if get_origin(annotation) in (list, tuple) and not (words and words[0].startswith("[")):
        return words
    if len(words) > 1:
        raise UsageError(f"--{flag} takes one value, not {len(words)}")
    if not words:
        if annotation is not None and bool not in (annotation, *get_args(annotation)):
            raise UsageError(f"--{flag} needs a value")
        return True
    if words[0] in ("None", "null") and type(None) in get_args(annotation):
        return None
    if is_text:
        return words[0]
    try:
        return tomllib.loads(f"value = {words[0]}")["value"]
    except tomllib.TOMLDecodeError:
        return words[0]
