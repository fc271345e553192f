"""The config of a regrade is the run's own, with today's environments and rules for rewards."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.config.changes import changes
from harness.config.flags import env_name
from harness.config.load import load_config, merge, read_recipe
from harness.config.schema import Config, EnvConfig
from harness.config.verifiers_eval import translate
from harness.errors import UsageError
from harness.rollout.replay_settings import EDITING_HOOKS
from harness.runtime.redaction import REDACTED
from harness.state import Mode
from harness.store import layout
from harness.store.folder import as_stored

_RULES = ("reward_key", "pass_threshold", "log_passrate", "trainer.advantage", "trainer.length_penalty")
_LIMITS = ("max_in_flight", "rollout_timeout_s", "worker_freeze_timeout_s")
_HONOURED = ("env", "eval.envs", "output_dir", *_RULES, *_LIMITS)
_OTHER_HOOKS = ("dynamic_sampling_filter_path", "rollout_sample_filter_path", "rollout_all_samples_process_path")


def had_hooks(run: Path) -> bool:
    return any(map(layout.read_config(run).get, (*EDITING_HOOKS, *_OTHER_HOOKS)))


def regrade_config(run: Path, recipe: str | None, flags: Sequence[str]) -> Config:
    """A recipe brings its environments and the other keys that a regrade honours. A flag must name one of those."""
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        if not f"{flag[2:].removeprefix('no-').replace('-', '_')}.".startswith(tuple(f"{key}." for key in _HONOURED)):
            raise UsageError(f"a regrade plays nothing, so it cannot honour {flag}. It takes {', '.join(_HONOURED)}")
    table = {key: value for key, value in layout.read_config(run).items() if key != "output_dir"}
    if recipe is None:
        _leave_out_inherited(table)
    else:
        today = translate(read_recipe(recipe))
        table["env"] = today.get("env", [])
        table.setdefault("eval", {})["envs"] = today.get("eval", {}).get("envs", [])
        for key in (*_RULES, *_LIMITS):
            parent, _, name = key.rpartition(".")
            if name in (owner := today.get(parent, {}) if parent else today):
                table = merge(table, {parent: {name: owner[name]}} if parent else {name: owner[name]})
    # The new folder's advantages are the estimator's, so its config names neither of those hooks.
    args = load_config({key: value for key, value in table.items() if key not in EDITING_HOOKS}, flags)
    if not args.has_default_rollouts:
        raise UsageError(
            f"the rewards of {run} came from its rollout function, {args.rollout_function_path}, and only an "
            "environment's can be given again"
        )
    return args


def _leave_out_inherited(table: dict[str, Any]) -> None:
    """Held-out environments are stored whole. Less what they inherit, they follow `--env` flags as in a recipe."""

    def own_part(ours: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
        differing = ((key, value) for key, value in ours.items() if key not in base or base[key] != value)
        return {
            key: own_part(value, base[key]) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
            for key, value in differing
        }

    bases = {env_name(env): env for env in table.get("env", [])}
    envs = table.get("eval", {}).get("envs", [])
    for position, env in enumerate(envs):
        if base := bases.get(env_name(env)):
            envs[position] = own_part(env, base) | {"name": env_name(env), "select": env.get("select", {})}


def environment_for(args: Config, mode: Mode, name: str | None) -> EnvConfig:
    envs = (args.eval.envs or args.env) if mode == "eval" else args.env
    for env in envs:
        if env.name == name:
            return env
    raise UsageError(
        f"the run has {mode} rollouts of {name!r}, but the environments are {[env.name for env in envs]}: "
        f"give that name to the one that grades them, as with --env.name {name}"
    )


def check_no_secret_is_missing(env: EnvConfig, seats: Collection[str]) -> None:
    """Agents and boxes do not start, so only a secret elsewhere could reach a grader."""

    def redacted(value: object, key: str) -> Iterator[str]:
        if isinstance(value, dict):
            for name, item in value.items():
                yield from redacted(item, f"{key}.{name}")
        elif REDACTED in str(value):
            yield key

    for key in redacted({name: value for name, value in env.extras.items() if name not in seats}, "env"):
        raise UsageError(f"{key} is a secret, which the run did not store: give the recipe, or the flag --{key}")


def changed_settings(run: Path, step: int, args: Config) -> list[tuple[str, object, object]]:
    """Lists what differs from that step's config and bears on rewards. A key newer than the run does not."""
    stored = layout.read_config(run, step)
    before = as_stored(load_config({key: stored[key] for key in ("env", "eval", "trainer") if key in stored}))
    found = changes(
        merge(before, {key: stored[key] for key in (*_RULES, *EDITING_HOOKS) if key in stored}), as_stored(args)
    )
    bearing = tuple(f"{key}." for key in ("env", "eval.envs", *_RULES, *EDITING_HOOKS))
    return [change for change in found if f"{change[0]}.".startswith(bearing)]
