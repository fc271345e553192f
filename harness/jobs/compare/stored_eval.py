"""Finds a finished eval in a run folder, and reads it with the settings that it was counted by."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.config.load import merge
from harness.config.schema import EnvConfig
from harness.errors import UsageError
from harness.state import Metrics, RolloutState
from harness.store import layout, parquet
from harness.store.columns import read_columns
from harness.store.folder import with_defaults
from harness.store.lineage import lineage_of
from harness.store.liveness import is_running

PLAYED_WITH = (
    *("seed", "dtype", "float32_logits", "reward_key", "rollout_function_path", "custom"),
    *("renderer", "vision", "rope_scaling"),
)
"""These keys bear on an eval's rollouts as they stand, so a comparison lists a change, and a resume refuses one."""
_SETTINGS = ("model", *PLAYED_WITH, "pass_threshold", "rollout_timeout_s", "client")
"""A resume may change the further ones. `StoredEval.settings` resolves the others that bear on the result."""


@dataclass(frozen=True)
class StoredEval:
    """This is one finished eval, of `harness eval` or within a training run."""

    part: layout.Part
    read_metrics: Callable[[Path], list[Metrics]] = layout.read_metrics
    """The viewer has a long run's lines in memory already."""

    @cached_property
    def config(self) -> dict[str, Any]:
        return with_defaults(layout.read_config(self.part.run, self.part.step))

    @cached_property
    def samples(self) -> list[RolloutState]:
        return parquet.read_summary(self.part)

    @cached_property
    def by_env(self) -> dict[str, list[RolloutState]]:
        found: dict[str, list[RolloutState]] = {}
        for sample in self.samples:
            found.setdefault(str(sample.env), []).append(sample)
        return found

    @cached_property
    def logged(self) -> Metrics:
        return next((line for line in self.read_metrics(self.part.run) if line["step"] == self.part.step), {})

    @property
    def threshold(self) -> float:
        return self.config["pass_threshold"]

    @cached_property
    def group_size(self) -> int:
        """It is the largest k that the eval logged, as a resume may have changed the setting since."""
        names = (name.rpartition("/pass@") for name in self.logged)
        ks = [int(k) for scope, _, k in names if scope.removeprefix("eval/") in self.by_env and k.isdecimal()]
        return max(ks, default=self.config["eval"].get("n_samples") or self.config["n_samples_per_prompt"])

    @cached_property
    def task_data(self) -> dict[int | None, dict[str, Any]]:
        """Has each group's, less its place in the taskset. Format 1 has none, nor has a step without its tokens."""
        column = read_columns(self.part.tokens, ["task_data"]).get("task_data", [])
        cells = {sample.group_index: cell for sample, cell in zip(self.samples, column, strict=False)}
        loaded = {group: json.loads(cell.as_py()) for group, cell in cells.items()}
        return {group: {k: v for k, v in data.items() if k != "idx"} for group, data in loaded.items() if data}

    def settings(self, env: str) -> dict[str, Any]:
        """Returns what held for this environment's rollouts, whichever table it came from."""
        config = self.config
        table = next((each for each in config["eval"]["envs"] or config["env"] if each["name"] == env), None)
        return {key: config.get(key) for key in _SETTINGS} | {
            "sampling": config["sampling"] | config["eval"]["sampling"],
            "engine": {key: config["engine"].get(key) for key in ("type", "args", "context_length")},
            "eval": {"n_samples": self.group_size, "n_tasks": config["eval"].get("n_tasks")},
            "env": _env_settings(table) if table else {},
        }


def _env_settings(table: dict[str, Any]) -> dict[str, Any]:
    defaults = EnvConfig.model_construct().model_dump(mode="json", exclude_none=True)
    # Only training tells "fail" from an unset `on_agent_crash` or `on_grader_error`.
    settings = {key: value for key, value in merge(defaults, table).items() if (key[:3], value) != ("on_", "fail")}
    return {key: value for key, value in settings.items() if key not in ("name", "weight")}


def find_eval(name: str) -> StoredEval:
    """Takes `RUN` for its last eval, or `RUN:STEP` or `RUN/checkpoints/step-STEP` for that step's."""
    run, step = layout.run_and_step(name)
    evals = {part.step: part for part in lineage_of(run).parts() if part.mode == "eval"}
    if step is None:  # An ancestor's eval is of other weights than those that the fork's name stands for.
        layout.check_is_the_only_eval(run, f"{run}:0")
        step = max((part.step for part in evals.values() if part.run == run), default=None)
    if step is not None and step in evals:
        return StoredEval(evals[step])
    raise UsageError(_why_no_eval(run, step, list(evals)))


def _why_no_eval(run: Path, step: int | None, steps: list[int]) -> str:
    if not steps and layout.read_description(run).get("command") == "eval":
        if is_running(run):
            return f"the eval in {run} is still running: compare it when it has ended"
        return f"the eval in {run} was interrupted: finish it by its command, with --resume --output-dir {run}"
    ways = [f"name one of its evaluated steps, as in {run}:{steps[-1]}; they are {str(steps)[1:-1]}"] if steps else []
    if folders := layout.evals_under(run):
        ways.append(f"name an eval's own folder, such as {folders[-1]}")
    for checkpoint in [each for each in layout.checkpoints(run) if step in (None, each.step)][-1:]:
        ways.append(f"make one with `harness eval RECIPE --model {run}/checkpoints/step-{checkpoint.step}`")
    lacks = "no eval of its own" if step is None else f"no eval of step {step}"
    return f"{run} has {lacks}: {'; or '.join(ways or ['make one with `harness eval RECIPE`'])}"
