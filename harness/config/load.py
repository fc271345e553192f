"""From a recipe and flags to a checked `Config`."""

import copy
import importlib.util
import os
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config.flags import apply_flags, env_name, settle_flags
from harness.config.inline import name_objects
from harness.config.keys import validate
from harness.config.schema import Config, SamplingConfig
from harness.errors import UsageError
from harness.runtime.redaction import remember_secrets

BUNDLED = ("card-zoom", "code-repair", "file-hunt", "key-lookup", "qa-file", "reasoning-tasks", "repo-repair")

Recipe = str | os.PathLike[str] | Mapping[str, Any] | type | None


def load_config(recipe: Recipe = None, flags: Sequence[str] = (), **overrides: Any) -> Config:
    """The resolved config: `recipe`, then `flags` as on the command line, then `overrides`.

    `recipe` is a TOML file, a folder with a `train.toml`, an environment's name, a taskset class, or a dict.
    Tables in `overrides` are merged key by key. Bad input raises `ValueError`.
    """
    table = read_recipe(recipe)
    apply_flags(table, flags)
    overrides = name_objects(overrides)
    if isinstance(overrides.get("env"), Mapping) and len(table.get("env", [])) == 1:
        overrides["env"] = [merge(table["env"][0], overrides["env"])]
    table = _with_env_lists(merge(table, overrides))
    _inherit_eval_envs(table)
    for theirs in (*table.get("env", []), *_eval_envs(table), table.get("client")):
        if isinstance(theirs, dict):
            settle_flags(theirs, table.get("seed", 0))
    remember_secrets(table)
    args = validate(Config, table)
    validate(SamplingConfig, args.eval.sampling, "eval.sampling.")
    return args


def read_recipe(recipe: Recipe) -> dict[str, Any]:
    """The recipe's tables, unchecked. An environment that ships no `train.toml` gets the defaults."""
    _extend_import_path(Path.cwd())
    if not isinstance(recipe, str | os.PathLike | Mapping | None):
        recipe = {"env": {"taskset": recipe}}
    if recipe is None or isinstance(recipe, Mapping):
        return _with_env_lists(copy.deepcopy(name_objects(recipe or {})))
    path = Path(recipe)
    if (path / "train.toml").is_file():
        path /= "train.toml"
    if path.is_file() and path.suffix != ".py":
        _extend_import_path(path.resolve().parent)
        return _read_toml(path)
    if path.is_file():
        _extend_import_path(path.resolve().parent)
        return {"env": [{"taskset": {"id": path.stem}}]}
    module = str(recipe).replace("-", "_")
    spec = importlib.util.find_spec(module) if module.isidentifier() else None
    if spec is None or spec.origin is None:
        raise UsageError(f"no recipe {str(recipe)!r}: give a TOML file or an environment's name ({', '.join(BUNDLED)})")
    shipped = Path(spec.origin).with_name("train.toml")
    if shipped.is_file():
        table = _read_toml(shipped)
        played = [str(env_name(env | {"name": None})).replace("-", "_") for env in table.get("env", [])]
        if spec.submodule_search_locations or played == [module]:  # A lone module may lie beside another's recipe.
            return table
    return {"env": [{"taskset": {"id": str(recipe)}}]}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return _with_env_lists(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path} as UTF-8 TOML: {error}") from None


def _extend_import_path(folder: Path) -> None:
    """Hooks and environments may lie beside the recipe or in the working directory, which comes last."""
    if str(folder) not in sys.path:
        ends_with_cwd = sys.path[-1:] == [os.getcwd()]
        sys.path.insert(len(sys.path) - 1 if ends_with_cwd else len(sys.path), str(folder))
    importlib.invalidate_caches()


def _with_env_lists(table: dict[str, Any]) -> dict[str, Any]:
    """A lone `[env]` is a list of one."""
    for owner, key in ((table, "env"), (table.get("eval"), "envs")):
        if isinstance(owner, dict) and key in owner:
            if not isinstance(owner[key], list):
                owner[key] = [owner[key]]
            if not all(isinstance(env, dict) for env in owner[key]):
                raise UsageError(f'{key} holds tables, such as {{ taskset.id = "key-lookup" }}')
    return table


def _eval_envs(table: dict[str, Any]) -> list[dict[str, Any]]:
    evaluation = table.get("eval")
    return evaluation.get("envs", []) if isinstance(evaluation, dict) else []


def _inherit_eval_envs(table: dict[str, Any]) -> None:
    """A held-out environment starts from the training one of its name, less its `select`."""
    trained = table.get("env", [])
    envs = _eval_envs(table)
    for position, env in enumerate(envs):
        bases = [base for base in trained if env_name(env) in (None, env_name(base))]
        if len(bases) == 1:
            envs[position] = merge({k: v for k, v in bases[0].items() if k != "select"}, env)


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with `over` laid on it, table by table."""
    merged = copy.deepcopy(dict(base))
    for key, value in over.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if nested else copy.deepcopy(value)
    return merged
