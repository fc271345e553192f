"""What the scheduler asks of whoever plays its groups. `harness.workers` has those who do."""

from dataclasses import dataclass
from typing import Protocol

from harness.rollout.tasks import Draw
from harness.state import Mode, RolloutState, Status


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """`n` episodes of one task."""

    draw: Draw
    mode: Mode
    step: int
    n: int
    part: int = 0
    """Counts the assignments of a group that is too large for one."""
    episode: int | None = None
    """Its number in the group, if the assignment is that one episode alone."""


class Workers(Protocol):
    async def run(self, assignment: Assignment) -> list[RolloutState]:
        """Every sample, failed ones included. It ends by the rollouts' deadline, and cancelling it stops them."""


def stand_ins(n: int, status: Status, cause: str, error: str | None = None) -> list[RolloutState]:
    """Samples for episodes that gave none, so that the counts add up to the rollouts started."""
    return [RolloutState(status=status, cause=cause, error=error) for _ in range(n)]
