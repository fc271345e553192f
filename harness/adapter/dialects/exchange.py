"""The dialects share this handling of one request, from Verifiers' parser to our reply."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import verifiers.v1 as vf
from verifiers.v1.dialects import Dialect
from verifiers.v1.graph import PendingTurn
from verifiers.v1.types import content_text

from harness.adapter.client import EngineClient, TurnOptions, TurnResult
from harness.adapter.dialects.fields import Fields, Json, Refusal
from harness.adapter.dialects.parse_cache import ParseCache
from harness.adapter.output_format import OutputFormat, format_in, read_format
from harness.adapter.rejections import REFUSED, ContextOverflow, Fault
from harness.adapter.replies import urls_in
from harness.errors import UsageError
from harness.runtime.error_text import describe
from harness.runtime.logs import warn_once

SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
THINKING_FIELD = "chat_template_kwargs.enable_thinking"


class Exchange(Dialect[Any]):
    """An exchange reads one request and writes its reply. A subclass also derives from Verifiers' own dialect."""

    title: ClassVar[str]
    fields: ClassVar[Fields]
    prompt_field = "messages"
    continues_a_last_reply = False
    """Whether, by the API, an assistant message at the end is the start of the reply. Otherwise it is a whole turn."""

    def __init__(self, client: EngineClient, parse_cache: ParseCache) -> None:
        self.parse_cache = parse_cache
        self.options = TurnOptions()
        self.answer: TurnResult | None = None
        self.overflow: ContextOverflow | None = None
        self._client = client
        self._rewritten: vf.Request | None = None

    @abstractmethod
    def read(self, body: Json) -> tuple[vf.Request, TurnOptions]:
        """Raises a `Refusal` for what `fields` does not catch."""

    @abstractmethod
    def write(self, answer: TurnResult, body: Json) -> Json: ...

    async def respond(self, turn: PendingTurn, body: Json) -> vf.Response:
        try:
            self.answer = await self._client.reply(turn, self.options)
        except ContextOverflow as overflow:
            self.overflow = overflow
            raise
        self.answer.response.raw = self.write(self.answer, body)
        return self.answer.response

    def error_body(self, message: str) -> Json:
        return self.write_overflow(self.overflow) if self.overflow else super().error_body(message)

    def write_overflow(self, overflow: ContextOverflow) -> Json:
        """Returns the error by which the dialect's clients know a full context. This one is OpenAI's."""
        known_by = {"param": self.prompt_field, "code": "context_length_exceeded"}
        return {"error": super().error_body(str(overflow))["error"] | known_by}

    def overflow_as_event(self, headers: Mapping[str, str]) -> bytes | None:
        """Returns the request's overflow as a stream, if its client would not know it by a 400."""
        return None

    def parse_request(self, body: Json) -> vf.Request:
        """Verifiers' server answers a `ValueError` with a 400."""
        self._client.rejection = None
        try:
            request = self._rewritten or self.parse(body)
            if request.messages[-1].role == "assistant" and self.continues_a_last_reply:
                raise Refusal("messages", "ends with the start of the assistant's reply, which is not supported")
        except ValueError as error:
            self._client.rejection = Fault(REFUSED, f"a request in {self.title} was refused: {error}")
            warn_once(self._client.rejection.message)
            raise
        return request

    def parse(self, body: Json) -> vf.Request:
        try:
            return self._parse(body)
        except Refusal:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"its messages or tools are malformed: {describe(error)[:300]}") from None

    def _parse(self, body: Json) -> vf.Request:
        self.fields.check(body, self._client.sampling)
        request, self.options = self.read(body)
        if not request.messages:
            raise Refusal(self.prompt_field, "is empty")
        self._choose_thinking((body.get("chat_template_kwargs") or {}).get("enable_thinking"))
        request.tools = [_plain_tool(tool) for tool in request.tools] if request.tools else None
        offered = [tool.name for tool in request.tools or ()]
        if self.options.calls == "required" and not (offered and self.options.required_tool in ("", *offered)):
            raise Refusal("tool_choice", "requires a tool that is not among `tools`")
        self._make_plain(request.messages)
        request.messages = self._client.formats.shown_in(request.messages, _output_format(body))
        return request

    def _choose_thinking(self, wanted: object) -> None:
        chat = self._client.chat
        if wanted is None or wanted == chat.config.enable_thinking:
            return
        if not isinstance(wanted, bool) or chat.config.enable_thinking is not None:
            raise Refusal(THINKING_FIELD, "must be a boolean that agrees with the run's renderer.enable_thinking")
        try:
            self.options.chat = chat.with_thinking(wanted)
        except UsageError as error:
            raise Refusal(THINKING_FIELD, f"cannot be honoured: {error}") from None

    def _make_plain(self, messages: vf.Messages) -> None:
        """Take out what only a dialect has, so that a reply that comes back equals the one that we made."""
        names: dict[str, str] = {}
        for position, message in enumerate(messages):
            if message.role == "assistant":
                if message.provider_state is not None:
                    message.provider_state = None
                self._client.replies.restore(message, position)
                names |= {call.id: call.name for call in message.tool_calls or ()}
                continue
            if not isinstance(message.content, str) and not urls_in([message]):
                message.content = content_text(message.content)
            if message.role == "tool" and not message.name:
                message.name = names.get(message.tool_call_id)

    def apply_overrides(self, body: Json, model: str, sampling: vf.SamplingConfig) -> Json:
        if not isinstance(body, dict):
            raise ValueError("the body must be a JSON object")
        return body | {"model": model}

    def rewrite_request(self, body: Json, before: vf.Request, after: vf.Request) -> None:
        """Nothing reads the body's messages again, so an interceptor's changes need not be written into it."""
        self._rewritten = after

    def mediate_external_capabilities(self, body: Json, policy: object) -> tuple[Json, list[str]]:
        """An engine fetches nothing, so a task's network rules have nothing to take out."""
        return body, []


def _output_format(body: Json) -> OutputFormat | None:
    field, asked = format_in(body)
    try:
        return read_format(asked)
    except ValueError as error:
        raise Refusal(field, str(error)) from None


def _plain_tool(tool: vf.Tool) -> vf.Tool:
    return vf.Tool(name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict or None)


def event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()
