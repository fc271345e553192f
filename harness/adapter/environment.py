"""Loads a Verifiers environment's config and tasks, with errors that name the cause."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError

from harness.config.load import explain
from harness.config.schema import EnvConfig
from harness.errors import UsageError, describe

OUR_AGENTS = ("chat", "shell", "function", "command")


@contextmanager
def blaming(env: EnvConfig) -> Iterator[None]:
    """Whatever an environment raises while it loads is bad input."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = error.__cause__
        if isinstance(error, ModuleNotFoundError) and isinstance(cause, ModuleNotFoundError):
            hint = "install it, or put its .py file in the working directory"
            raise UsageError(f"environment {env.name!r} needs the module {cause.name!r}: {hint}") from None
        raise UsageError(f"environment {env.name!r}: {describe(error).removeprefix('ValueError: ')}") from None


def resolve(env: EnvConfig) -> tuple[vf.EnvConfig, dict[str, dict[str, Any]]]:
    """Verifiers' config, and the `harness` tables of the seats that name one of our agents."""
    table, ours = copy.deepcopy(env.extras), {}
    for seat, value in table.items():
        harness = value.get("harness") if isinstance(value, dict) else None
        if isinstance(harness, dict) and harness.get("id") in OUR_AGENTS:
            ours[seat] = value.pop("harness")
    with blaming(env):
        taskset = vf.taskset_config_type(table["taskset"]["id"])
        schema: Any = vf.env_config_type(table["taskset"]["id"], table.get("id", ""))
        for kind, part, prefix in ((taskset, table["taskset"], "env.taskset."), (schema, table, "env.")):
            try:
                config = kind.model_validate(copy.deepcopy(part))
            except ValidationError as error:
                raise UsageError(explain(error, kind, prefix, also=() if kind is taskset else (EnvConfig,))) from None
    return config, ours


def read_tasks(env: EnvConfig, limit: int | None = None) -> Iterable[vf.Task]:
    """A list if the tasks end, and otherwise an iterator."""
    config, _ = resolve(env)
    with blaming(env):
        try:
            selection = vf.SelectConfig.model_validate(env.select)
        except ValidationError as error:
            raise UsageError(explain(error, vf.SelectConfig, "env.select.")) from None
        taskset = vf.load_taskset(config.taskset).select(selection)
        if limit is None and not taskset.bounded:
            return _endless(env, taskset)
        tasks = list(itertools.islice(taskset, limit))
    if not tasks:
        raise UsageError(f"environment {env.name!r} has no tasks")
    return tasks


def _endless(env: EnvConfig, taskset: Iterable[vf.Task]) -> Iterator[vf.Task]:
    with blaming(env):
        yield from taskset
