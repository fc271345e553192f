"""Anthropic's Messages."""

import json
from collections.abc import Iterator

import verifiers.v1 as vf
from verifiers.v1.dialects import AnthropicDialect
from verifiers.v1.dialects.anthropic import parse_content, parse_messages

from harness.adapter.client import TurnOptions, TurnResult
from harness.adapter.dialects.exchange import SAMPLING_FIELDS, THINKING_FIELD, Exchange, event
from harness.adapter.dialects.fields import Fields, Json, check_kind, check_parts, objects, stop_strings, typed
from harness.adapter.rejections import ContextOverflow
from harness.adapter.replies import json_text
from harness.chat.quirks import is_object

_BLOCKS = {"system": ("text",), "user": ("text", "image", "tool_result"), "assistant": ("text", "thinking", "tool_use")}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code sends it as a system block. It is for Anthropic's servers, and can change within a conversation."""


class Messages(Exchange, AnthropicDialect):
    """This reads a request of Anthropic's API, and writes the reply in that form."""

    title = "Anthropic Messages"
    continues_a_last_reply = True
    fields = Fields(
        honoured=(
            *("system", "messages", "tools", "tool_choice", "stream", "stop_sequences", "max_tokens"),
            *("output_config.format", THINKING_FIELD),
        ),
        overruled=(*SAMPLING_FIELDS, "thinking", "output_config.effort"),
        harmless=("model", "metadata", "service_tier", "cache_control", "inference_geo", "speed"),
        only={"context_management.edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )

    def read(self, body: Json) -> tuple[vf.Request, TurnOptions]:
        messages = [*_system(body), *self.parse_cache.read(objects(body, "messages"), lambda pair: _messages(*pair))]
        for where, tool in objects(body, "tools"):
            check_kind(where, tool.get("type"), ("custom", None))
        tools = [{key: value for key, value in tool.items() if value is not None} for _, tool in objects(body, "tools")]
        choice = typed(body, "tool_choice", dict) or {"type": "auto"}
        options = TurnOptions(
            max_tokens=typed(body, "max_tokens", int),
            stop=stop_strings(body, "stop_sequences"),
            parallel_calls=not choice.get("disable_parallel_tool_use"),
        )
        check_kind("tool_choice", choice.get("type"), ("auto", "none", "any", "tool"))
        options.calls = choice["type"] if choice["type"] in ("auto", "none") else "required"
        options.required_tool = choice["name"] if choice["type"] == "tool" else ""
        return vf.Request(
            messages=messages, tools=AnthropicDialect.parse_request(self, {"tools": tools}).tools
        ), options

    def write(self, answer: TurnResult, body: Json) -> Json:
        response = answer.response
        message = response.message
        assert response.usage and response.finish_reason
        blocks: list[Json] = []
        if message.reasoning_content:  # Clients drop a thought that has no signature.
            blocks.append({"type": "thinking", "thinking": message.reasoning_content, "signature": "unsigned"})
        if message.content or not message.tool_calls:
            blocks.append({"type": "text", "text": message.content or ""})
        for call in message.tool_calls or ():
            arguments = json.loads(call.arguments) if is_object(call.arguments) else {"malformed": call.arguments}
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        stopped = answer.stop_string if response.finish_reason == "stop" else None
        reason = "stop_sequence" if stopped else _STOP_REASONS[response.finish_reason]
        if response.finish_reason == "length" and response.usage.total_tokens >= self._client.context_length:
            reason = "model_context_window_exceeded"
        return {
            "id": response.id.replace("chatcmpl-", "msg_"),
            "type": "message",
            "role": "assistant",
            "model": response.model,
            "content": blocks,
            "stop_reason": reason,
            "stop_sequence": stopped,
            "usage": {"input_tokens": response.usage.prompt_tokens, "output_tokens": response.usage.completion_tokens},
        }

    def write_overflow(self, overflow: ContextOverflow) -> Json:
        """Claude Code reads both numbers, to know how much it must shed."""
        message = f"prompt is too long: {overflow.tokens} tokens > {overflow.limit - 1} maximum"
        return AnthropicDialect().error_body(message)

    def error_body(self, message: str) -> Json:
        body = super().error_body(message)
        if message.startswith("`thread`"):  # On this code, Anthropic's SDK goes on to send whole conversations.
            body["error"]["details"] = {"error_code": "thread_unsupported_request"}
        return body

    def stream_events(self, raw: Json) -> list[bytes]:
        ending = {key: raw[key] for key in ("stop_reason", "stop_sequence")}
        head: Json = raw | dict.fromkeys(ending) | {"content": [], "usage": raw["usage"] | {"output_tokens": 0}}
        return [
            event("message_start", message=head),
            *(each for index, block in enumerate(raw["content"]) for each in _block_events(index, block)),
            event("message_delta", delta=ending, usage=raw["usage"]),
            event("message_stop"),
        ]


def _system(body: Json) -> vf.Messages:
    check_parts(body, "system", "", ("text",))
    system = body.get("system")
    if isinstance(system, list):
        system = [block for block in system if not block["text"].startswith(_BILLING_HEADER)]
    return parse_messages({"system": system})


def _messages(where: str, native: Json) -> vf.Messages:
    """A user's turn with tool results is several."""
    role = native.get("role")
    check_kind(where, role, tuple(_BLOCKS), "role")
    check_parts(native, "content", f"{where}.", _BLOCKS[native["role"]])
    if role == "system":
        return [vf.SystemMessage(content=parse_content(native["content"]))]
    blocks = [] if isinstance(native["content"], str) else list(objects(native, "content", f"{where}."))
    for place, block in blocks:
        if block["type"] == "tool_result":
            check_parts(block, "content", f"{place}.", ("text", "image", "tool_reference"))
            if isinstance(block.get("content"), list):
                block["content"] = list(map(_without_reference, block["content"]))
    messages = parse_messages({"messages": [native]})
    for message in messages:
        if isinstance(message, vf.AssistantMessage):
            for call in message.tool_calls or ():
                call.arguments = json_text(json.loads(call.arguments))
    return messages


def _without_reference(part: Json) -> Json:
    """A search for tools answers with references. Every tool is shown from the start, so the name will do."""
    return {"type": "text", "text": part["tool_name"]} if part["type"] == "tool_reference" else part


def _block_events(index: int, block: Json) -> Iterator[bytes]:
    if block["type"] == "tool_use":
        empty: Json = block | {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    else:
        texts = [key for key in block if key != "type"]
        empty = block | dict.fromkeys(texts, "")
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in texts]
    yield event("content_block_start", index=index, content_block=empty)
    for delta in deltas:
        yield event("content_block_delta", index=index, delta=delta)
    yield event("content_block_stop", index=index)
