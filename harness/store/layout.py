"""Where a run folder keeps what, and how its small files are read."""

import json
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.runtime.error_text import describe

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

    @property
    def position(self) -> Path:
        """Where the batch source stood after a training step, for a fork from a step that has no checkpoint."""
        return self.run / "rollouts" / "positions" / f"{self.summary.stem}.json"

    @property
    def files(self) -> tuple[Path, ...]:
        """The summary comes first, as it is what makes the part exist. The others go with `keep_token_steps`."""
        return self.summary, self.tokens, self.images, self.position


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    path: Path

    def position(self) -> dict[str, Any]:
        """Returns where the batch source stood."""
        return read_json(self.path / POSITION_FILE, self.way_around)

    @property
    def is_resumable(self) -> bool:
        """A user may trim an old one down to its model."""
        return (self.path / POSITION_FILE).exists() and (self.path / "trainer").is_dir()

    @property
    def way_around(self) -> str:
        """This says how to go on if the checkpoint is damaged."""
        return (
            f"move {self.path.name} out of its folder. Then --resume goes on from the checkpoint before it, "
            f"and --resume-from {self.path.parent.parent}:{self.step} rebuilds it from the stored rollouts"
        )


def damaged(path: Path, cause: object, way_on: str) -> UsageError:
    cause = describe(cause)[:160] if isinstance(cause, BaseException) else cause
    return UsageError(f"{path} is damaged ({cause}): restore it from a copy, or {way_on}")


def read_json(path: Path, way_on: str) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise damaged(path, error, way_on) from None


def run_and_step(name: str | Path) -> tuple[Path, int | None]:
    """Reads `RUN`, `RUN:STEP` or `RUN/checkpoints/step-STEP`."""
    named = re.fullmatch(r"(.+):(\d+)|(.*/|)checkpoints/step-(\d+)/*", str(name))
    if not named or is_a_run(Path(name)):
        return Path(name), None
    return Path(named[1] or named[3]), int(named[2] or named[4])


def is_a_run(path: Path) -> bool:
    return (path / "run.json").exists()


@dataclass(frozen=True)
class Parent:
    """A fork goes on from this step of this run, whose folder may since have been moved or removed."""

    run: Path
    step: int
    figures: dict[str, Any] = field(default_factory=dict, compare=False)
    """That step's metrics. Their times tell it from any step that has since taken its place."""


def parent_of(run: Path) -> Parent | None:
    parent = read_description(run).get("parent")
    if not parent:
        return None
    return Parent((run.resolve() / parent["run"]).resolve(), parent["step"], parent.get("figures", {}))


def figures_of(run: Path, step: int) -> dict[str, Any]:
    """Returns what training logged for a step that the run made, or left its parent at. It parses no other line."""
    if (parent := parent_of(run)) and parent.step == step:
        return parent.figures
    with suppress(OSError, ValueError):
        stored = b"\n" + (run / "metrics.jsonl").read_bytes()
        start = stored.index(b'\n{"step": %d,' % step) + 1
        line = json.loads(stored[start : stored.index(b"\n", start)])
        return (
            {name: value for name, value in line.items() if not name.startswith(("eval/", "time/eval"))} if step else {}
        )
    return {}


def read_description(run: Path) -> dict[str, Any]:
    """`run.json`. It refuses what is no run folder, or is of a later format."""
    if not is_a_run(run):
        raise UsageError(f"{run} is not a run folder: it has no readable run.json")
    way_on = f'write {{"format_version": {FORMAT_VERSION}}} into it'
    description = read_json(run / "run.json", way_on)
    if not isinstance(version := description.get("format_version"), int):
        raise damaged(run / "run.json", "it has no format_version", way_on)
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


def is_an_eval(run: Path) -> bool:
    """Says whether `harness eval` played its rollouts. A training run, or its regrade, may hold only an eval too."""
    description = read_description(run)
    if "command" not in description:  # Format 1 does not record it.
        return parts(run) == [Part(run, 0, "eval")]
    return description["command"] == "eval" or description.get("regraded", {}).get("is_eval", False)


def evals_under(run: Path) -> list[Path]:
    """Lists, oldest first, the evals that were given a folder which held a run already."""
    return sorted(path.parent for path in run.glob("evals/*/run.json"))


def check_is_the_only_eval(run: Path, its_own: str) -> None:
    """A second eval into one `output_dir` goes under the first, so that the folder's name alone could mean either."""
    if (later := evals_under(run)) and is_an_eval(run):
        raise UsageError(f"{run} holds several evals: give {later[-1]} for the latest, or {its_own} for the first")


def journals(run: Path) -> list[Path]:
    """Lists, oldest first, the files in which an eval keeps its rollouts for as long as it has some to play."""
    return sorted(run.glob("rollouts/journal/*.arrows"))


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    # What follows the last newline is empty, or is being written.
    lines = (path.read_bytes() if path.exists() else b"").split(b"\n")[:-1]
    return [metrics_line(path, number, line) for number, line in enumerate(lines, 1)]


def metrics_line(path: Path, number: int, text: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(line := json.loads(text.decode()), dict) and isinstance(line.get("step"), int):
            return line
    raise damaged(path, f"line {number} is no step's figures", "delete that line, and with it that step's figures")


def earlier_configs(run: Path) -> dict[int, Path]:
    """Returns the configs that resumes have replaced, in order, each by the last step that was trained with it."""
    names = ((re.fullmatch(r"until-step-(\d+)\.toml", path.name), path) for path in run.glob("configs/*"))
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def config_file(run: Path, step: int | None = None) -> Path:
    """Returns the one that `step` was trained with, or the latest."""
    earlier = earlier_configs(run).items() if step is not None else ()
    return next((path for until, path in earlier if until >= (step or 0)), run / "config.toml")


def read_config(run: Path, step: int | None = None) -> dict[str, Any]:
    path = config_file(run, step)
    way_on = "copy in the config.toml of a run that was started by the same command"
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise damaged(path, error, way_on) from None
    if lacking := [key for key in ("model", "trainer", "eval") if key not in config]:
        raise damaged(path, f"it lacks {lacking[0]}", way_on)
    return config
