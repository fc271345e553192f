"""Reads a task's `task.toml` as Harbor 0.24 does, which ignores keys that it does not know.

Harbor's own package needs Python 3.12. `e2e/cpu/test_harbor.py` holds these models against it, field by field.
"""

import functools
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}
_Amount = Annotated[int, Field(ge=0, lt=2**31)] | None
User = Annotated[str, BeforeValidator(str)] | None


class Network(BaseModel):
    """This is a table that may say what its phase can reach."""

    network_mode: Literal["no-network", "public", "allowlist"] | None = None
    allowed_hosts: list[str] = []

    @model_validator(mode="after")
    def _lists_hosts_only_for_an_allowlist(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError("allowed_hosts needs network_mode = 'allowlist'")
        return self

    def reaches(self, environment: "Environment") -> list[str]:
        """Returns the hosts that this phase may reach in `environment`, or `["*"]` for all."""
        table = self if self.network_mode else environment
        if table.network_mode is None:
            return [] if environment.allow_internet is False else ["*"]
        return ["*"] if table.network_mode == "public" else table.allowed_hosts


class Healthcheck(BaseModel):
    """The task's environment is ready once this command passes."""

    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class McpServer(BaseModel):
    """This is a tool server that the task brings."""

    name: str
    transport: Annotated[
        Literal["stdio", "sse", "streamable-http"],
        BeforeValidator(lambda t: "streamable-http" if t == "http" else t),
    ] = "sse"
    url: str | None = None
    command: str | None = None
    args: list[str] = []


class Environment(Network):
    """This describes a container."""

    build_timeout_sec: float = 600
    docker_image: str | None = None
    os: Annotated[str, BeforeValidator(lambda name: str(name).lower())] = "linux"
    cpus: _Amount = None
    memory_mb: _Amount = None
    storage_mb: _Amount = None
    gpus: int | None = None
    gpu_types: list[str] | None = None
    tpu: dict[str, Any] | None = None
    mcp_servers: list[McpServer] = []
    env: dict[str, str] = {}
    skills_dir: str | None = None
    healthcheck: Healthcheck | None = None
    workdir: str | None = None
    allow_internet: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_sizes_with_units(cls, table: Any) -> Any:
        for name in ("memory", "storage") if isinstance(table, dict) else ():
            if isinstance(size := table.get(name), str):
                if not (found := re.fullmatch(r"\s*([\d.]{1,20})\s*([KMG])\s*", size.upper())):
                    raise ValueError(f"{name} = {size!r} is no number with K, M or G")
                table = {f"{name}_mb": int(float(found[1]) * _MEGABYTES[found[2]])} | table
        return table


class Agent(Network):
    """This is the agent's phase."""

    timeout_sec: float | None = None
    user: User = None


class CollectHook(BaseModel):
    """This command runs when the agent has ended."""

    command: str
    service: str = "main"
    timeout_sec: float = 60
    user: User = None


class Verifier(Network):
    """This is the grader's phase."""

    timeout_sec: float = 600
    env: dict[str, str] = {}
    user: User = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: list[CollectHook] = []

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class Solution(BaseModel):
    """This is the reference solution's phase."""

    env: dict[str, str] = {}


class Artifact(BaseModel):
    """This path goes to a separate verifier."""

    source: str
    exclude: list[str] = []
    service: str | None = None


class Package(BaseModel):
    """This names the task."""

    name: str
    description: str = ""
    authors: list[dict[str, str]] = []
    keywords: list[str] = []


class TaskSettings(BaseModel):
    """This is all of `task.toml` that can change a score or is shown."""

    task: Package | None = None
    metadata: dict[str, Any] = {}
    environment: Environment = Field(default_factory=Environment)
    agent: Agent = Field(default_factory=Agent)
    verifier: Verifier = Field(default_factory=Verifier)
    solution: Solution = Field(default_factory=Solution)
    artifacts: list[Annotated[Artifact, BeforeValidator(lambda a: {"source": a} if isinstance(a, str) else a)]] = []
    steps: list[Any] | None = None


def read_settings(task_dir: str | Path) -> TaskSettings:
    """A task that a program has made up may have no such file. A malformed one raises `ValueError`."""
    path = Path(task_dir, "task.toml")
    return _parse(path.read_text(encoding="utf-8-sig") if task_dir and path.is_file() else "")


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> TaskSettings:
    return TaskSettings.model_validate(tomllib.loads(text))
