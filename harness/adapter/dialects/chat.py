"""OpenAI's chat completions."""

import json

import verifiers.v1 as vf
from verifiers.v1.clients.train import serialize_completion
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.dialects.chat import parse_message, parse_tools

from harness.adapter.client import TurnOptions, TurnResult
from harness.adapter.dialects.exchange import SAMPLING_FIELDS, THINKING_FIELD, Exchange
from harness.adapter.dialects.fields import Fields, Json, Refusal, check_kind, check_parts, objects, stop_strings, typed

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PARTS = dict.fromkeys(("user", "tool"), ("text", "image_url"))


class ChatCompletions(Exchange, ChatDialect):
    """This reads a chat completion request, and writes the reply in that form."""

    title = "chat completions"
    fields = Fields(
        honoured=(
            *("messages", "tools", "tool_choice", "parallel_tool_calls", "stream", "stop"),
            *("max_tokens", "max_completion_tokens", "logprobs", "response_format", THINKING_FIELD),
        ),
        overruled=(
            *(*SAMPLING_FIELDS, "min_p", "seed", "logit_bias", "reasoning_effort", "verbosity"),
            *("presence_penalty", "frequency_penalty", "repetition_penalty"),
        ),
        harmless=(
            *("model", "user", "metadata", "store", "stream_options", "service_tier", "safety_identifier"),
            *("prediction", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        ),
        only={"n": 1, "top_logprobs": 0, "modalities": ["text"]},
    )

    def read(self, body: Json) -> tuple[vf.Request, TurnOptions]:
        messages = self.parse_cache.read(objects(body, "messages"), lambda pair: [_message(*pair)])
        tools = []
        for where, tool in objects(body, "tools"):
            check_kind(where, tool.get("type"), ("function", None))
            tools.append({key: value for key, value in tool.get("function", tool).items() if value is not None})
        options = TurnOptions(
            max_tokens=typed(body, "max_completion_tokens", int) or typed(body, "max_tokens", int),
            stop=stop_strings(body, "stop"),
            parallel_calls=typed(body, "parallel_tool_calls", bool) is not False,
        )
        match body.get("tool_choice") or "auto":
            case "auto" | "none" | "required" as calls:
                options.calls = calls
            case {"function": {"name": str(name)}}:
                options.calls = "required"
                options.required_tool = name
            case _:
                raise Refusal("tool_choice", 'must be "auto", "none", "required" or one function')
        return vf.Request(messages=messages, tools=parse_tools(tools)), options

    def write(self, answer: TurnResult, body: Json) -> Json:
        completion = serialize_completion(answer.response, answer.response.model)
        if body.get("logprobs"):
            decode = self._client.chat.tokenizer.decode
            entries: list[Json] = [
                {"token": decode([token]), "logprob": logprob, "bytes": None, "top_logprobs": []}
                for token, logprob in zip(answer.generated.tokens, answer.generated.logprobs, strict=True)
            ]
            completion["choices"][0]["logprobs"] = {"content": entries}
        return completion

    def stream_events(self, raw: Json) -> list[bytes]:
        choice = dict(raw["choices"][0])
        delta = dict(choice.pop("message"))
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        chunk = raw | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
        return [f"data: {json.dumps(chunk)}\n\n".encode(), b"data: [DONE]\n\n"]


def _message(where: str, message: Json) -> vf.Message:
    check_kind(where, message.get("role"), _ROLES, "role")
    if unknown := next((key for key in ("function_call", "audio") if message.get(key)), None):
        raise Refusal(f"{where}.{unknown}")
    check_parts(message, "content", f"{where}.", _PARTS.get(message["role"], ("text",)))
    for place, call in objects(message, "tool_calls", f"{where}."):
        check_kind(place, call.get("type"), ("function", None))
    return parse_message(message | {"role": "system"} if message["role"] == "developer" else message)
