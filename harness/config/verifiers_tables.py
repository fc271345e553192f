"""The schemas of the tables that Verifiers owns. Importing this loads Verifiers; asking it loads the environment."""

import contextlib
import importlib.util
import re
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.utils.loaders import judge_config_type

from harness.config.inline import install_plugins
from harness.config.keys import Schema, validate
from harness.config.schema import ClientConfig
from harness.errors import UsageError
from harness.runtime.seeds import TaskRandomness

OUR_AGENTS = ("chat", "shell", "function", "command")
"""The ids in a seat's `harness` table that are the loops' to read, and not Verifiers'."""

_OLDER_API = re.compile(rb"\b(load_environment|(SingleTurn|MultiTurn|Tool|StatefulTool)Env)\b")


def env_schema(table: dict[str, Any], seed: int) -> type[vf.EnvConfig]:
    install_plugins(table)
    with TaskRandomness(seed):  # This imports the environment, whose module may shuffle its data there and then.
        taskset = table["taskset"]["id"]
        try:
            vf.taskset_config_type(taskset)
        except Exception:
            _refuse_the_older_api(taskset)
            raise
        return vf.env_config_type(taskset, table.get("id", ""))


def _refuse_the_older_api(taskset: str) -> None:
    """Goes by the source, as such a package fails in many ways, and often before it has defined anything."""
    module = taskset.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()
    spec = importlib.util.find_spec(module) if module.isidentifier() else None
    source = Path(spec.origin).read_bytes() if spec and spec.origin and spec.origin.endswith(".py") else b""
    if _OLDER_API.search(source) and b"Taskset" not in source:
        raise UsageError(
            f"the environment {taskset!r} is written for the older Verifiers API (load_environment, SingleTurnEnv, "
            "Rubric), which Verifiers 0.4 no longer has; see the porting table in docs/reference/environments.md"
        ) from None


def narrow(schema: Schema, table: dict[str, Any]) -> Schema:
    """A taskset's, an agent's or a judge's table has the keys of the plugin that its `id` names."""
    plugin = table.get("id", "")
    with contextlib.suppress(Exception):  # Validation says what is wrong with the id.
        if issubclass(schema, vf.TasksetConfig):
            return vf.taskset_config_type(plugin)
        if issubclass(schema, vf.HarnessConfig) and plugin not in OUR_AGENTS:
            return vf.harness_config_type(plugin or "bash")
        if issubclass(schema, vf.JudgeConfig) and plugin:
            return judge_config_type(plugin)
    return schema


def check_client(client: ClientConfig) -> vf.BaseClientConfig:
    """`[client]`, as Verifiers takes it. Without a `base_url` it is never used, so it may be of either kind."""
    table = client.model_dump(exclude_none=True)
    unused_train_client = client.base_url is None and table.get("type") == "train"
    return validate(vf.TrainClientConfig if unused_train_client else vf.EvalClientConfig, table, "client.")
