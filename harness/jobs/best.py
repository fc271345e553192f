"""Follows the metric that `keep_best` names."""

import difflib
from pathlib import Path

from harness.errors import UsageError
from harness.state import Metrics
from harness.store import layout
from harness.store.layout import Checkpoint


class Best:
    """This knows the metric's value at each step, and so which checkpoint is the best."""

    def __init__(self, metric: str, run: Path) -> None:
        self.values: dict[int, float] = {}
        self._metric = metric
        self.is_of_evals = metric.startswith("eval/")
        self._others: list[str] = []
        """The names in a line that should have had it."""
        parent = layout.parent_of(run)
        for line in (*([parent.figures] if parent else ()), *layout.read_metrics(run)):
            if metric in line:
                self.note(line)

    def note(self, line: Metrics) -> None:
        if self._metric in line:
            self.values[int(line["step"])] = line[self._metric]
        elif self.is_of_evals:
            if "time/eval" in line and all(line[name] < 1 for name in line if name.endswith("/failed_rate")):
                self._others = list(line)
        elif line.get("train/skipped") == 0:
            self._others = list(line)

    def check(self) -> None:
        if self._others and not self.values:
            similar = ", ".join(difflib.get_close_matches(self._metric, self._others, cutoff=0))
            raise UsageError(f"keep_best: the run has no metric {self._metric!r}; the nearest are {similar}")

    def among(self, checkpoints: list[Checkpoint]) -> Checkpoint | None:
        """Of equals, the earliest is the best."""
        measured = (each for each in checkpoints if each.step in self.values)
        return max(measured, key=lambda each: self.values[each.step], default=None)


def earlier_bests(run: Path, metric: str | None) -> set[int]:
    """Returns the steps that were kept for another metric, before a resume changed or dropped `keep_best`."""
    found = set()
    for until in layout.earlier_configs(run):
        if (earlier := layout.read_config(run, until).get("keep_best")) not in (None, metric):
            best = Best(earlier, run).among([each for each in layout.checkpoints(run) if each.step <= until])
            found |= {best.step} if best else set()
    return found
