"""pass@k, counted in episodes."""

import math
from collections.abc import Iterable
from statistics import NormalDist, fmean

from harness.rollout.scoring import UNGRADABLE
from harness.state import RolloutState, Status, by_group, episodes
from harness.state.rewards import mean_reward, passes


def pass_by_group(samples: Iterable[RolloutState], group_size: int, threshold: float) -> dict[str, list[float]]:
    """For each k, the estimate of every group that is not short."""
    if group_size < 1:
        raise ValueError(f"group_size is at least 1, not {group_size}")
    samples = [sample for sample in samples if sample.status != Status.ABORTED]
    ungrouped = episodes(sample for sample in samples if sample.group_index is None)
    groups = [episodes(group) for group in by_group(s for s in samples if s.group_index is not None)]
    groups += [ungrouped[start : start + group_size] for start in range(0, len(ungrouped), group_size)]
    full = [group for group in groups if len(group) >= group_size]
    if not full:
        return {}
    counts = [(len(group), sum(passes(episode, threshold) for episode in group)) for group in full]
    ks = sorted({2**power for power in range(group_size.bit_length())} | {group_size})
    # The chance that k episodes drawn from the n are not all misses.
    return {f"pass@{k}": [1 - math.comb(n - passed, k) / math.comb(n, k) for n, passed in counts] for k in ks}


def by_task(samples: Iterable[RolloutState]) -> list[list[RolloutState]]:
    """Divides an eval's samples by task. A task that the taskset repeats has several groups."""
    found: dict[object, list[RolloutState]] = {}
    for sample in samples:
        found.setdefault(sample.task, []).append(sample)
    return list(found.values())


def pass_by_task(samples: Iterable[RolloutState], group_size: int, threshold: float) -> dict[str, list[float]]:
    """For each k, the estimate of every task: the mean over its groups."""
    found: dict[str, list[float]] = {}
    for task in by_task(samples):
        for name, estimates in pass_by_group(task, group_size, threshold).items():
            found.setdefault(name, []).append(fmean(estimates))
    return found


def mean_reward_by_task(samples: Iterable[RolloutState]) -> float | None:
    """A task that no episode left gradable counts as 0, or giving up would raise the mean."""
    samples = (
        RolloutState(group_index=s.group_index, episode=s.episode, task=s.task, agent=s.agent, reward=0)
        if s.status == Status.FAILED and s.cause == UNGRADABLE
        else s
        for s in samples
    )
    rewards = [reward for task in by_task(samples) if (reward := mean_reward(task)) is not None]
    return fmean(rewards) if rewards else None


def pass_at_k(samples: Iterable[RolloutState], group_size: int, *, threshold: float = 1.0) -> dict[str, float]:
    """`{"pass@1": ..., ...}` for k = 1, 2, 4, ... and `group_size`, as a mean over groups.

    Groups go by `group_index` (by position where it is unset), and short ones are left out.
    An episode passes if its mean reward reaches `threshold`. A failed one is a miss.
    """
    return {name: fmean(values) for name, values in pass_by_group(samples, group_size, threshold).items()}


def confidence_interval(estimates: list[float]) -> tuple[float, float]:
    """Wilson's 95% interval over tasks. It errs wide, as if a task's rollouts always agreed."""
    n = len(estimates)
    mean = fmean(estimates)
    z = NormalDist().inv_cdf(0.975)
    centre = (mean + z * z / (2 * n)) / (1 + z * z / n)
    half = z * math.sqrt(mean * (1 - mean) / n + z * z / (4 * n * n)) / (1 + z * z / n)
    return max(0.0, centre - half), min(1.0, centre + half)


def paired_interval(differences: list[float], span: float = 1.0) -> tuple[float, float]:
    """Returns a 95% interval for the mean of the tasks' differences, none of which could be larger than `span`.

    It is Student's, after one won and one lost task are added, as in Bonett and Price's for paired proportions.
    Without those, tasks that all tie would give no width, and rare wins too little.
    """
    n = len(differences)
    moved = [difference / span for difference in differences if difference]
    squares = math.fsum(each * each for each in moved)
    seen = squares / len(moved) if moved else 0.0
    # The added two are as large as the differences seen, and nearer to the whole span the more tasks tie.
    added = seen + (1 - seen) * ((n - len(moved) + 1) / (n + 1)) ** 2
    centre = math.fsum(moved) / (n + 2)
    variance = (squares + 2 * added - (n + 2) * centre * centre) / (n + 1)
    half = _students_t(n + 1) * math.sqrt(variance / (n + 2))
    return span * max(-1.0, centre - half), span * min(1.0, centre + half)


def _students_t(degrees: int) -> float:
    """Returns the 97.5% point, by Cornish and Fisher's series. It is within 1% from two degrees of freedom on."""
    z = NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))
