"""Reads a run folder. `docs/run-folder.md` describes the format."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.state import RolloutState

FORMAT_VERSION = 1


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


def check_format(run: Path) -> None:
    try:
        version = json.loads((run / "run.json").read_bytes())["format_version"]
    except (OSError, ValueError, KeyError):
        raise UsageError(f"{run} is not a run folder: it has no readable run.json") from None
    if version > FORMAT_VERSION:
        raise UsageError(f"{run} has format version {version}; upgrade agent-rl-harness to open it")


def parts(run: Path) -> list[Part]:
    """In the order that they were made."""
    check_format(run)
    names = (re.fullmatch(r"step-(\d+)-(train|eval)\.parquet", path.name) for path in run.glob("rollouts/*"))
    return sorted((Part(run, int(m[1]), m[2]) for m in names if m), key=lambda p: (p.step, p.mode == "eval"))


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    # What follows the last newline is empty, or is being written.
    return [json.loads(line) for line in (path.read_bytes() if path.exists() else b"").split(b"\n")[:-1]]


def read_config(run: Path) -> dict[str, Any]:
    return tomllib.loads((run / "config.toml").read_text(encoding="utf-8"))


def read_part(part: Part) -> Iterator[RolloutState]:
    from harness.store import parquet

    return parquet.read(part)


def read_rollouts(run_folder: str | os.PathLike[str]) -> Iterator[RolloutState]:
    """Every stored rollout, a step at a time. Steps beyond `keep_token_steps` lack branches and messages."""
    found = parts(Path(run_folder))
    return (sample for part in found for sample in read_part(part))
