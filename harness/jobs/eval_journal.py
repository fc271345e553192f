"""Keeps each of an eval's rollouts as it ends, and plays only those that an earlier attempt has not kept."""

import copy
import json
import logging
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from harness.config.schema import Config
from harness.rollout.scoring import UNGRADABLE, check_rewards, tidy_errors
from harness.rollout.tasks import Draw
from harness.rollout.workers import Assignment, Workers
from harness.state import RolloutGroup, RolloutState, Status, all_samples, conversations_of, episodes, is_skipped
from harness.state.compact import turns_by_mask
from harness.state.rewards import passes
from harness.store.journal import Journal, read_journal, remove_journal

log = logging.getLogger(__name__)

REPORT_INTERVAL_S = 30


def _is_our_failure(samples: list[RolloutState]) -> bool:
    """A model that left nothing to grade gets no second try."""
    return any(sample.status == Status.FAILED and sample.cause != UNGRADABLE for sample in samples)


class JournaledWorkers:
    """This stands before the workers of `harness eval`, and counts the score so far."""

    def __init__(self, args: Config, workers: Workers, run: Path, draws: list[Draw]) -> None:
        self.total = len(draws) * args.eval_group_size
        self.done = 0
        """Counts episodes, as `total` does."""
        self._args = args
        self._workers = workers
        self._run = run
        self._groups = {(draw.env, draw.position): number for number, draw in enumerate(draws)}
        stored = read_journal(run)
        self._kept = {call: samples for call, samples in stored.items() if not _is_our_failure(samples)}
        self._journal = Journal(run)
        self._returned: dict[str, list[RolloutState]] = {}
        self._passed: Counter[str] = Counter()
        self._counted: Counter[str] = Counter()
        self._failed = 0
        self._reported_at = time.monotonic()
        if stored:
            kept = sum(len(episodes(samples)) for samples in self._kept.values())
            again = sum(len(episodes(samples)) for samples in stored.values()) - kept
            log.info("%d of %d rollouts are kept; %d that failed are played again", kept, self.total, again)

    async def run(self, assignment: Assignment) -> RolloutGroup:
        draw = assignment.draw
        call = json.dumps([draw.env, draw.position, assignment.episode, assignment.part, assignment.n])
        if call in self._kept:
            stored = self._kept.pop(call)
            group = RolloutGroup(stored)
        else:
            group = await self._workers.run(assignment)
            stored = self._as_stored(draw, all_samples(group))
            await self._journal.add(call, stored)
        self._returned[call] = all_samples(group)
        self._count(assignment, stored)
        return group

    def _as_stored(self, draw: Draw, samples: list[RolloutState]) -> list[RolloutState]:
        """Returns copies with what can be known before their group has ended, for a reader of an unfinished eval."""
        copies = list(map(copy.copy, samples))
        check_rewards(copies, self._args)
        tidy_errors(copies)
        for sample in copies:
            sample.step = 0
            sample.group_index = self._groups[draw.env, draw.position]
            sample.env = draw.env or sample.env or "custom"
            sample.task = draw.key
            sample.task_data = sample.task_data or draw.data
            sample.turns = sample.turns or turns_by_mask(sample.branches)
            sample.conversations = conversations_of(sample)
            sample.fate = "failed" if sample.status == Status.FAILED else "evaluated"
        return copies

    def _count(self, assignment: Assignment, samples: list[RolloutState]) -> None:
        self.done += assignment.n
        for episode in episodes([sample for sample in samples if not is_skipped(sample)]):
            env = str(episode[0].env)
            self._counted[env] += 1
            self._passed[env] += passes(episode, self._args.pass_threshold)
            self._failed += episode[0].status == Status.FAILED
        if time.monotonic() - self._reported_at >= REPORT_INTERVAL_S:
            self._reported_at = time.monotonic()
            log.info("%s", self.status())

    def status(self) -> str:
        scores = [f"{env} pass@1 {self._passed[env] / count:.3f} so far" for env, count in list(self._counted.items())]
        return "  ".join([f"{self.done}/{self.total} rollouts", *scores, f"{self._failed} failed"])

    async def finish(self) -> int:
        """Call it when the eval is stored. Returns how many rollouts a resume would play again."""
        failed = {call: samples for call, samples in self._returned.items() if _is_our_failure(samples)}
        for call, samples in failed.items():  # Some fail only when their whole group is known.
            await self._journal.add(call, [replace(sample, index=None) for sample in samples])
        self.close()
        if not failed:
            remove_journal(self._run)
        return sum(len(episodes(samples)) for samples in failed.values())

    def close(self) -> None:
        self._journal.close()
