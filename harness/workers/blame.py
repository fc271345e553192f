"""What becomes of the assignments that a worker had when it died. Only one that is known to be guilty fails."""

from collections import Counter
from dataclasses import dataclass, field

from harness.workers.death import Death

KILLS_PER_TASK = 8
"""After this many in a row, with none of its rollouts finished between them, a task is given up."""
LOSSES_FORGIVEN = 4

TaskKey = tuple[str | None, str]


@dataclass(eq=False, kw_only=True)
class Play:
    """An assignment, through all the workers that it takes."""

    number: int
    is_one_episode: bool
    """If not, it is a call of a custom rollout function. Failing that costs a group, so it gets another try."""
    unexplained_deaths: int = 0


@dataclass
class Verdict:
    """All other plays go back to the pool."""

    guilty: Play | None = None
    apart: list[list[Play]] = field(default_factory=list)
    """Each lot goes to a worker of its own."""


def judge(death: Death, plays: list[Play], *, had_it_alone: bool) -> Verdict:
    """Hogs go apart too. In the pool each death would restart their deadlines, and they would pile up there."""
    verdict = _find_the_guilty(death, plays, had_it_alone=had_it_alone)
    placed = {verdict.guilty, *(play for lot in verdict.apart for play in lot)}
    if hogs := [play for play in plays if play.number in death.hogs and play not in placed]:
        verdict.apart.append(hogs)
    return verdict


def _find_the_guilty(death: Death, plays: list[Play], *, had_it_alone: bool) -> Verdict:
    """Without proof, the suspects are halved at each death, until one kills a worker that it has to itself."""
    if had_it_alone and plays and not (death.is_from_outside and plays[0].unexplained_deaths < LOSSES_FORGIVEN):
        return Verdict(guilty=plays[0])
    culprit = next((play for play in plays if death.is_proved and play.number == death.suspects[0]), None)
    if culprit:
        return Verdict(guilty=culprit) if culprit.is_one_episode else Verdict(apart=[[culprit]])
    for play in plays:
        play.unexplained_deaths += 1
    # One death may have come from outside. Whoever sees a second is a suspect.
    suspects = [play for play in plays if play.number in death.suspects or play.unexplained_deaths > 1]
    return Verdict(apart=[lot for lot in (suspects[::2], suspects[1::2]) if lot])


class KillCounts:
    def __init__(self) -> None:
        self._kills: Counter[TaskKey] = Counter()

    def __bool__(self) -> bool:
        """False while no task has a count, which saves working out their names."""
        return bool(self._kills)

    def is_given_up(self, task: TaskKey) -> bool:
        return self._kills[task] >= KILLS_PER_TASK

    def add_kill(self, task: TaskKey) -> None:
        self._kills[task] += 1

    def forgive(self, task: TaskKey) -> None:
        if not self.is_given_up(task):
            self._kills.pop(task, None)
