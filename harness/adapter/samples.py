"""Turns a finished Verifiers episode into samples, with the verdict on its failures."""

from contextlib import suppress
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.env import RunSlot

from harness.adapter.agent_run import AgentRun
from harness.adapter.client import EngineClient
from harness.adapter.conversations import conversations_in
from harness.adapter.episode import Episode
from harness.adapter.failures import SANDBOX_LIMIT, Failures
from harness.adapter.grading_record import GRADING, LIMITS
from harness.adapter.overtime import DEADLINE
from harness.adapter.rejections import AGENT_CRASH, COMPACTION_FAILED, CONTEXT_FULL, MAX_IMAGES, Fault
from harness.algorithms.advantages import TOKEN_BUDGET
from harness.rollout.scoring import GRADER_LACKS, check_rewards, leave_ungraded, tidy_errors
from harness.runtime.redaction import scrub
from harness.state import SKIPPED, RolloutState, Status, fail
from harness.state.conversations import unmarked
from harness.state.rewards import PROBLEM
from harness.store.json_text import plain

PEER_KEY = "peer_key"
"""A key of `trace.info`, by which an environment says which runs of a seat are to be compared."""
OTHER_SEATS = "other_seats"
"""A key of `metadata`."""
_LIMITS = (SANDBOX_LIMIT, AGENT_CRASH, DEADLINE, CONTEXT_FULL, MAX_IMAGES, COMPACTION_FAILED, *LIMITS)
_NOT_THE_TASKS = (*_LIMITS, "agent_completed", "user_closed", None)
"""Stop conditions."""
_RAN_NO_AGENT = ".run() ran no agent"


def to_samples(
    slot: RunSlot, episode: Episode, fault: Fault | None, *, is_lone_run: bool = False
) -> list[RolloutState]:
    """Returns at least one, so that an episode is counted whatever became of it.

    `fault` is what fails it. `is_lone_run` says that the environment does nothing but run one agent once.
    """
    traces = [each for each in slot.traces if each.agent.trainable and episode.seats[each.agent.name].plays_the_model]
    # A run that the deadline left no turn would count in a baseline for nothing that it did.
    traces = [trace for trace in traces if trace.num_turns or trace.stop_condition != DEADLINE] or traces
    samples = _graded(slot, traces, episode, fault)
    for sample in samples:
        sample.episode = episode.number
        sample.env = episode.env.name
        if episode.group_index is not None:
            sample.group_index = episode.group_index
            sample.task = episode.task.key
    check_rewards(samples, episode.args)
    tidy_errors(samples)
    if traces and samples[0].status != Status.ABORTED:
        samples[0].metadata[GRADING] = None
        with suppress(Exception):  # A task may hold any object. Without a record, a regrade is refused.
            samples[0].metadata[GRADING] = _record(slot, episode, traces, samples, is_lone_run)
    return samples


def _record(
    slot: RunSlot, episode: Episode, traces: list[vf.Trace], samples: list[RolloutState], is_lone_run: bool
) -> dict[str, Any] | None:
    """Returns what a regrade needs besides the samples, or None if the episode was not played to a sound end."""
    recorder = episode.recorder
    ordered = recorder.order_of(slot.traces, is_lone_run=is_lone_run)
    failures = episode.failures
    if not (ordered and all(map(recorder.was_graded, ordered if failures.all_ungraded else traces))):
        return None
    if not all(trace.ok for trace in traces) and episode.seats.keys() - {trace.agent.name for trace in ordered}:
        return None  # The environment may have left a seat out because a grader failed.
    places = {trace.id: place for place, trace in enumerate(traces)}
    noted = [trace.id for trace in slot.traces if trace.id not in places and _notes(trace, episode)]
    runs = []
    for trace in ordered:
        place = places.get(trace.id)
        originals = list(run.originals) if (run := episode.runs.get(trace.id)) else []
        record = recorder.record_of(trace, None if place is None else samples[place], originals)
        runs.append(record | {"sample": place} | ({"other_seat": noted.index(trace.id)} if trace.id in noted else {}))
    return {"seed": episode.seed if episode.randomness else None, "runs": runs}


def _graded(slot: RunSlot, traces: list[vf.Trace], episode: Episode, fault: Fault | None) -> list[RolloutState]:
    samples = [_sample(trace, episode) for trace in traces]
    if slot.episode and _was_skipped(slot.episode, samples):
        return [RolloutState(status=Status.ABORTED, cause=SKIPPED)]
    if not samples:
        samples = [RolloutState()]
        fault = fault or Fault("environment", "the episode ran no trainable agent")
    others = (trace for trace in slot.traces if all(trace is not each for each in traces))
    others_notes = [{"agent": trace.agent.name} | notes for trace in others if (notes := _notes(trace, episode))]
    for sample in samples:
        if others_notes:  # A judge that is an agent has its verdict on a trace of its own.
            sample.metadata[OTHER_SEATS] = others_notes
    apply_verdict(samples, traces, episode.failures, fault)
    return samples


def apply_verdict(samples: list[RolloutState], traces: list[vf.Trace], failures: Failures, fault: Fault | None) -> None:
    for sample in samples:
        if fault:
            fail(sample, fault.cause, fault.message)
        if failures.grader_lacks:
            sample.metadata[GRADER_LACKS] = scrub(failures.grader_lacks)
    if not fault and (first_reason := next(iter(failures.ungraded.values()), failures.all_ungraded)):
        for trace, sample in zip(traces, samples, strict=True):
            # Where one run broke its own grading, the others keep what they have earned.
            if trace.id in failures.ungraded or not failures.ungraded or sample.reward is None:
                leave_ungraded(sample, *failures.ungraded.get(trace.id, first_reason))


def _was_skipped(episode: vf.Episode, samples: list[RolloutState]) -> bool:
    """Verifiers has no word for it: `run` returns without the model, or the task stops before the first turn."""
    if not episode.traces:  # Verifiers takes this for an error.
        return bool(episode.last_error and _RAN_NO_AGENT in episode.last_error.message)
    if not episode.ok or any(trace.is_timeout for trace in episode.traces):
        return False
    return all(not sample.metadata["turns"] and sample.metadata["stop"] not in _NOT_THE_TASKS for sample in samples)


def _sample(trace: vf.Trace, episode: Episode) -> RolloutState:
    run = episode.runs.get(trace.id)
    client = run.client if run and isinstance(run.client, EngineClient) else None
    conversations = conversations_in(trace, run.originals if run else {})
    sample = RolloutState(
        agent=trace.agent.name,
        branches=client.token_log.branches if client else [],
        messages=list(map(unmarked, conversations[-1])) if conversations else [],
        metadata={"turns": trace.num_turns, "stop": trace.stop_condition} | _notes(trace, episode),
        turns=client.token_log.turns if client else [],
        tools=conversations[-1].tools if conversations else [],
        conversations=conversations,
    )
    take_scores(sample, trace)
    if PEER_KEY in trace.info:
        sample.metadata[PROBLEM] = str(trace.info[PEER_KEY])
    elif trace.task.data is not episode.task.data and trace.task.hash != episode.task.hash:
        sample.metadata[PROBLEM] = trace.task.hash
    if client and client.sampling.temperature != episode.args.sampling.temperature:
        sample.metadata["sampling_temperature"] = client.sampling.temperature
    budget = run and client and _token_budget(run, client, episode.engine.context_length)
    if budget and budget != episode.args.sampling.max_tokens * trace.num_turns:  # A replay may add a length penalty.
        sample.metadata[TOKEN_BUDGET] = budget
    if limit := limit_met(trace):
        sample.status = Status.TRUNCATED
        sample.cause = limit
        sample.error = trace.info.get(AGENT_CRASH)
    return sample


def take_scores(sample: RolloutState, trace: vf.Trace) -> None:
    rewards = sample.rewards = {name: None if each is None else each.score for name, each in trace.rewards.items()}
    sample.reward = trace.reward if rewards and None not in rewards.values() else None
    if len(rewards) > 1 and sample.reward is not None:  # So that 0.2 + 0.7 + 0.1 is 1 to a user's hook too.
        sample.reward = float(f"{sample.reward:.15g}")
    sample.metrics = dict(trace.metrics)


def _token_budget(run: AgentRun, client: EngineClient, context_length: int) -> int:
    """Returns the most tokens that the run could have sampled, by all the limits on it."""
    limits = run.session.limits
    turns = limits.max_turns or 1 if run.may_go_on or run.session.trace.tools else 1
    prompt = client.token_log.turns[0].start if client.token_log.turns else 0
    room = min(context_length, limits.max_total_tokens or context_length) - prompt
    if run.outlives_its_context:
        room = (limits.max_total_tokens or turns * context_length) - prompt
    return max(1, min(turns * client.sampling.max_tokens, limits.max_output_tokens or room, room))


def _notes(trace: vf.Trace, episode: Episode) -> dict[str, Any]:
    """Returns what the environment noted of a run, and the tokens that endpoints counted for it."""
    run = episode.runs.get(trace.id)
    usages = {
        "usage": trace.usage if run and not isinstance(run.client, EngineClient) else None,
        "judge_usage": vf.Usage.aggregate(trace.extra_usage),
    }
    notes = {name: usage.model_dump(exclude_none=True) for name, usage in usages.items() if usage}
    if info := {key: value for key, value in trace.info.items() if key != AGENT_CRASH}:
        notes["info"] = plain(info)
    return notes


def limit_met(trace: vf.Trace) -> str | None:
    if trace.stop_condition in _LIMITS:
        return trace.stop_condition
    if trace.stop_condition == "agent_timeout":
        return DEADLINE
    is_cut = any(call.finish_reason == "length" and call.node is not None for call in trace.calls)
    return "max_tokens" if is_cut else None
