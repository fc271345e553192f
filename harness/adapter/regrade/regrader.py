"""Grades the stored episodes of one environment with today's rewards. It needs no model, and starts no agent."""

import copy
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields

from harness.adapter.env_config import blaming
from harness.adapter.grading_record import GRADING, Json, is_stock
from harness.adapter.loop import find_loop
from harness.adapter.regrade.episode import Regrading
from harness.adapter.regrade.freezes import FreezeWatch
from harness.adapter.regrade.tasks import FoundTask, episode_task, seat_task
from harness.adapter.regrade.traces import StoredRun, TraceBuilder
from harness.adapter.regrade.unrecorded import unrecorded_run
from harness.adapter.regrade.unstored import PartlyStored, Refusals, as_the_harness, is_unstored
from harness.adapter.rejections import AGENT_CRASH, Fault
from harness.adapter.samples import OTHER_SEATS, PEER_KEY, apply_verdict, limit_met, take_scores
from harness.config.schema import ClientConfig, Config, EnvConfig
from harness.errors import UsageError
from harness.rollout.scoring import GRADER_LACKS, UNGRADABLE, check_rewards, tidy_errors
from harness.runtime.clocks import WorkClock
from harness.runtime.scope import EpisodeScope
from harness.state import Mode, RolloutState, Status, has_run
from harness.state.rewards import PROBLEM, UNGRADED
from harness.store.json_text import plain

_GRADING_CAUSES = ("grader", "grader_timeout", "missing_reward", "non_finite_reward", UNGRADABLE, GRADER_LACKS)


class Regrader:
    """The regrader holds today's environment. Building it checks, and starts nothing."""

    def __init__(self, args: Config, env: EnvConfig, keep: Collection[str], freezes: FreezeWatch) -> None:
        """The graders in `keep` are not called, and give their stored results."""
        # As with a chat endpoint, the loop then reads no file of the model. Nothing dials it.
        modelless = args.model_copy(update={"client": ClientConfig(base_url="regrade:", api_key_var="")})
        runner = find_loop(env.loop)(modelless, env).runner
        self.environment = runner.environment
        self.seats = runner.seats
        self._args = args
        self._env = env
        self._keep = keep
        self._freezes = freezes
        self._clock = WorkClock()

    @asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        """The environment's own resources may serve its graders."""
        try:
            with blaming(self._env):
                await self.environment.start()
            yield
        finally:
            await self.environment.stop()

    async def regrade(self, samples: list[RolloutState], found: FoundTask, mode: Mode) -> bool:
        """Gives one episode's samples their new rewards, or raises `UsageError` if a grader needs what was not stored.

        It leaves them and returns False if they had none, for want of a result that is now to be kept.
        """
        with as_the_harness():
            return await self._regrade(samples, found, mode)

    def may_regrade(self, samples: list[RolloutState]) -> bool:
        """Says whether an episode was played to a sound end. One that has a grader's reward must have been."""
        first = samples[0]
        if first.status == Status.ABORTED:
            return False
        if GRADING not in first.metadata:
            has_every_seat = self.seats.keys() <= {sample.agent for sample in samples}
            was_played = has_run(first) or (first.cause in _GRADING_CAUSES and has_every_seat)
            if was_played and all(sample.messages for sample in samples):
                return True
        elif first.metadata[GRADING]:
            return True
        if any(map(_is_graded, samples)):
            raise UsageError(f"{_where(first)} has a reward, but the run folder does not hold its whole episode")
        return False

    async def _regrade(self, samples: list[RolloutState], found: FoundTask, mode: Mode) -> bool:
        record = samples[0].metadata.get(GRADING)
        builder = TraceBuilder(agent_config_fields(self.environment.config), Refusals())
        task = episode_task(found, record["runs"] if record else [], builder.refusals)
        if record:
            runs = [_recorded_run(each, samples, task, builder, found) for each in record["runs"]]
        else:
            runs = [unrecorded_run(sample, task, self.seats, builder) for sample in samples]
        regrading = Regrading(
            self.environment,
            self._env,
            task,
            runs,
            builder,
            seed=record["seed"] if record else None,
            keep=self._keep,
            has_every_run=bool(record) or self.seats.keys() <= {sample.agent for sample in samples},
        )
        scope = EpisodeScope(self._clock, self._args.rollout_timeout_s, regrading.randomness)
        fault = await regrading.verdict(scope)
        if frozen := self._freezes.report_on(scope):
            fault = Fault("frozen", frozen)
        reasons = builder.refusals.reasons
        keepable = {name for run in runs for name in graders_in(run.record)} - set(self._keep)
        if not (record or fault or regrading.failures.ungraded):
            in_play = self._recorded_in_play(runs)
            reasons, keepable = in_play | reasons, keepable - in_play.keys()
        if regrading.not_kept and any(map(_is_graded, samples)):
            reasons = dict.fromkeys(regrading.not_kept, "has no stored result to keep") | reasons
        if reasons:
            raise UsageError(_refusal(samples[0], reasons, keepable))
        if regrading.not_kept:
            return False
        self._take_results(samples, runs, regrading, fault, mode)
        return True

    def _recorded_in_play(self, runs: list[StoredRun]) -> dict[str, str]:
        """Without a record, a reward that the environment's `run` recorded looks like any other."""
        play = type(self.environment).run
        if play is vf.SingleAgentEnv.run and is_stock(runs[0].task.setup, vf.Task.setup) and not self._keep:
            return {}
        may_record = "record_reward" in getattr(getattr(play, "__code__", None), "co_names", ())
        stored = ((name, run.trace) for run in runs if run.sample for name in run.sample.rewards)
        why = "may have been recorded as the episode played, which its format does not say"
        return {name: why for name, trace in stored if may_record or name not in trace.rewards}

    def _take_results(
        self, samples: list[RolloutState], runs: list[StoredRun], regrading: Regrading, fault: Fault | None, mode: Mode
    ) -> None:
        final = {trace.id: trace for trace in regrading.slot.traces}  # `Env.finalize` may put a copy in a run's place.
        others = copy.deepcopy(samples[0].metadata.get(OTHER_SEATS, []))
        traces = {}
        for run in runs:
            trace = final.get(run.trace.id, run.trace)
            if sample := run.sample:
                traces[id(sample)] = trace
                self._renew(sample, trace, run.record, mode)
            elif "other_seat" in run.record:
                _renew_notes(others[run.record["other_seat"]], trace)
            else:
                _renew_notes(notes := {"agent": trace.agent.name}, trace)
                if len(notes) > 1:
                    run.record["other_seat"] = len(others)
                    others.append(notes)
            if "gave" in run.record:
                kept = {name: result for name, result in run.record["gave"].items() if name in self._keep}
                run.record["gave"] = kept | regrading.results_of(run)
        for sample in samples if others else ():
            sample.metadata[OTHER_SEATS] = others
        apply_verdict(samples, [traces[id(sample)] for sample in samples], regrading.failures, fault)
        check_rewards(samples, self._args)
        tidy_errors(samples)
        for run in runs:
            if run.sample:
                run.record["reward"] = run.sample.reward

    def _renew(self, sample: RolloutState, trace: vf.Trace, record: Json, mode: Mode) -> None:
        """Makes a sample what it would be with no fault."""
        limit = limit_met(trace) if "calls" in record else self._limit_without_record(sample, trace, mode)
        has_failed = not _is_graded(sample)
        sample.status = Status.TRUNCATED if limit else Status.COMPLETED
        sample.cause = limit
        crash = dict.get(trace.info, AGENT_CRASH, None if "calls" in record or has_failed else sample.error)
        sample.error = crash if limit and type(crash) is str else None
        take_scores(sample, trace)
        metadata = sample.metadata
        metadata.pop(UNGRADED, None)
        if not self._keep:
            metadata.pop(GRADER_LACKS, None)
        metadata["stop"] = trace.stop_condition or metadata.get("stop")
        _renew_notes(metadata, trace)
        if PEER_KEY in dict.keys(trace.info) and not is_unstored(key := dict.get(trace.info, PEER_KEY)):
            metadata[PROBLEM] = str(key)

    def _limit_without_record(self, sample: RolloutState, trace: vf.Trace, mode: Mode) -> str | None:
        """A failure has taken the place of its status, so then only the lengths of its turns tell of a cut reply."""
        most = self.seats[sample.agent].sampling[mode].max_tokens
        is_cut = any(turn.end - turn.start >= most for turn in sample.turns)
        was_cut = sample.status == Status.TRUNCATED or (sample.status == Status.FAILED and is_cut)
        return limit_met(trace) or ("max_tokens" if was_cut else None)


def _recorded_run(
    record: Json, samples: list[RolloutState], task: vf.Task, builder: TraceBuilder, found: FoundTask
) -> StoredRun:
    sample = None if record["sample"] is None else samples[record["sample"]]
    own = seat_task(task, record, builder, has_changed=bool(found.changed))
    return StoredRun(own, builder.from_record(record, own, sample), record, sample)


def _renew_notes(notes: Json, trace: vf.Trace) -> None:
    """An entry of `info` that graders could not be given stays as the run folder has it."""
    stored = notes.pop("info", {})
    info: dict[Any, Any] = {}
    for key, value in dict.items(trace.info):
        if key is PartlyStored.REST:
            info |= stored
        elif key != AGENT_CRASH:
            info[key] = stored.get(key) if is_unstored(value) else value
    notes.pop("judge_usage", None)
    if usage := vf.Usage.aggregate(trace.extra_usage):
        notes["judge_usage"] = usage.model_dump(exclude_none=True)
    if info:
        notes["info"] = plain(info)


def _is_graded(sample: RolloutState) -> bool:
    return has_run(sample) and UNGRADED not in sample.metadata


def _where(sample: RolloutState) -> str:
    return f"rollout {sample.index} of {sample.env!r} in step {sample.step}"


def _refusal(sample: RolloutState, reasons: dict[str, str], keepable: set[str]) -> str:
    lines = [f"{_where(sample)} cannot be graded again:", *(f"  {name!r} {why}" for name, why in reasons.items())]
    if reasons.keys() <= keepable:
        lines.append(f"To take the stored results, and grade only the rest, add --keep {' '.join(reasons)}")
    else:
        lines.append("To score these tasks, play them anew with `harness eval`")
    return "\n".join(lines)


def graders_in(record: Json) -> set[str]:
    """Names those of one run whose results were stored."""
    in_play = (record.get(stage, {}).get("rewards", {}) for stage in ("played", "later"))
    return set(record.get("gave", ())).union(*in_play)
