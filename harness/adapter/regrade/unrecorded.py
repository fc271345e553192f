"""Rebuilds traces from samples alone, for formats 1 and 2. They hold a run's last conversation and little else."""

import ast
import inspect
import textwrap
from collections.abc import Mapping

import verifiers.v1 as vf
from verifiers.v1.acp import ACPHarness
from verifiers.v1.dialects.chat import parse_message

from harness.adapter.agent_run import InProcessAgent, opening_messages
from harness.adapter.conversations import tools_of
from harness.adapter.failures import GRADER_TIMEOUTS
from harness.adapter.regrade.traces import NEVER_STORED_OF_A_CALL, StoredRun, TraceBuilder
from harness.adapter.regrade.unstored import PartlyStored
from harness.adapter.seats import Seat
from harness.config.functions import import_function
from harness.errors import UsageError
from harness.state import RolloutState, conversations_of, turn_count
from harness.state.conversations import is_sampled, unmarked
from harness.state.rewards import PROBLEM

_OF_THE_LAST_CONVERSATION = ("messages", "last_message", "transcript")


def unrecorded_run(sample: RolloutState, task: vf.Task, seats: Mapping[str, Seat], builder: TraceBuilder) -> StoredRun:
    refusals = builder.refusals
    if PROBLEM in sample.metadata or sample.agent not in seats or (len(seats) > 1 and not _opens_with(sample, task)):
        raise UsageError(f"step {sample.step} does not hold the task that the seat {sample.agent!r} was given")
    agent = seats[sample.agent].agent
    *earlier, conversation = conversations_of(sample)
    trace = builder.empty_trace(task, sample.agent, True, None)
    trace.tools = tools_of(sample.tools)
    for number, message in enumerate(conversation):
        parent, tools = (number - 1, []) if number else (None, trace.tools)
        said = parse_message(unmarked(message))
        trace.nodes.append(builder.node(parent=parent, tools=tools, message=said, sampled=is_sampled(message)))
        if is_sampled(message):
            unknown = (*NEVER_STORED_OF_A_CALL, "finish_reason", "usage")
            trace.calls.append(refusals.withhold(vf.ModelCall(node=number), "a call", unknown))
    trace.metrics = dict(sample.metrics)
    trace.info = PartlyStored({PartlyStored.REST: refusals.stand_in("trace.info")})
    stop = sample.metadata.get("stop")
    is_overwritten = stop in GRADER_TIMEOUTS or str(stop).endswith("error")
    trace.stop_condition = None if is_overwritten else stop
    trace.is_timeout = stop == "agent_timeout"
    trace.is_completed = True

    lost = ["request_rewrites", "response_rewrites", *(["stop_condition"] if is_overwritten else [])]
    lost += [] if sample.task_data else ["tools"]  # Format 1 has neither.
    has_every_reply = trace.num_turns == turn_count(sample)
    known = {name: getattr(trace, name) for name in _OF_THE_LAST_CONVERSATION} if conversation else {}
    if has_every_reply:
        known["assistant_messages"] = trace.assistant_messages
    if _may_answer_by_itself(agent):
        lost.append("root_reply")
    elif has_every_reply or (conversation and is_sampled(conversation[-1])):
        known["last_reply"] = trace.last_reply
    only_adds = len(sample.branches) <= 1 or (isinstance(agent, InProcessAgent) and agent.is_built_in)
    if earlier or not (has_every_reply and only_adds):
        vars(trace).update(known, num_turns=turn_count(sample))
        lost += ["nodes", "calls"]
    refusals.withhold(trace, "trace", lost)
    gave = {name: value for name, value in (sample.metrics | sample.rewards).items() if value is not None}
    return StoredRun(task, trace, {"gave": gave}, sample)


def _opens_with(sample: RolloutState, task: vf.Task) -> bool:
    opening = list(map(parse_message, opening_messages(task.data)))
    return bool(opening) and list(map(parse_message, sample.messages[: len(opening)])) == opening


def _may_answer_by_itself(agent: vf.Harness) -> bool:
    """Such an agent's answer takes the place of the model's last reply. A function gives one by returning it."""
    if agent.config.id != "function":
        return isinstance(agent, ACPHarness)
    try:
        function = import_function(getattr(agent.config, "path"), "harness.path")  # noqa: B009 (a loop's own config)
        source = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return True
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(source))
