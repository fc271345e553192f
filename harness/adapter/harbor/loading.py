"""Loads Verifiers' `harbor` taskset. It takes a plain folder too, and a task that has only a Dockerfile."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.tasksets.harbor import HarborConfig, HarborData, HarborTask
from verifiers.v1.tasksets.harbor import taskset as stock

from harness.adapter.harbor.settings import Environment, TaskSettings, read_settings
from harness.config.schema import DOCKERFILE
from harness.errors import UsageError

COMPOSE = "docker-compose.yaml"
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*", re.I)


class FolderTask(HarborTask):
    """This task is known by its folder's place in the set, which stays as the set moves or grows."""

    @property
    def key(self) -> str:
        return self.data.id or self.hash


def load_tasks(config: HarborConfig) -> Iterator[HarborTask]:
    root = _folder_of(config)
    folders = [folder for folder in _task_folders(root, ()) if config.tasks is None or folder.name in config.tasks]
    if not folders:
        raise UsageError(f"{root} holds no Harbor task, which is a folder with a task.toml")
    for idx, folder in enumerate(folders):
        known = {"idx": idx, "id": str(folder.relative_to(root).as_posix()), "task_dir": str(folder)}
        try:
            data = parse_task(folder, config)
        except (ValueError, OSError):  # It is refused by name if it is not left out.
            data = HarborData(name=folder.name, prompt=f"The task {folder.name} cannot be read.")
        yield FolderTask(data.model_copy(update=known), config.task)


def _task_folders(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Links are followed, as they make subsets. What is inside a task is no task."""
    if os.path.lexists(folder / "task.toml"):
        yield folder
    elif (real := folder.resolve()) not in above:
        for child in sorted(filter(Path.is_dir, folder.iterdir())):
            yield from _task_folders(child, (*above, real))


def _folder_of(config: HarborConfig) -> Path:
    folder = Path(config.dataset).expanduser()
    if config.repo or config.registry_path or config.registry_url:
        return stock.dataset_dir(config)
    if folder.is_dir():
        return folder.resolve()
    if config.dataset.startswith((".", "/", "~")):
        raise UsageError(f"env.taskset.dataset: {folder} is not a folder")
    return stock.dataset_dir(config)


def parse_task(folder: Path, config: HarborConfig) -> HarborData:
    """Raises `ValueError` or `OSError` for a task that cannot be played anywhere."""
    settings = read_settings(folder)
    environment = settings.environment
    _check(folder, settings)
    image = environment.docker_image or _built(folder / "environment", config)
    if not image and config.require_image and not (folder / "environment" / COMPOSE).exists():
        raise ValueError("it has no image, and taskset.require_image is set")
    package = settings.task
    tags = settings.metadata.get("tags")
    files = {path.name for path in (folder / "environment").glob("*")}
    data = HarborData(
        name=package.name if package else folder.name,
        prompt=_CANARY.sub("", (folder / "instruction.md").read_text(encoding="utf-8-sig")).strip(),
        **package.model_dump(exclude={"name"}) if package else {},
        **{key: str(settings.metadata[key]) for key in ("difficulty", "category") if key in settings.metadata},
        tags=list(map(str, tags)) if isinstance(tags, list) else [],
        image=image,
        workdir=environment.workdir,
        agent_user=settings.agent.user,
        network_allow=settings.agent.reaches(environment),
        timeout=vf.TaskTimeout() if config.ignore_timeouts else _timeouts(settings, config.timeout_multiplier),
        resources=stock.task_resources(environment, config.resource_multiplier),
        upload_environment=bool(environment.docker_image and files and not files & {"Dockerfile", COMPOSE}),
        skills=[{"runtime": environment.skills_dir}] if environment.skills_dir else [],
        **environment.model_dump(include={"env", "healthcheck", "mcp_servers"}),
        artifact_max_bytes=config.artifact_max_bytes,
        artifacts=[{**each.model_dump(exclude_none=True), "required": False} for each in settings.artifacts],
        collect=[hook.model_dump(exclude={"user"}) for hook in settings.verifier.collect],
        verifier_env=settings.verifier.env,
        **_own_box(folder, settings, config) if settings.verifier.is_separate else {},
    )
    if not (data.verifier_image or (folder / "tests/test.sh").is_file()):
        raise ValueError("it has no tests/test.sh")
    return data


def _check(folder: Path, settings: TaskSettings) -> None:
    if settings.steps:
        raise ValueError("it has several steps")
    for environment in filter(None, (settings.environment, settings.verifier.environment)):
        if environment.os != "linux" or environment.tpu:
            raise ValueError(f"it needs {'a TPU' if environment.tpu else environment.os}")
    for name in ("instruction.md", "environment", "tests", "solution"):
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"its {name} is a link that leads out of it")


def _built(context: Path, config: HarborConfig) -> str | None:
    """Docker Compose builds a task that has its file."""
    is_ours = os.path.lexists(context / "Dockerfile") and not (context / COMPOSE).exists()
    return f"{DOCKERFILE}{context}" if is_ours and not config.ignore_dockerfile else None


def _timeouts(settings: TaskSettings, multiplier: float) -> vf.TaskTimeout:
    agent = settings.agent.timeout_sec
    return vf.TaskTimeout(agent=agent and agent * multiplier, scoring=settings.verifier.timeout_sec * multiplier)


def _own_box(folder: Path, settings: TaskSettings, config: HarborConfig) -> dict[str, Any]:
    """Returns the fields of a task whose verifier has a container of its own."""
    if config.ignore_separate_verifier:
        return {}
    if (folder / "tests" / COMPOSE).exists() and not config.ignore_dockerfile:
        raise ValueError("its verifier needs Docker Compose")
    declared: Environment | None = settings.verifier.environment
    environment = declared or settings.environment
    verifier = stock.VerifierConfig(
        resources=stock.task_resources(declared, config.resource_multiplier) if declared else vf.TaskResources(),
        workdir=declared.workdir if declared else None,
        **environment.model_dump(include={"env", "healthcheck"}),
        fresh_copy=not declared,
        network_allow=settings.verifier.reaches(environment),
    )
    image = (declared and declared.docker_image) or _built(folder / "tests", config)
    return {"verifier": verifier, "verifier_image": image}
