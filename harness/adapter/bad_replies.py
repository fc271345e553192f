"""Tells whether an agent that crashed, or sent a request that cannot be served, was looking at a bad reply."""

import contextlib

import verifiers.v1 as vf

from harness.adapter.output_format import OutputFormat, fits, format_in, read_format
from harness.adapter.replies import is_malformed
from harness.errors import causes_of
from harness.runtime.error_text import describe


def latest_answered(calls: list[vf.ModelCall]) -> list[vf.ModelCall]:
    """Returns the answered calls that no other was started after. An agent may have had several at once."""
    last_start = max((call.time.start for call in calls), default=0)
    return [call for call in calls if call.node is not None and call.time.end >= last_start]


def follows_a_bad_reply(trace: vf.Trace) -> bool:
    answered = [call for call in trace.calls if call.node is not None]
    return any(call.finish_reason == "length" or is_bad(trace, call) for call in latest_answered(answered))


def is_bad(trace: vf.Trace, call: vf.ModelCall) -> bool:
    """A reply is bad if it is empty, misses the format that was asked for, or has a call that fits no offered tool."""
    assert call.node is not None
    reply = trace.nodes[call.node].message
    assert isinstance(reply, vf.AssistantMessage)
    if reply.tool_calls:
        schemas = {tool.name: tool.parameters or {} for tool in trace.tools}
        return any(
            is_malformed(each) or each.name not in schemas or not fits(each.arguments, schemas[each.name])
            for each in reply.tool_calls
        )
    text = (reply.content or "").strip()
    return not (asked.is_met_by(text) if (asked := _format_of(call)) else text)


def could_not_read_a_reply(trace: vf.Trace, error: BaseException) -> bool:
    """Says whether a parser has refused a reply that had a format. An agent's may ask more than its schema says."""
    with_a_format = [call for call in trace.calls if call.node is not None and _format_of(call)]
    told = " ".join(map(describe, causes_of(error)))  # Of a program there is only the text.
    if "ValidationError" in told:
        return bool(with_a_format)
    return "JSONDecodeError" in told and any(is_bad(trace, call) for call in with_a_format)


def _format_of(call: vf.ModelCall) -> OutputFormat | None:
    with contextlib.suppress(ValueError):  # An endpoint may know formats that we do not.
        if call.sampling:
            return read_format(format_in(call.sampling.model_dump())[1])
    return None
