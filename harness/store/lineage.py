"""A fork's history: its own steps, and those of each ancestor up to where the next one left it."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import UsageError
from harness.state import Metrics
from harness.store import layout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineage:
    """A lineage lists the folders that hold one run's history."""

    run: Path
    ancestors: tuple[layout.Parent, ...] = ()
    """The nearest comes first. Each has the last of its steps that belongs to this history."""
    lost: layout.Parent | None = None
    """The next ancestor, if it cannot be opened."""

    @property
    def folders(self) -> list[Path]:
        return [self.run, *(each.run for each in self.ancestors)]

    def parts(self) -> list[layout.Part]:
        """Lists them in order. Where a fork and its parent both evaluated a step, the fork's eval counts."""
        inherited = (part for each in self.ancestors[::-1] for part in layout.parts(each.run) if part.step <= each.step)
        found = {(part.step, part.mode == "eval"): part for part in (*inherited, *layout.parts(self.run))}
        return [found[key] for key in sorted(found)]

    def checkpoints(self) -> list[layout.Checkpoint]:
        """Lists those of this history, the run's own last."""
        found = (each for one in self.ancestors[::-1] for each in layout.checkpoints(one.run) if each.step <= one.step)
        return [*found, *layout.checkpoints(self.run)]

    def metrics(self, read: Callable[[Path], Iterable[Metrics]]) -> dict[int, Metrics]:
        """Returns each step's line, of which `read` gives one folder's."""
        inherited = (line for each in self.ancestors[::-1] for line in read(each.run) if line["step"] <= each.step)
        lines: dict[int, Metrics] = {}
        for line in (*inherited, *read(self.run)):
            step = int(line["step"])
            earlier = lines.get(step, {})
            if "time/eval" in line:
                earlier = {name: value for name, value in earlier.items() if not name.startswith("eval/")}
            lines[step] = earlier | line
        return dict(sorted(lines.items()))


def lineage_of(run: Path) -> Lineage:
    ancestors: list[layout.Parent] = []
    seen = {run.resolve()}
    parent = layout.parent_of(run)
    while parent:
        found = _where_it_is_now(parent)
        # A fork may leave its parent at a step that the parent had inherited itself.
        parent = layout.Parent(found or parent.run, min(each.step for each in (parent, *ancestors)))
        if not found:
            break
        if parent.run in seen:  # Folders were renamed.
            break
        try:
            grandparent = layout.parent_of(parent.run)
        except UsageError:
            break
        seen.add(parent.run)
        ancestors.append(parent)
        parent = grandparent
    return Lineage(run, tuple(ancestors), parent)


def _where_it_is_now(parent: layout.Parent) -> Path | None:
    """A resume may have set the parent's step aside, and another run may have taken its folder."""
    for folder in (parent.run, *sorted(parent.run.glob("replaced/*"))):
        with suppress(UsageError):
            if not parent.figures or layout.figures_of(folder, parent.step) == parent.figures:
                return folder
    return None


def warn_of_inherited_steps(run: Path) -> None:
    """A command that reads one folder's rollouts calls this."""
    if (parent := layout.parent_of(run)) and parent.step:
        log.warning("%s is a fork: the steps up to %d are in %s, and are left out", run, parent.step, parent.run)
