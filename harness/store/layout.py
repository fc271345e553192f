"""Where a run folder keeps what, and how its small files are read."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UsageError

FORMAT_VERSION = 3
POSITION_FILE = "run_state.json"
EVAL_KEY = "eval"
"""A position has this key if its step is evaluated, with the numbers that were set aside for that."""


@dataclass(frozen=True)
class Part:
    """The rollouts that one step trained on, or those that it evaluated."""

    run: Path
    step: int
    mode: str

    @property
    def summary(self) -> Path:
        return self.run / "rollouts" / f"step-{self.step:06d}-{self.mode}.parquet"

    @property
    def tokens(self) -> Path:
        return self.run / "rollouts" / "tokens" / self.summary.name

    @property
    def images(self) -> Path:
        return self.run / "rollouts" / "images" / self.summary.name


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    path: Path

    def position(self) -> dict[str, Any]:
        """The batch source's."""
        return json.loads((self.path / POSITION_FILE).read_bytes())


@dataclass(frozen=True)
class Parent:
    """A fork goes on from this step of this run, whose folder may since have been moved or removed."""

    run: Path
    step: int


def parent_of(run: Path) -> Parent | None:
    parent = read_description(run).get("parent")
    return Parent((run.resolve() / parent["run"]).resolve(), parent["step"]) if parent else None


def read_description(run: Path) -> dict[str, Any]:
    """`run.json`. It refuses what is no run folder, or is of a later format."""
    try:
        description = json.loads((run / "run.json").read_bytes())
        version = description["format_version"]
    except (OSError, ValueError, KeyError):
        raise UsageError(f"{run} is not a run folder: it has no readable run.json") from None
    if version > FORMAT_VERSION:
        raise UsageError(f"{run} has format version {version}; upgrade agent-rl-harness to open it")
    return description


def parts(run: Path) -> list[Part]:
    """Lists them in the order that they were made."""
    read_description(run)
    names = (re.fullmatch(r"step-(\d+)-(train|eval)\.parquet", path.name) for path in run.glob("rollouts/*"))
    found = (Part(run, int(name[1]), name[2]) for name in names if name)
    return sorted(found, key=lambda part: (part.step, part.mode == "eval"))


def checkpoints(run: Path) -> list[Checkpoint]:
    """Lists the oldest first. Their paths are absolute, for ranks on other nodes."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in run.glob("checkpoints/*"))
    return sorted(Checkpoint(int(name[1]), run.absolute() / "checkpoints" / name[0]) for name in names if name)


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    # What follows the last newline is empty, or is being written.
    return [json.loads(line) for line in (path.read_bytes() if path.exists() else b"").split(b"\n")[:-1]]


def read_config(run: Path) -> dict[str, Any]:
    return tomllib.loads((run / "config.toml").read_text(encoding="utf-8"))
