"""What an eval found: pass@k with its intervals, failures by cause, and each task's result."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from harness.jobs.compare.stored_eval import StoredEval
from harness.rollout.passk import by_task, confidence_interval, mean_reward_by_task, pass_at_k, pass_by_task
from harness.state import RolloutState, Status, by_group, episodes
from harness.state.rewards import mean_reward
from harness.view.error_kinds import gist, kind_of, label_of


class Estimate(NamedTuple):
    name: str
    mean: float
    low: float
    high: float


class Trouble(NamedTuple):
    """This counts the rollouts that have one outcome and one kind of error."""

    status: str
    cause: str | None
    rollouts: int
    kind: str
    label: str


@dataclass(frozen=True)
class TaskResult:
    samples: list[RolloutState]
    episodes: int
    """Less those that were skipped."""
    pass_rate: float | None

    @property
    def passed(self) -> int:
        return round((self.pass_rate or 0) * self.episodes)

    @property
    def reward(self) -> float | None:
        return mean_reward(self.samples)

    @property
    def troubles(self) -> list[tuple[tuple[Status, str | None], int]]:
        """Counts them by status and cause."""
        return Counter((sample.status, sample.cause) for sample in _troubled(self.samples)).most_common()


@dataclass(frozen=True)
class EnvResult:
    name: str | None
    rollouts: int
    distinct_tasks: int
    group_size: int
    threshold: float
    estimates: list[Estimate]
    reward: float | None
    troubles: list[Trouble]
    tasks: list[TaskResult]


def results_of(stored: StoredEval) -> list[EnvResult]:
    return [_env_result(stored, samples) for samples in stored.by_env.values()]


def _env_result(stored: StoredEval, samples: list[RolloutState]) -> EnvResult:
    threshold = stored.threshold
    tasks = []
    for group in by_group(samples):
        size = len(episodes(sample for sample in group if sample.status != Status.ABORTED))
        tasks.append(TaskResult(group, size, pass_at_k(group, 1, threshold=threshold).get("pass@1")))
    estimates = [
        Estimate(name, fmean(values), *confidence_interval(values))
        for name, values in pass_by_task(samples, stored.group_size, threshold).items()
    ]
    return EnvResult(
        samples[0].env,
        len(samples),
        len(by_task(samples)),
        stored.group_size,
        threshold,
        estimates,
        mean_reward_by_task(samples),
        _troubles(samples),
        tasks,
    )


def _troubled(samples: list[RolloutState]) -> list[RolloutState]:
    return [sample for sample in samples if sample.status != Status.COMPLETED or sample.cause]


def _troubles(samples: list[RolloutState]) -> list[Trouble]:
    gists: dict[tuple[str, str | None, str], list[str]] = {}
    for sample in _troubled(samples):
        line = gist(sample.error or "")
        gists.setdefault((sample.status, sample.cause, kind_of(line)), []).append(line)
    found = [Trouble(status, cause, len(each), kind, label_of(each)) for (status, cause, kind), each in gists.items()]
    return sorted(found, key=lambda trouble: -trouble.rollouts)
