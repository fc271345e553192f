"""The config's reference, from its fields. `python -m harness.config.reference` prints `docs/config.md`."""

import json
from collections.abc import Iterator

from pydantic import BaseModel

from harness.config.flags import table_type
from harness.config.schema import Config

_INTRODUCTION = """\
# Config

<!-- Generated from harness/config/schema.py by `make docs`. -->

A recipe is a UTF-8 TOML file, a folder with a `train.toml`, or the name of an environment. Every key is also a flag,
with dashes: `--steps 3`, `--trainer.lora.rank 16`, `--engine.urls URL URL`, `--no-shuffle`. `None` unsets a key. Where
a library owns the key, the value is read as TOML, so quote text that looks like a number: `'"007"'`.

`--env.KEY` reaches a recipe's only environment and `--env.NAME.KEY` one of several; `--eval.envs.KEY` does the same for
held-out ones. Relative paths start at the working directory. Hooks and environments are imported from what is
installed, then from the recipe's folder, then from the working directory.
"""


def _tables(
    schema: type[BaseModel], prefix: str = ""
) -> Iterator[tuple[str, type[BaseModel], list[tuple[str, str, str]]]]:
    rows, inner = [], []
    for name, field in schema.model_fields.items():
        if field.description:
            default = "" if field.default in (None, "") else json.dumps(field.default)
            rows.append((name, default, " ".join(field.description.split())))
        elif table := table_type(field.annotation):
            inner.append((table, f"{prefix}{name}."))
    yield prefix, schema, rows
    for table, path in inner:
        yield from _tables(table, path)


def markdown() -> str:
    lines = [_INTRODUCTION]
    for prefix, schema, rows in _tables(Config):
        lines += [f"## `[{prefix[:-1]}]`" if prefix else "## Top level", ""]
        lines += [schema.__doc__, ""] if schema.__doc__ else []
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{name}` | {default and f'`{default}`'} | {text} |" for name, default, text in rows] + [""]
    return "\n".join(lines)


def flag_help() -> str:
    rows = [(prefix + name, default, text) for prefix, _, found in _tables(Config) for name, default, text in found]
    return "config keys, as flags:\n" + "\n".join(f"  --{k.replace('_', '-')} {d}\n      {t}" for k, d, t in rows)


if __name__ == "__main__":
    print(markdown(), end="")
