"""Turns finished groups into a step's batch, by the same eight steps for every rollout function."""

import asyncio
import copy
import itertools
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

from harness.algorithms.advantages import note_length_penalties
from harness.algorithms.algorithm import Algorithm
from harness.algorithms.batch import Batch, Row, TrainBatch
from harness.config.rules import worker_count
from harness.config.schema import Config
from harness.errors import RunError
from harness.rollout import metrics
from harness.rollout.backoff import Backoff
from harness.rollout.hooks import Hook, Hooks
from harness.rollout.scheduler import Scheduler, StartedGroup
from harness.rollout.scoring import check_group, tidy_errors
from harness.rollout.source import Position
from harness.rollout.tasks import Draw, TaskSource
from harness.rollout.workers import Workers
from harness.runtime.aio import Yielder, cancel, in_thread, sharing_the_gil_often
from harness.runtime.garbage import PLAYING_PACE, collecting_at, collecting_in_small_steps
from harness.runtime.logs import warn_once
from harness.runtime.seeds import seed_globals
from harness.state import (
    ADVANTAGES,
    VERSION_AT_DISPATCH,
    Metrics,
    RolloutGroup,
    RolloutState,
    Status,
    all_samples,
    conversations_of,
    drop_failed_for_training,
    has_run,
    is_skipped,
)
from harness.state.compact import clear_masks, fill, tail, trained_count, turns_by_mask

log = logging.getLogger(__name__)

Group = list[RolloutState]

MAX_SKIPS_IN_A_ROW = 1000
FAR_INDEX = 10**9
_FATES_BY_STATUS = {Status.FAILED: "failed", Status.ABORTED: "cancelled"}


@dataclass
class _Gathered:
    """These are the groups that one step has taken so far."""

    finished: list[Group] = field(default_factory=list)
    """Whole, with their failed samples."""
    accepted: list[Group] = field(default_factory=list)
    skipped: list[RolloutState] = field(default_factory=list)
    """Of tasks that the environment skipped in every episode. They spend no replacement."""
    staleness: int = 0
    """The most among the accepted."""
    before_hooks: list[RolloutState] = field(default_factory=list)
    """Copies of every finished sample, so that no hook can change what is measured."""


class EvalNumbers(NamedTuple):
    """An eval's groups and samples are numbered on from these, whenever it ends."""

    first_index: int
    first_group: int
    samples: int
    """So many indexes are set aside."""
    groups: int


def _numbers(first: int, reserved: int) -> Iterator[int]:
    """An episode may give several samples, and a resume more tasks. Those beyond get numbers far from any other."""
    return (first + at % reserved + at // reserved * FAR_INDEX for at in itertools.count())


class _Rejection(NamedTuple):
    fate: str
    reason: str | None = None


class RolloutManager:
    """The manager measures and filters finished groups, and makes a step's batch of them. It also runs evals."""

    def __init__(self, args: Config, hooks: Hooks, tasks: TaskSource, workers: Workers) -> None:
        self._args = args
        self._hooks = hooks
        self._tasks = tasks
        self._algorithm = Algorithm(args)
        self._scheduler = Scheduler(args, tasks, workers)
        self.on_upcoming: Callable[[Iterator[Draw]], None] = lambda draws: None
        """Is told the tasks of the batch after those that are playing."""
        self.score_with_teacher: Callable[[Group], Awaitable[None]] | None = None
        """Adds a teacher's logprobs to an accepted group, while the others are still being gathered."""
        self._teacher_scores: list[asyncio.Future[None]] = []
        self._backoff = Backoff()
        self._next_index = 0
        self._next_group = 0

    async def start(self, step: int, version: int) -> None:
        await self._scheduler.fill(step, version)
        if step + self._args.max_staleness < self._args.steps:
            self.on_upcoming(self._tasks.upcoming(self._args.rollout_batch_size))

    async def collect(self, step: int, version: int) -> Batch:
        with self._gathering():
            return await self._collect(step, version)

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        # Environments in this process leave cycles, which must be collected as they go.
        collector = collecting_in_small_steps() if worker_count(self._args) else collecting_at(PLAYING_PACE)
        with collector, sharing_the_gil_often(), self._scheduler.warning_of_stalls():
            yield

    async def _collect(self, step: int, version: int) -> Batch:
        gathered = await self._gather(step, version)
        if self._args.rollout_workers == 0:  # Episodes have reseeded the generators that the hooks draw from.
            seed_globals(self._args.seed, step - 1)
        cancelled = await self._cancel_surplus(step, version)
        accepted = _flat(gathered.accepted)
        batch = Batch(step=step, samples=_flat(gathered.finished) + gathered.skipped + cancelled)
        batch.metrics = await in_thread(self._measure_and_free, gathered.before_hooks)
        batch.metrics["rollout/staleness_max"] = gathered.staleness

        await asyncio.gather(*self._teacher_scores)
        self._teacher_scores = []

        await _call_in_place(self._hooks.sample_filter, gathered.accepted)
        for sample in accepted:
            if self._args.trainer.mask_truncated and sample.status == Status.TRUNCATED:
                sample.remove_sample = True
            if sample.remove_sample:
                clear_masks(sample)
        await _call_in_place(self._hooks.all_samples, gathered.finished)
        await self._give_credit(gathered.accepted)
        if accepted:
            batch.rows = await self._convert(accepted)

        _warn_of_seats_without_peers(gathered.accepted)

        batch.metrics |= metrics.count_fates(batch.samples)
        if not batch.rows:
            fates = {sample.fate for sample in batch.samples}
            batch.emptied_by_failures = "failed" in fates and fates <= {"failed", "orphaned", "cancelled", "skipped"}
            if fates != {"tied"} or batch.metrics.get("rollout/pass@1") != 1:  # Its own line says that all passed.
                log.warning("step %d has nothing to train on: %s", step, _reasons(batch.samples))
        elif len(gathered.accepted) < self._args.rollout_batch_size:
            log.warning("step %d has a short batch: %s", step, _reasons(batch.samples))
        return batch

    def _measure_and_free(self, copies: list[RolloutState]) -> Metrics:
        found = metrics.measure_training(self._args, copies)
        while copies:  # Freeing thousands at once would hold the GIL throughout.
            copies.pop()
        return found

    async def _gather(self, step: int, version: int) -> _Gathered:
        """Waits for the scheduler to release finished groups, until the batch is full or the budget is spent."""
        args = self._args
        gathered = _Gathered()
        budget = args.rollout_batch_size + args.over_sampling_groups + args.max_replacement_groups
        skips_in_a_row = 0
        yielder = Yielder()
        await self.start(step, version)
        while places := min(args.rollout_batch_size - len(gathered.accepted), budget - len(gathered.finished)):
            await yielder.maybe_yield()
            started = await self._scheduler.take(version, places)
            if started is None:
                break
            group = self._label(started, all_samples(started.playing.result()), step)
            self._tasks.observe(started.draw, group)
            if all(map(is_skipped, group)):
                skips_in_a_row += 1
                if skips_in_a_row == MAX_SKIPS_IN_A_ROW:
                    raise RunError(f"the environment {group[0].env!r} skipped {skips_in_a_row} tasks in a row")
                gathered.skipped += group
                self._tasks.settle(started.draw)
                self._scheduler.start_one(step, version)
                continue
            skips_in_a_row = 0
            if args.trainer.length_penalty.coef:
                note_length_penalties(args, group)
            gathered.finished.append(group)
            gathered.before_hooks += map(copy.copy, group)
            kept = _trainable(started.playing.result())
            await self._backoff.after(group)
            staleness = metrics.staleness(kept, version)
            rejection = await self._rejection(kept, staleness)
            self._tasks.settle(started.draw, discarded=rejection is not None and rejection.fate == "stale")
            if rejection is None:
                gathered.accepted.append(kept)
                if self.score_with_teacher:
                    self._teacher_scores.append(asyncio.ensure_future(self.score_with_teacher(kept)))
                gathered.staleness = max(gathered.staleness, staleness)
                continue
            for sample in kept:
                sample.fate = rejection.fate
                sample.cause = rejection.reason or sample.cause
            if len(gathered.finished) - len(gathered.accepted) <= args.max_replacement_groups:
                self._scheduler.start_one(step, version)
        return gathered

    def _label(self, started: StartedGroup, group: Group, step: int) -> Group:
        """Gives a training group the next numbers."""
        self._label_as(started, group, step, self._next_group, itertools.count(self._next_index))
        self._next_index += len(group)
        self._next_group += 1
        return group

    def _label_as(self, started: StartedGroup, group: Group, step: int, number: int, indexes: Iterator[int]) -> Group:
        """Give each sample its place in the run, and its fate if that is settled already."""
        check_group(group, self._args, started.draw.env, started.mode)
        tidy_errors(group)
        task_key = started.draw.key
        task_data = started.draw.data
        for sample in group:
            sample.step = step
            sample.group_index = number
            sample.task = task_key
            sample.task_data = sample.task_data or task_data
            sample.turns = sample.turns or turns_by_mask(sample.branches)
            sample.conversations = conversations_of(sample)
            sample.env = started.draw.env or sample.env or "custom"
            sample.fate = "skipped" if is_skipped(sample) else _FATES_BY_STATUS.get(sample.status)
            index = next(indexes)
            sample.index = index if sample.index is None else sample.index
            _fill_versions(sample, started.version)
        return group

    def waiting(self) -> Iterator[RolloutState]:
        """The samples that have ended well and wait for a later step, the latest first."""
        for started in self._scheduler.waiting():
            for sample in filter(has_run, started.playing.result()):
                _fill_versions(sample, started.version)
                yield sample

    async def _rejection(self, group: Group, staleness: int) -> _Rejection | None:
        if not self._algorithm.admits(group):
            return _Rejection("orphaned")
        if staleness > self._args.max_staleness:
            return _Rejection("stale")
        if hook := self._hooks.dynamic_filter:
            verdict = await hook(list(group))
            if not _keeps(hook, verdict):
                return _Rejection("filtered", str(getattr(verdict, "reason", None) or "dynamic_filter"))
        return None

    async def _cancel_surplus(self, step: int, version: int) -> list[RolloutState]:
        next_version = version + 1 if step < self._args.steps else None
        cancelled = []
        for started in await self._scheduler.give_up(next_version):
            self._tasks.settle(started.draw, discarded=True)
            if started.playing.done() and not started.playing.cancelled():
                group = all_samples(started.playing.result())
            else:
                group = [RolloutState() for _ in range(self._args.n_samples_per_prompt)]
            for sample in group:
                sample.status = Status.ABORTED
                sample.cause = "surplus"
            cancelled += self._label(started, group, step)
        return cancelled

    async def _give_credit(self, groups: list[Group]) -> None:
        hook = self._hooks.advantages
        if hook is None:
            yielder = Yielder()
            for group in groups:
                self._algorithm.credit(group)
                await yielder.maybe_yield()
            return
        await _call_in_place(hook, groups)
        for sample in _flat(groups):
            if sample.advantage is None and sample.branches and all(ADVANTAGES in b.streams for b in sample.branches):
                continue
            if not isinstance(sample.advantage, Real) or not math.isfinite(sample.advantage):
                raise hook.broke_contract(f"left sample {sample.index} with the advantage {sample.advantage!r}")
            sample.advantage = float(sample.advantage)

    async def _convert(self, samples: list[RolloutState]) -> list[Row]:
        """The rows to train on. This settles the fates of the accepted samples."""
        hook = self._hooks.convert
        if hook is None:
            return await in_thread(self._convert_plainly, samples)
        converted = await hook(list(samples))
        if not isinstance(converted, TrainBatch):
            raise hook.broke_contract(f"must return to_train_batch(...), not a {type(converted).__name__}")
        unused = {id(sample): sample for sample in samples}
        for sample, fate in self._algorithm.fates(converted.samples):
            # A converter may hand back changed copies. What was trained is what gets stored.
            copied = (s for s in unused.values() if (s.group_index, s.index) == (sample.group_index, sample.index))
            original = unused.get(id(sample)) or next(copied, None)
            if original is None:
                raise hook.broke_contract(f"returned sample {sample.index} twice, or was not given it")
            if lost := _stream_names(original) - _stream_names(sample):
                raise hook.broke_contract(f"lost the stream {min(lost)!r}: copy a Branch with copy.deepcopy")
            del unused[id(original)]
            vars(original).update(vars(sample), fate=fate)
        for sample in unused.values():
            sample.fate = "filtered"
            sample.cause = "converter"
        return converted.rows

    def _convert_plainly(self, samples: list[RolloutState]) -> list[Row]:
        for sample, fate in self._algorithm.fates(samples):
            sample.fate = fate
        return self._algorithm.convert(samples).rows

    def reserve_numbers(self, groups: int) -> EvalNumbers:
        """Sets numbers aside for an eval, so that those of training do not depend on when it ends."""
        numbers = EvalNumbers(self._next_index, self._next_group, groups * self._args.eval_group_size, groups)
        self._next_index += numbers.samples
        self._next_group += groups
        return numbers

    async def evaluate(
        self,
        draws: list[Draw],
        step: int,
        version: int,
        numbers: EvalNumbers | None = None,
        *,
        is_alone: bool = True,
        places: Callable[[], float] = lambda: math.inf,
    ) -> Batch:
        """Returns a batch with no rows. Unless it `is_alone`, it leaves the process's settings to the training."""
        samples = []
        first_index, first_group, reserved, reserved_groups = numbers or self.reserve_numbers(len(draws))
        indexes = _numbers(first_index, reserved) if numbers else itertools.count(first_index)
        with self._gathering() if is_alone else self._scheduler.warning_of_stalls():
            groups = await self._scheduler.evaluate(draws, step, version, places)
        yielder = Yielder()
        first_keys: dict[tuple[str | None, str], str] = {}
        for started, number in zip(groups, _numbers(first_group, reserved_groups), strict=False):
            await yielder.maybe_yield()
            draw = started.draw
            for sample in self._label_as(started, all_samples(started.playing.result()), step, number, indexes):
                if draw.env and sample.task:  # Repeated rows are one task.
                    sample.task = first_keys.setdefault((draw.env, draw.content), sample.task)
                samples.append(sample)
        for sample in samples:
            sample.fate = sample.fate or "evaluated"
        if not numbers:
            self._next_index = first_index + len(samples)
        return Batch(step=step, samples=samples, metrics=await in_thread(metrics.measure_eval, self._args, samples))

    def state(self) -> Position:
        return {"tasks": self._tasks.state(), "next_index": self._next_index, "next_group": self._next_group}

    def restore(self, state: Position) -> None:
        self._tasks.restore(state["tasks"])
        self._next_index = state["next_index"]
        self._next_group = state["next_group"]

    async def close(self) -> None:
        await cancel(self._teacher_scores)
        await self._scheduler.close()


def _trainable(group: RolloutGroup) -> Group:
    """A loop has set the failed apart already. A custom rollout function is held to the same rule here."""
    for sample in filter(has_run, group.dropped):
        sample.fate = "filtered"
        sample.cause = "rollout_function"
    if all(map(has_run, group)):
        return list(group)
    return [sample for sample in drop_failed_for_training(group, "train") if sample.status != Status.ABORTED]


def _warn_of_seats_without_peers(groups: list[Group]) -> None:
    for group in groups:
        for seat, count in Counter(sample.agent for sample in group if sample.fate == "orphaned").items():
            if 1 < count == sum(sample.agent == seat for sample in group):
                warn_once(
                    f"the seat {seat!r} had another task in each run, so it has no baseline and is not trained: run it "
                    "twice on each, or give the runs that are to be compared one trace.info['peer_key']"
                )


def _flat(groups: list[Group]) -> list[RolloutState]:
    return [sample for group in groups for sample in group]


def _fill_versions(sample: RolloutState, at_dispatch: int) -> None:
    for branch in sample.branches:
        if VERSION_AT_DISPATCH in tail(branch).versions[:1]:
            fill(branch, "versions", at_dispatch)


def _stream_names(sample: RolloutState) -> set[str]:
    return {name for branch in sample.branches for name in branch.streams}


def _keeps(hook: Hook, verdict: object) -> bool:
    """Only a boolean will do: `None` from a forgotten `return` would silently reject every group."""
    keep = getattr(verdict, "keep", verdict)
    if hasattr(keep, "item") and math.prod(getattr(keep, "shape", ())) == 1:  # NumPy's or torch's.
        keep = keep.item()
    if not isinstance(keep, bool):
        raise hook.broke_contract(f"must return a bool or an object with .keep, not {verdict!r}")
    return keep


async def _call_in_place(hook: Hook | None, groups: list[Group]) -> None:
    """The hook gets lists of its own, so that it can change the samples but not which there are."""
    if hook and (result := await hook([list(group) for group in groups])) is not None:
        raise hook.broke_contract(f"works in place and must return None, not a {type(result).__name__}")


def _reasons(samples: list[RolloutState]) -> str:
    def reason(sample: RolloutState) -> str:
        if sample.fate == "trained" and not any(map(trained_count, sample.branches)):
            return "without trainable tokens"
        return f"{sample.fate} ({sample.cause})" if sample.fate in ("failed", "filtered") else str(sample.fate)

    counts = ", ".join(f"{count} {why}" for why, count in Counter(map(reason, samples)).most_common())
    example = next((sample.error for sample in samples if sample.error), None)
    return f"{counts}; for example: {example[:300]}" if example else counts
