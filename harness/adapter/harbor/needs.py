"""Says what a Harbor task needs of the host: variables, users, boxes and time."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.tasksets.harbor import HarborConfig, HarborData, HarborTask
from verifiers.v1.tasksets.harbor.taskset import verifier_box_data

from harness.adapter.harbor.loading import COMPOSE, FolderTask, parse_task
from harness.adapter.harbor.settings import read_settings
from harness.config.schema import EnvConfig
from harness.errors import TaskRefused

_TEMPLATE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}")


def resolve_variables(values: Mapping[str, str], env: EnvConfig) -> dict[str, str]:
    """Fills in `${NAME}` and `${NAME:-default}` as Harbor does, on a host that had only `sandbox.pass_env`."""
    resolved = dict(values)
    for key, value in values.items():
        if template := _TEMPLATE.fullmatch(value):
            name = template["name"]
            is_passed = name in env.sandbox.pass_env
            found = os.environ.get(name, template["default"]) if is_passed else template["default"]
            if found is None:
                remedy = "set it" if is_passed else "list it in env.sandbox.pass_env"
                raise TaskRefused(f"a task of {env.name!r} asks for the host's variable {name}: {remedy}")
            resolved[key] = found
    return resolved


def check_readable(task: vf.Task, taskset: vf.TasksetConfig) -> None:
    """Refuses a task that was loaded only so that it can be left out."""
    if isinstance(task, FolderTask) and isinstance(taskset, HarborConfig):
        try:
            parse_task(Path(task.data.task_dir), taskset)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise TaskRefused(f"the task {task.key} has a malformed task.toml: {faults}") from None
        except (ValueError, OSError) as error:
            raise TaskRefused(f"the task {task.key} cannot be played: {error}") from None


def check_variables(data: vf.TaskData, env: EnvConfig) -> None:
    if isinstance(data, HarborData):
        for values in (data.env, data.verifier_env, getattr(data.verifier, "env", None) or {}):
            resolve_variables(values, env)


def why_no_box(data: vf.TaskData, *, has_image: bool) -> str | None:
    if not isinstance(data, HarborData):
        return None
    settings = read_settings(data.task_dir)
    if Path(data.task_dir, "environment", COMPOSE).is_file():
        return "needs Docker Compose, and a box is one container"
    if not has_image and data.id and not Path(data.task_dir, "environment/Dockerfile").exists():
        return "has no docker_image and no environment/Dockerfile, and env.sandbox.image is not set"
    if not data.verifier and settings.verifier.reaches(settings.environment) not in ([], ["*"]):
        return "filters its verifier's network by host, and a box has all of it or none"
    return None


def users_of(data: vf.TaskData) -> list[str]:
    users = [data.agent_user]
    if isinstance(data, HarborData):
        verifier = read_settings(data.task_dir).verifier
        users += [verifier.user, *(hook.user for hook in verifier.collect)]
    return list(filter(None, users))


def boxes_of(task: vf.Task) -> list[tuple[vf.Task, float | None]]:
    """Returns a task that describes each of its boxes, with the seconds that its build may take."""
    if not (isinstance(task, HarborTask) and (task.data.image or task.data.verifier)):
        return [(task, None)]
    settings = read_settings(task.data.task_dir)
    boxes: list[tuple[vf.Task, float | None]] = [(task, settings.environment.build_timeout_sec)]
    if task.data.verifier:
        environment = settings.verifier.environment or settings.environment
        boxes.append((HarborTask(verifier_box_data(task.data)), environment.build_timeout_sec))
    return boxes


def verifier_timeout(data: object, trace: vf.Trace, env: EnvConfig) -> float | None:
    """Verifiers drops a task's limits by default, as an agent's depends on the engine. A verifier's does not."""
    taskset = env.extras["taskset"]
    if not isinstance(data, HarborData) or "ignore_timeouts" in taskset or trace.agent.config.timeout.scoring:
        return None
    return read_settings(data.task_dir).verifier.timeout_sec * float(taskset.get("timeout_multiplier", 1))
