"""OpenAI's Responses, without its stored state: each request brings the whole conversation."""

import base64
import functools
import itertools
import json
from collections.abc import Iterator, Mapping

import verifiers.v1 as vf
from verifiers.v1.dialects import ResponsesDialect

from harness.adapter.client import TurnOptions, TurnResult
from harness.adapter.dialects.exchange import SAMPLING_FIELDS, THINKING_FIELD, Exchange, event
from harness.adapter.dialects.fields import Fields, Json, Refusal, check_kind, check_parts, objects, typed
from harness.adapter.dialects.responses_stream import stream_events
from harness.adapter.replies import json_text
from harness.chat.quirks import is_object
from harness.runtime.logs import warn_once

_TEXT_PARTS = ("input_text", "output_text")
_PARTS = (*_TEXT_PARTS, "input_image")
_CALLS = ("function_call", "custom_tool_call")
_ITEMS = ("message", None, "reasoning", *_CALLS, *(f"{kind}_output" for kind in _CALLS))
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""A chat template knows only functions, so a custom tool is shown as one that takes its text."""
_SEALED = "reasoning.encrypted_content"


class Responses(Exchange, ResponsesDialect):
    """This reads a request of the Responses API, and writes the reply in that form."""

    title = "Responses"
    prompt_field = "input"
    fields = Fields(
        honoured=(
            *("instructions", "input", "tools", "tool_choice", "parallel_tool_calls", "stream"),
            *("max_output_tokens", "include", "text.format", THINKING_FIELD),
        ),
        overruled=(*SAMPLING_FIELDS, "reasoning", "text.verbosity"),
        harmless=(
            *("model", "user", "metadata", "client_metadata", "store", "stream_options", "service_tier"),
            *("safety_identifier", "max_tool_calls"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        ),
        only={"top_logprobs": 0, "truncation": "disabled", "background": False},
    )
    _native_tools: dict[str, vf.Tool]
    """By the name that the model sees."""

    def read(self, body: Json) -> tuple[vf.Request, TurnOptions]:
        if "message.output_text.logprobs" in (typed(body, "include", list) or ()):
            raise Refusal("include", "asks for logprobs, which only chat completions give")
        items = [{"role": "user", "content": body["input"]}] if isinstance(body.get("input"), str) else _items(body)
        parse = functools.partial(ResponsesDialect.parse_request, self)
        request = parse({"tools": _offered(body)})
        parts = [{"instructions": typed(body, "instructions", str)}, *({"input": part} for part in _parted(items))]
        request.messages = self.parse_cache.read(parts, lambda part: parse(part).messages)
        self._native_tools = {_flat_name(tool.namespace, tool.name): tool for tool in request.tools or ()}
        request.tools = [_as_function(name, tool) for name, tool in self._native_tools.items()]
        options = TurnOptions(
            max_tokens=typed(body, "max_output_tokens", int),
            parallel_calls=typed(body, "parallel_tool_calls", bool) is not False,
        )
        match body.get("tool_choice") or "auto":
            case "auto" | "none" | "required" as calls:
                options.calls = calls
            case {"type": "function" | "custom", "name": str(name)}:
                options.calls = "required"
                options.required_tool = name
            case _:
                raise Refusal("tool_choice", 'must be "auto", "none", "required" or one tool')
        return request, options

    def write(self, answer: TurnResult, body: Json) -> Json:
        response = answer.response
        message = response.message
        assert response.usage
        key = response.id.removeprefix("chatcmpl-")
        is_cut = response.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        output: list[Json] = []
        if thought := message.reasoning_content:
            content = [{"type": "reasoning_text", "text": thought}]
            output.append({"type": "reasoning", "id": f"rs_{key}", "summary": [], "content": content})
            if _SEALED in (body.get("include") or ()):  # Some clients send back nothing else.
                output[-1]["encrypted_content"] = base64.b64encode(thought.encode()).decode()
        if message.content or not message.tool_calls:
            part: Json = {"type": "output_text", "text": message.content or "", "annotations": [], "logprobs": []}
            output.append(
                {"type": "message", "id": f"msg_{key}", "role": "assistant", "status": status, "content": [part]}
            )
        output += map(self._call_item, message.tool_calls or ())
        return {
            "id": f"resp_{key}",
            "object": "response",
            "created_at": 0,
            "model": response.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": self.options.parallel_calls,
            "usage": {
                "input_tokens": response.usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": response.usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": response.usage.total_tokens,
            },
        }

    def _call_item(self, call: vf.ToolCall) -> Json:
        tool = self._native_tools.get(call.name) or vf.Tool(name=call.name)
        item = {"id": f"fc_{call.id}", "call_id": call.id, "name": tool.name, "status": "completed"}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.type == "custom" and is_object(call.arguments):
            match json.loads(call.arguments):
                case {"input": str(text), **others} if not others:
                    return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": call.arguments}

    def overflow_as_event(self, headers: Mapping[str, str]) -> bytes | None:
        """Codex sheds history, to ask for a summary again, only on this event. SDKs' users catch a 400."""
        if not (self.overflow and any(name.lower().startswith("x-codex-") for name in headers)):
            return None
        failed = {"object": "response", "status": "failed"} | self.write_overflow(self.overflow)
        return event("response.failed", sequence_number=0, response=failed)

    def stream_events(self, raw: Json) -> list[bytes]:
        return stream_events(raw)


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _as_function(name: str, tool: vf.Tool) -> vf.Tool:
    if tool.type == "function":
        return tool.model_copy(update={"name": name})
    grammar = ((tool.model_extra or {}).get("format") or {}).get("definition")
    description = f"{tool.description}\n\nThe grammar of `input`:\n{grammar}" if grammar else tool.description
    return vf.Tool(name=name, description=description, parameters=_FREE_TEXT)


def _offered(body: Json) -> list[Json]:
    tools = []
    for where, tool in objects(body, "tools"):
        if str(tool.get("type")).startswith("web_search"):  # Codex offers it unasked.
            warn_once("the agent offers OpenAI's hosted web search, which the model is not shown")
            continue
        members = objects(tool, "tools", f"{where}.") if tool.get("type") == "namespace" else [(where, tool)]
        for place, member in members:
            check_kind(place, member.get("type"), ("function", "custom"))
        tools.append(tool)
    return tools


def _items(body: Json) -> list[Json]:
    return [_item(where, item) for where, item in objects(body, "input")]


def _parted(items: list[Json]) -> Iterator[list[Json]]:
    """Cut after the others' messages, and between two turns of the assistant, which Verifiers' parser would join."""
    start = 0
    for number, (before, item) in enumerate(itertools.pairwise(items), 1):
        is_anothers = before.get("role") in ("system", "developer", "user") or "output" in before
        begins_a_reply = item.get("role") == "assistant" or item.get("type") == "reasoning"
        if is_anothers or (before.get("role") == "assistant" and begins_a_reply):
            yield items[start:number]
            start = number
    yield items[start:]


def _item(where: str, item: Json) -> Json:
    """Returns the one form that Verifiers' parser reads as the message that we made."""
    kind = item.get("type")
    check_kind(where, kind, _ITEMS)
    if kind in _CALLS:
        name = _flat_name(item.get("namespace"), item["name"])
        arguments = item["arguments"] if kind == "function_call" else json_text({"input": item["input"]})
        return {"type": "function_call", "call_id": item["call_id"], "name": name, "arguments": arguments}
    if kind == "reasoning":
        return {"type": kind, "content": item.get("content") or _unsealed(where, item) or item.get("summary")}
    if kind in ("message", None):
        check_kind(where, item.get("role"), ("system", "developer", "user", "assistant"), "role")
        check_parts(item, "content", f"{where}.", _PARTS if item["role"] == "user" else _TEXT_PARTS)
    else:
        check_parts(item, "output", f"{where}.", _PARTS)
    return item


def _unsealed(where: str, item: Json) -> list[Json]:
    try:
        text = base64.b64decode(item.get("encrypted_content") or "", validate=True).decode()
    except ValueError:
        raise Refusal(f"{where}.encrypted_content", "is not from this endpoint") from None
    return [{"text": text}] if text else []
