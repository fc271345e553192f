"""A run as the pages see it: a fork with its ancestors' steps. It may be live, and only what changed is read again."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from tokenizers import Tokenizer

from harness.errors import UsageError
from harness.jobs.compare.stored_eval import StoredEval
from harness.runtime.error_text import describe
from harness.runtime.redaction import redact
from harness.state import Metrics
from harness.store import layout
from harness.store.files import PARTIAL
from harness.store.lineage import Lineage, lineage_of
from harness.store.liveness import is_running
from harness.view.index import Index, RolloutTable, stamp_of
from harness.view.query import BadRequest

T = TypeVar("T")

_WATCHED = ("rollouts", "metrics.jsonl", "config.toml", "run.json")


def _watched(name: str, read: Callable[[Path], T]) -> Callable[[Path], T]:
    """Returns a reader of a folder's file `name`, which keeps its result until the file changes."""
    known: dict[Path, tuple[tuple[int, ...], T]] = {}

    def reader(folder: Path) -> T:
        stamp = stamp_of(folder / name)
        if folder not in known or known[folder][0] != stamp:
            try:
                known[folder] = stamp, read(folder)
            except UsageError:
                raise
            except Exception as error:  # The tokenizers library raises no narrower kind.
                raise UsageError(f"cannot read {folder / name}: {describe(error)}") from None
        return known[folder][1]

    return reader


config_of = _watched("config.toml", lambda folder: redact(layout.read_config(folder)))
metrics_of = _watched("metrics.jsonl", layout.read_metrics)
description_of = _watched("run.json", layout.read_description)
tokenizer_of = _watched("tokenizer.json", lambda folder: Tokenizer.from_file(str(folder / "tokenizer.json")))


def is_given(part: layout.Part) -> bool:
    """Says whether these are the examples of `harness sft`, which the model did not sample."""
    return part.mode == "train" and _is_sft(part.run)


def _is_sft(folder: Path) -> bool:
    return "data" in config_of(folder).get("sft", {})


class Run:
    """This is one of the runs that the viewer was started with."""

    def __init__(self, path: Path, name: str, number: int) -> None:
        self.path = path
        self.name = name
        self.number = number
        self._index = Index()
        self._metrics = functools.lru_cache(maxsize=1)(lambda lineage, stamp: lineage.metrics(metrics_of))

    def lineage(self) -> Lineage:
        """An ancestor with a damaged file is lost, so that it hides none of this run's own steps."""
        lineage = lineage_of(self.path)
        for number, ancestor in enumerate(lineage.ancestors):
            if why_unreadable(ancestor.run):
                return Lineage(self.path, lineage.ancestors[:number], ancestor)
        return lineage

    def config(self) -> dict[str, Any]:
        return config_of(self.path)

    def metrics(self) -> dict[int, Metrics]:
        lineage = self.lineage()
        return self._metrics(lineage, tuple(stamp_of(folder / "metrics.jsonl") for folder in lineage.folders))

    def table(self) -> RolloutTable:
        return self._index.table(self.lineage())

    def part(self, step: int, mode: str) -> layout.Part:
        """It may lie in an ancestor's folder."""
        if part := self.table().parts.get((step, mode)):
            return part
        raise BadRequest(404, f"{self.name} has no {'eval' if mode == 'eval' else 'training rollouts'} at step {step}.")

    def eval_at(self, step: int) -> StoredEval:
        return StoredEval(self.part(step, "eval"), metrics_of)

    def stamp(self) -> str:
        """It changes when a page may have."""
        stamps = [stamp_of(folder / name) for folder in self.lineage().folders for name in _WATCHED]
        return repr([stamps, is_running(self.path)])

    @property
    def last_step(self) -> int:
        return max(self.metrics(), default=0)

    @property
    def is_sft(self) -> bool:
        return _is_sft(self.path)

    @property
    def is_eval(self) -> bool:
        return layout.is_an_eval(self.path)

    @property
    def eval_steps(self) -> list[int]:
        return self.table().eval_steps

    @property
    def state(self) -> Literal["running", "finished", "stopped"] | None:
        """It is None if the run is unfinished, and the file system cannot say whether a job has it."""
        if running := is_running(self.path):
            return "running"
        if self.is_eval:
            is_done = bool(self.eval_steps)
        else:  # What `harness regrade` writes has no further steps to come.
            is_done = self.last_step >= self.config()["steps"] or description_of(self.path).get("command") == "regrade"
            is_done &= not any(self.path.glob(f"checkpoints/{PARTIAL}*"))  # It was killed as it saved.
        return "finished" if is_done else None if running is None else "stopped"

    @property
    def last_written(self) -> str:
        seconds = max(stamp_of(self.path / name)[0] for name in _WATCHED) / 1e9
        return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def why_unreadable(folder: Path) -> str | None:
    try:
        for read in (description_of, config_of, metrics_of):
            read(folder)
    except UsageError as error:
        return str(error)
    return None


def open_runs(paths: Sequence[Path]) -> list[Run]:
    """Each is named by as much of the end of its path as tells them all apart."""
    folders = list(dict.fromkeys(path.resolve() for path in paths))
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    runs = [Run(folder, str(Path(*folder.parts[-depth:])), number) for number, folder in enumerate(folders)]
    for run in runs:
        if reason := why_unreadable(run.path):
            raise UsageError(reason)
        run.table()
    return runs
