"""A finished Verifiers episode, as samples. Verifiers calls some runs fine whose reward cannot be trusted."""

from typing import TYPE_CHECKING

import verifiers.v1 as vf
from verifiers.v1 import graph
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.env import RunSlot

from harness.adapter.client import CONTEXT_FULL, EngineClient
from harness.adapter.run import AgentRun
from harness.state import RolloutState, Status, fail

if TYPE_CHECKING:
    from harness.adapter.runner import EpisodeRunner

SANDBOX_LIMIT = "sandbox_limit"
_LIMITS = (
    SANDBOX_LIMIT,
    "max_turns",
    "max_input_tokens",
    "max_output_tokens",
    "max_total_tokens",
    "compaction_failed",
    CONTEXT_FULL,
)
_CAUSES = {
    "SandboxError": "sandbox",
    "ToolsetError": "tool",
    "ProviderError": "endpoint",
    "HarnessError": "agent",
    "InterceptionError": "agent",
}


def to_samples(runner: "EpisodeRunner", slot: RunSlot, runs: dict[str, AgentRun]) -> list[RolloutState]:
    """At least one, so that an episode is counted whatever became of it."""
    clients = {key: run.client for key, run in runs.items() if isinstance(run.client, EngineClient)}
    samples = [
        _sample(trace, clients.get(trace.id), runner.args.sampling.temperature)
        for trace in slot.traces
        if trace.agent.trainable and runner.seats[trace.agent.name].plays_the_model
    ]
    fault = slot.episode and _fault(runner.env, slot.episode, clients)
    if not samples:
        samples, fault = [RolloutState()], fault or ("environment", "the episode ran no trainable agent")
    for sample in samples if fault else ():
        assert fault
        fail(sample, *fault)
    return samples


def _sample(trace: vf.Trace, client: EngineClient | None, temperature: float) -> RolloutState:
    rewards = {name: None if reward is None else reward.score for name, reward in trace.rewards.items()}
    sample = RolloutState(
        agent=trace.agent.name,
        reward=trace.reward if rewards and None not in rewards.values() else None,
        rewards=rewards,
        metrics=dict(trace.metrics),
        branches=client.token_log.branches if client else [],
        messages=[message_to_wire(m) for m in graph.path(trace, len(trace.nodes) - 1)] if trace.nodes else [],
        metadata={"turns": trace.num_turns, "stop": trace.stop_condition},
    )
    if client and client.sampling.temperature != temperature:
        sample.metadata["sampling_temperature"] = client.sampling.temperature
    if trace.stop_condition in _LIMITS:
        sample.status, sample.cause = Status.TRUNCATED, trace.stop_condition
    elif any(call.finish_reason == "length" for call in trace.calls):
        sample.status, sample.cause = Status.TRUNCATED, "max_tokens"
    return sample


def _fault(env: vf.Env, episode: vf.Episode, clients: dict[str, EngineClient]) -> tuple[str, str] | None:
    """The cause and message of the first fault. `ok` decides: a retried success still lists errors."""
    complete = env.complete(episode)
    for trace in episode.traces:
        if (client := clients.get(trace.id)) and client.fault:
            return client.fault
        if trace.is_timeout:
            graded = trace.stop_condition in ("scoring_timeout", "finalize_timeout")
            return "grader_timeout" if graded else "deadline", str(trace.stop_condition)
        if not trace.ok and (error := trace.last_error) and (trace.agent.trainable or not complete):
            stage = "grader" if trace.timing.finalize.start else "environment"
            return _CAUSES.get(error.type, stage), error.message
    if complete:
        return None
    error = episode.last_error
    if episode.is_timeout or error is None:
        return "deadline" if error else "environment", error.message if error else "the episode is incomplete"
    return _CAUSES.get(error.type, "grader" if ".finalize()" in error.message else "environment"), error.message
