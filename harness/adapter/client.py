"""Verifiers' model client, over an engine. One serves one run, and keeps its tokens."""

import functools
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import verifiers.v1 as vf
from renderers.base import ParsedToolCall, ToolCallParseStatus
from verifiers.v1.clients.train import serialize_completion, tool_to_wire
from verifiers.v1.dialects import ChatDialect, Dialect
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.graph import PendingTurn
from verifiers.v1.types import content_text

from harness.adapter.token_log import Span, TokenLog
from harness.engines.protocol import Engine, Sampling
from harness.errors import EngineError, describe
from harness.models.chat_format import ChatFormat
from harness.models.template import Wire
from harness.seeds import derive_seed

log = logging.getLogger(__name__)

CONTEXT_FULL = "context_length"
MALFORMED_CALL = "malformed_tool_call"

_RUN_DECIDES = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "response_format"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class Fault(NamedTuple):
    """Why a run's reward cannot be trusted."""

    cause: str
    message: str


@dataclass(frozen=True)
class _Anchor:
    """A sampled message, from which a later prompt may go on."""

    message: vf.AssistantMessage  # Held so that its id() stays its own.
    span: Span
    shown: list[int] | None
    """The reply as the agent saw it, if a stop string cut it."""
    reasoned: bool
    """Whether the ids up to here may hold reasoning, which some templates drop."""


class EngineClient(vf.Client):
    def __init__(self, engine: Engine, chat: ChatFormat, sampling: Sampling, seed: int, affinity: int) -> None:
        self.token_log = TokenLog()
        self.sampling = sampling
        self.fault: Fault | None = None
        """It fails the run even if the agent swallows the error."""
        self._engine = engine
        self._chat = chat
        self._seed = seed
        self._affinity = affinity
        self._anchors: dict[int, _Anchor] = {}
        self._calls = 0

    async def reply(self, turn: PendingTurn, asked: Mapping[str, Any]) -> vf.Response:
        """The model's next message. `asked` is the agent's request, of which only some fields count."""
        try:
            return await self._reply(turn, self._sampling(asked))
        except vf.ProviderError:
            raise
        except Exception as error:
            raise self._fail("engine" if isinstance(error, EngineError) else "template", describe(error)) from None

    async def _reply(self, turn: PendingTurn, sampling: Sampling) -> vf.Response:
        tools = [tool_to_wire(tool) for tool in turn.tools] or None
        if tools and not self._chat.shows_tools:
            raise self._fail("template", "the agent offers tools, which the chat template cannot show")
        prompt, reasoned = await self._prompt(turn, tools)
        if len(prompt) >= self._engine.context_length:
            text = f"{len(prompt)} prompt tokens fill the maximum context length, {self._engine.context_length}"
            if not self.token_log.branches:
                raise self._fail("prompt_too_long", text)
            turn.trace.stop(CONTEXT_FULL)
            raise vf.ProviderError(text, status_code=400)
        sampling.streams_from = self.token_log.streams_known(prompt)
        generated = await self._engine.generate(prompt, sampling, affinity=self._affinity)
        span = self.token_log.record(prompt, generated)
        shown = self._chat.cut_at_stop(generated.tokens, sampling.stop) if sampling.stop else None
        parsed = await self._chat.parse(generated.tokens if shown is None else shown, prompt, tools)
        finished = generated.finish_reason == "stop"
        # A call that the token limit cut short is no call. Any other bad one is answered with an error.
        attempts = [c for c in parsed.tool_calls if finished or c.status != ToolCallParseStatus.UNCLOSED_BLOCK]
        message = vf.AssistantMessage(
            content=parsed.content or None,
            reasoning_content=parsed.reasoning_content or None,
            tool_calls=[_tool_call(call, number) for number, call in enumerate(attempts)] or None,
        )
        self._anchors[id(message)] = _Anchor(message, span, shown, reasoned or bool(parsed.reasoning_content))
        return vf.Response(
            id=f"chatcmpl-{turn.trace.id}-{self._calls}",
            created=0,
            model=turn.trace.agent.config.model or "",
            message=message,
            finish_reason="length" if not finished else "tool_calls" if attempts else "stop",
            usage=vf.Usage(prompt_tokens=len(prompt), completion_tokens=len(generated.tokens)),
        )

    async def _prompt(self, turn: PendingTurn, tools: list[Wire] | None) -> tuple[list[int], bool]:
        """The ids to send, and whether they may hold reasoning."""
        # Go on from the latest reply of ours, so that its sampled ids stay as they are.
        for position in reversed(range(len(turn.prefix_node_ids))):
            # A reply that the environment rewrote is another object, so it anchors nothing.
            if anchor := self._anchors.get(id(turn.trace.nodes[turn.prefix_node_ids[position]].message)):
                tail = [_wire(message) for message in turn.prompt[position + 1 :]]
                reply = anchor.span.reply() if anchor.shown is None else anchor.shown
                ids = await self._chat.extend(anchor.span.prompt(), reply, tail, tools, reasoned=anchor.reasoned)
                if ids:
                    return ids, anchor.reasoned
                break
        messages = [_wire(message) for message in turn.prompt]
        return await self._chat.render(messages, tools), any("reasoning_content" in m for m in messages)

    def _sampling(self, asked: Mapping[str, Any]) -> Sampling:
        self._calls += 1
        update: dict[str, Any] = {"seed": derive_seed(self._seed, self._calls)}
        if limit := asked.get("max_completion_tokens") or asked.get("max_tokens"):
            update["max_tokens"] = max(1, min(int(limit), self.sampling.max_tokens))
        if stop := asked.get("stop"):
            stops = [stop] if isinstance(stop, str) else stop
            update["stop"] = [*self.sampling.stop, *filter(None, stops)]
        for key, value in asked.items():
            if key in _RUN_DECIDES and value not in (None, getattr(self.sampling, key, None)):
                _note_ignored(key)
        return self.sampling.model_copy(update=update)

    def _fail(self, cause: str, message: str) -> vf.ProviderError:
        self.fault = self.fault or Fault(cause, message)
        return vf.ProviderError(message, status_code=400)  # No SDK retries a 400, and the engine has already.

    async def get_response(
        self,
        dialect: Dialect,
        body: dict[str, Any],
        sampling: vf.SamplingConfig,
        session_id: str | None = None,
        turn: PendingTurn | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> vf.Response:
        """For agents that call over HTTP."""
        if not isinstance(dialect, ChatDialect):
            raise self._fail("agent", f"the engine serves chat completions, not {type(dialect).__name__}")
        assert turn
        response = await self.reply(turn, body)
        response.raw = serialize_completion(response, response.model)
        return response


@functools.cache
def _note_ignored(key: str) -> None:
    log.warning("the agent asks for its own %s; the run's sampling settings win", key)


def _wire(message: vf.Message) -> Wire:
    if isinstance(message.content, list) and any(part.type != "text" for part in message.content):
        raise ValueError("messages hold text only, not images")
    return message_to_wire(message) | {"content": content_text(message.content)}


def _tool_call(call: ParsedToolCall, number: int) -> vf.ToolCall:
    arguments = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments or {})
    if not isinstance(call.name, str) or not call.name:
        return vf.ToolCall(id=f"call_{number}", name=MALFORMED_CALL, arguments=call.raw)
    name = call.name.encode(errors="replace").decode()  # JSON can spell half a surrogate pair.
    return vf.ToolCall(id=call.id or f"call_{number}", name=name, arguments=arguments)
