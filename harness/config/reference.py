"""The config's reference, from its fields. `python -m harness.config.reference` prints `docs/reference/config.md`."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import BaseModel

from harness.config.keys import table_type
from harness.config.schema import Config

_INTRODUCTION = """\
# Config

<!-- Generated from harness/config/schema.py by `make docs`. -->

This page lists every setting, with its default.

A recipe is a UTF-8 TOML file, a folder with a `train.toml`, or the name of an environment. A name brings the
`train.toml` in its package, or one beside its module that plays it alone. Every key is also a flag,
with dashes: `--steps 3`, `--trainer.lora.rank 16`, `--engine.urls URL URL`, `--no-shuffle`. `None` unsets a key. Where
a library owns the key, the value is read as TOML, so quote text that looks like a number: `'"007"'`.

`--env.KEY` reaches a recipe's only environment and `--env.NAME.KEY` one of several; `--eval.envs.KEY` does the same for
held-out ones. Relative paths start at the working directory. Hooks and environments are imported from what is
installed, then from the recipe's folder, then from the working directory.

In a free table, which maps your own names to plain values, the name stays as typed and text needs no quotes:
`--client.headers.X-Api-Version 2`, `--env.sandbox.images.python:3.11-slim DIR`. `custom` and `engine.args` hold
settings, so `--custom.max-len 5` sets `max_len`, unless the recipe spells that key with a dash.

A misspelt key is refused with the nearest valid one, in Verifiers' tables too. So is a setting that the run could not
honour: `eval.interval` with nothing to evaluate, or `sandbox` limits where no seat has a box. A setting that only
tunes a part which is switched off, such as `engine.args` on the embedded engine, is named in a warning.
"""


class Key(NamedTuple):
    name: str
    default: str
    meaning: str


class Section(NamedTuple):
    prefix: str
    schema: type[BaseModel]
    keys: list[Key]


def sections(schema: type[BaseModel] = Config, prefix: str = "") -> Iterator[Section]:
    """`schema`'s own keys, and then each table in it."""
    keys = []
    tables = []
    for name, field in schema.model_fields.items():
        if field.description:
            has_default = not field.is_required() and field.default not in (None, "")
            default = json.dumps(field.default, default=str) if has_default else ""
            keys.append(Key(name, default, " ".join(field.description.split())))
        elif table := table_type(field.annotation):
            tables.append((table, f"{prefix}{name}."))
    yield Section(prefix, schema, keys)
    for table, path in tables:
        yield from sections(table, path)


def markdown() -> str:
    lines = [_INTRODUCTION]
    for prefix, schema, keys in sections():
        lines += [f"## `[{prefix[:-1]}]`" if prefix else "## Top level", ""]
        if schema.__doc__:
            lines += [schema.__doc__, ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        for key in keys:
            default = f"`{key.default}`" if key.default else ""
            lines.append(f"| `{key.name}` | {default} | {key.meaning} |")
        lines.append("")
    return "\n".join(lines)


def flag_help() -> str:
    lines = ["config keys, as flags:"]
    for section in sections():
        for key in section.keys:
            flag = (section.prefix + key.name).replace("_", "-")
            lines += [f"  --{flag} {key.default}", f"      {key.meaning}"]
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
