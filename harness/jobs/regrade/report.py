"""Says what a regrade changed. It keeps sums and a few examples, so a run of any size fits."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean

from harness.adapter.grading_record import GRADING
from harness.config.schema import Config
from harness.rollout.passk import mean_reward_by_task, pass_by_task
from harness.state import Mode, RolloutState, Status, has_run
from harness.state.rewards import UNGRADED, all_episodes

EXAMPLES = 5
BEFORE = "before_regrade"
"""A key of `metadata`, in a sample whose outcome has changed."""


def outcomes(samples: list[RolloutState]) -> list[RolloutState]:
    """Copies what a regrade may change. A reward is the environment's, as it was before any hook changed it."""
    copies = [replace(each, branches=[], metadata=dict(each.metadata), rewards=dict(each.rewards)) for each in samples]
    for episode in all_episodes(copies):
        for run in (episode[0].metadata.get(GRADING) or {}).get("runs", ()):
            if run["sample"] is not None and has_run(sample := episode[run["sample"]]):
                sample.reward = sample.reward if UNGRADED in sample.metadata else run["reward"]
    return copies


@dataclass
class Tally:
    """This compares the rollouts of one environment in one mode."""

    mode: Mode
    rollouts: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    by_reward: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)
    """The first error of each cause among those that were graded again."""
    failure_counts: Counter[str] = field(default_factory=Counter)
    left: Counter[str] = field(default_factory=Counter)
    """The causes of the failed and ungraded rollouts that were not graded again."""
    largest: list[tuple[float, str]] = field(default_factory=list)
    figures: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(lambda: [[], []]))
    """Each step's, before and after."""

    def add(self, args: Config, before: list[RolloutState], after: list[RolloutState], regraded: set[int]) -> None:
        """`regraded` has the `id` of each sample of `after` that was graded again."""
        n = args.eval_group_size if self.mode == "eval" else args.n_samples_per_prompt
        for side, samples in enumerate((before, after)):
            if passed := pass_by_task(samples, n, args.pass_threshold).get("pass@1"):
                self.figures["pass@1"][side].append(fmean(passed))
            if (reward := mean_reward_by_task(samples)) is not None:
                self.figures["reward"][side].append(reward)
        for old, new in zip(before, after, strict=True):
            self.rollouts += 1
            if id(new) not in regraded:
                self.left[str(old.cause)] += 1
            elif new.status == Status.FAILED:
                self.failure_counts[str(new.cause)] += 1
                self.failures.setdefault(str(new.cause), new.error or "")
            if kind := self._compare(old, new):
                self.counts[kind] += 1
                new.metadata[BEFORE] = {"reward": old.reward, "rewards": old.rewards, "cause": old.cause}
            else:
                new.metadata.pop(BEFORE, None)

    def _compare(self, old: RolloutState, new: RolloutState) -> str | None:
        if has_run(old) != has_run(new):
            return "scored that had failed" if has_run(new) else "failed that had been scored"
        if not has_run(new):
            return None
        changed = [
            name for name in old.rewards | new.rewards if str(old.rewards.get(name)) != str(new.rewards.get(name))
        ]
        self.by_reward.update(changed)
        if old.reward == new.reward:
            return "with the same sum" if changed else None
        difference = (new.reward or 0) - (old.reward or 0)
        example = f"step {new.step}, rollout {new.index}: {_number(old.reward)} -> {_number(new.reward)}"
        self.largest = heapq.nlargest(EXAMPLES, [*self.largest, (abs(difference), example)], key=lambda each: each[0])
        return "higher" if difference > 0 else "lower"

    def lines(self, env: str) -> Iterator[str]:
        changed = self.counts.total()
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.counts.most_common())
        yield f"{printable(env)}, {self.mode}: {changed} of {self.rollouts} rollouts changed" + f" ({kinds})" * bool(
            kinds
        )
        for name, sides in self.figures.items():
            old, new = (f"{fmean(values):.3f}" if values else "none" for values in sides)
            steps = max(map(len, sides))
            yield f"  {name:<9}{old} -> {new}" + (f"  (mean of {steps} steps)" if steps > 1 else "")
        for name, count in self.by_reward.most_common():
            yield f"  the reward {name!r} changed in {count}"
        for _, example in self.largest:
            yield f"    {example}"
        for cause, count in self.failure_counts.most_common():
            yield f"  failed in grading: {count} {cause}, such as {self.failures[cause][:200]!r}"
        if self.left:
            causes = ", ".join(f"{count} {printable(cause)}" for cause, count in self.left.most_common())
            yield f"  left as stored, with nothing that could be graded again: {causes}"


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _number(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:g}"
