"""Turns finished groups into a step's batch, by the same eight steps for every rollout function."""

import copy
import logging
import math
from array import array
from collections import Counter
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from harness.algorithms.advantages import set_advantages
from harness.algorithms.batch import Row, TrainBatch, fates_in_batch, rows_of, to_train_batch
from harness.config.schema import Config
from harness.rollout import metrics
from harness.rollout.hooks import Hook, Hooks
from harness.rollout.scheduler import Job, Scheduler
from harness.rollout.scoring import check_rewards
from harness.rollout.tasks import Draw, TaskSource
from harness.state import VERSION_AT_DISPATCH, RolloutState, Status, drop_failed_for_training, episodes
from harness.workers.local import Workers, stand_ins

log = logging.getLogger(__name__)

Group = list[RolloutState]


@dataclass
class Rollouts:
    """Every sample that a step settled, each with its fate, and the rows to train on."""

    samples: list[RolloutState] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    emptied_by_failures: bool = False


class RolloutManager:
    def __init__(self, args: Config, hooks: Hooks, source: TaskSource | None, workers: Workers) -> None:
        self._args, self._hooks, self._source = args, hooks, source
        self._scheduler = Scheduler(args, workers)
        self._next_index = self._next_group = 0

    def start(self, step: int, version: int) -> None:
        """Start the groups that can be started before `step` is collected."""
        assert self._source
        self._scheduler.fill(self._source, step, version)

    async def collect(self, step: int, version: int) -> Rollouts:
        args, hooks, n = self._args, self._hooks, self._args.n_samples_per_prompt
        finished, accepted, as_measured = await self._gather(step, version)
        cancelled = await self._cancel_surplus(step, version)
        result = Rollouts(samples=[sample for group in finished for sample in group] + cancelled)
        result.metrics = metrics.measure(args, as_measured, n, "rollout", args.log_passrate)
        if len(args.env) > 1:
            result.metrics |= metrics.measure_by_env(args, as_measured, n, "rollout", args.log_passrate)
        flat = [sample for group in accepted for sample in group]
        result.metrics["rollout/staleness_max"] = metrics.staleness(flat, version)

        await _call_in_place(hooks.sample_filter, accepted)
        for sample in flat:
            for branch in sample.branches if sample.remove_sample else ():
                branch.loss_mask = array("B", bytes(len(branch.loss_mask)))
        await _call_in_place(hooks.all_samples, finished)
        await self._set_advantages(accepted)
        if flat:
            result.rows = await self._convert(flat)

        result.metrics |= metrics.count_fates(result.samples)
        if not result.rows:
            fates = {sample.fate for sample in result.samples}
            result.emptied_by_failures = "failed" in fates and fates <= {"failed", "orphaned", "cancelled"}
            log.warning("step %d has nothing to train on: %s", step, _reasons(result.samples))
        elif len(accepted) < args.rollout_batch_size:
            log.warning("step %d has a short batch: %s", step, _reasons(result.samples))
        return result

    async def _gather(self, step: int, version: int) -> tuple[list[Group], list[Group], list[RolloutState]]:
        """All finished groups, the accepted ones, and the samples as they were before any hook."""
        args, source = self._args, self._source
        assert source
        self.start(step, version)
        finished: list[Group] = []
        accepted: list[Group] = []
        as_measured: list[RolloutState] = []
        most = args.rollout_batch_size + args.over_sampling_groups + args.max_replacement_groups
        while places := min(args.rollout_batch_size - len(accepted), most - len(finished)):
            if (job := await self._scheduler.take(version, places)) is None:
                break
            group = self._label(job, job.task.result(), step)
            finished.append(group)
            as_measured += map(copy.copy, group)
            kept = [s for s in drop_failed_for_training(group, "train") if s.status != Status.ABORTED]
            fate, cause = await self._judge(kept, version)
            source.settle(job.draw, discarded=fate == "stale")
            if fate is None:
                accepted.append(kept)
                continue
            for sample in kept:
                sample.fate, sample.cause = fate, cause or sample.cause
            if len(finished) - len(accepted) <= args.max_replacement_groups:
                self._scheduler.start(source, step, version)
        return finished, accepted, as_measured

    def _label(self, job: Job, group: Group, step: int) -> Group:
        check_rewards(group, self._args.reward_key)
        key = job.draw.key
        for sample in group:
            sample.group_index, sample.step, sample.task = self._next_group, step, key
            sample.env = job.draw.env or sample.env or "custom"
            sample.fate = {Status.FAILED: "failed", Status.ABORTED: "cancelled"}.get(sample.status)
            if sample.index is None:
                sample.index = self._next_index
            self._next_index += 1
            for branch in sample.branches:
                if branch.versions and branch.versions[0] == VERSION_AT_DISPATCH:
                    branch.versions = array("i", [job.version]) * len(branch.tokens)
        self._next_group += 1
        return group

    async def _judge(self, group: Group, version: int) -> tuple[str | None, str | None]:
        """The fate of a group that is rejected, and the filter's reason."""
        if len(episodes(group)) < 2:
            return "orphaned", None
        if metrics.staleness(group, version) > self._args.max_staleness:
            return "stale", None
        if hook := self._hooks.dynamic_filter:
            verdict = await hook(list(group))
            keep = getattr(verdict, "keep", verdict)
            if not isinstance(keep, bool | np.bool_):
                raise hook.broke_contract(f"must return a bool or an object with .keep, not {verdict!r}")
            if not keep:
                return "filtered", str(getattr(verdict, "reason", None) or "dynamic_filter")
        return None, None

    async def _cancel_surplus(self, step: int, version: int) -> list[RolloutState]:
        assert self._source
        cancelled = []
        for job in await self._scheduler.give_up(version + 1 if step < self._args.steps else None):
            self._source.settle(job.draw, discarded=True)
            ran = job.task.done() and not job.task.cancelled()
            group = job.task.result() if ran else stand_ins(self._args.n_samples_per_prompt, Status.ABORTED, "")
            for sample in group:
                sample.status, sample.cause = Status.ABORTED, "surplus"
            cancelled += self._label(job, group, step)
        return cancelled

    async def _set_advantages(self, groups: list[Group]) -> None:
        if (hook := self._hooks.advantages) is None:
            for group in groups:
                set_advantages(group, self._args.trainer.advantage)
            return
        await _call_in_place(hook, groups)
        for sample in (sample for group in groups for sample in group):
            if not isinstance(sample.advantage, Real) or not math.isfinite(sample.advantage):
                raise hook.broke_contract(f"left sample {sample.index} with the advantage {sample.advantage!r}")
            sample.advantage = float(sample.advantage)

    async def _convert(self, samples: list[RolloutState]) -> list[Row]:
        if hook := self._hooks.convert:
            batch = await hook(list(samples))
            if not isinstance(batch, TrainBatch):
                raise hook.broke_contract(f"must return to_train_batch(...), not a {type(batch).__name__}")
        else:
            batch = to_train_batch(self._args, samples)
        unused = {id(sample): sample for sample in samples}
        for sample, fate in fates_in_batch(batch.samples):
            # A converter may hand back changed copies. What was trained is what gets stored.
            same = (s for s in unused.values() if (s.group_index, s.index) == (sample.group_index, sample.index))
            if (original := unused.get(id(sample)) or next(same, None)) is None:
                assert hook
                raise hook.broke_contract(f"returned sample {sample.index} twice, or was not given it")
            del unused[id(original)]
            vars(original).update(vars(sample), fate=fate)
        for sample in unused.values():
            sample.fate, sample.cause = "filtered", "converter"
        return rows_of(batch)

    async def evaluate(self, draws: list[Draw], step: int, version: int) -> Rollouts:
        n = self._args.eval.n_samples or self._args.n_samples_per_prompt
        jobs = await self._scheduler.evaluate(draws, step, version, n)
        samples = [sample for job in jobs for sample in self._label(job, job.task.result(), step)]
        for sample in samples:
            sample.fate = sample.fate or "evaluated"
        return Rollouts(samples=samples, metrics=metrics.measure_by_env(self._args, samples, n, "eval", True))

    def state(self) -> dict[str, Any]:
        assert self._source
        return {"tasks": self._source.state(), "next_index": self._next_index, "next_group": self._next_group}

    def restore(self, state: dict[str, Any]) -> None:
        assert self._source
        self._source.restore(state["tasks"])
        self._next_index, self._next_group = state["next_index"], state["next_group"]

    async def close(self) -> None:
        await self._scheduler.close()


async def _call_in_place(hook: Hook | None, groups: list[Group]) -> None:
    if hook and (result := await hook([list(group) for group in groups])) is not None:
        raise hook.broke_contract(f"works in place and must return None, not a {type(result).__name__}")


def _reasons(samples: list[RolloutState]) -> str:
    def reason(sample: RolloutState) -> str:
        if sample.fate == "trained" and not any(1 in branch.loss_mask for branch in sample.branches):
            return "without trainable tokens"
        return f"{sample.fate} ({sample.cause})" if sample.fate in ("failed", "filtered") else str(sample.fate)

    counts = ", ".join(f"{count} {why}" for why, count in Counter(map(reason, samples)).most_common())
    example = next((sample.error for sample in samples if sample.error), None)
    return f"{counts}; for example: {example[:300]}" if example else counts
