"""Takes one run's turns on the engine: messages in, a message out, and every token kept."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import verifiers.v1 as vf
from renderers.base import ToolCallParseStatus
from verifiers.v1.clients.train import tool_to_wire
from verifiers.v1.graph import PendingTurn

from harness.adapter.bad_replies import follows_a_bad_reply
from harness.adapter.output_format import ShownFormats
from harness.adapter.prompts import Anchor, Prompts
from harness.adapter.rejections import AGENT_CRASH, CONTEXT_FULL, MAX_IMAGES, ContextOverflow, Fault, PromptTooLong
from harness.adapter.replies import Replies, urls_in
from harness.adapter.token_log import Span, TokenLog
from harness.chat.format import ChatFormat
from harness.chat.protocol import Tools
from harness.engines.protocol import Engine, Generation, Sampling
from harness.errors import BadImage, EngineError
from harness.models.vision.encoder import TooManyImages
from harness.runtime.activity import current_activity
from harness.runtime.error_text import describe
from harness.runtime.seeds import derive_seed
from harness.state import Mode


@dataclass(kw_only=True)
class TurnOptions:
    """An agent may decide these about one turn, in whichever dialect it says so."""

    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    calls: Literal["auto", "none", "required"] = "auto"
    required_tool: str = ""
    parallel_calls: bool = True
    chat: ChatFormat | None = None
    """In place of the run's."""
    max_prompt_tokens: int | None = None
    """A longer prompt counts as an overflow, as one that fills the context does."""


class TurnResult(NamedTuple):
    """This is one reply, as Verifiers takes it and as the engine gave it."""

    response: vf.Response
    generated: Generation
    stop_string: str | None
    as_sampled: vf.AssistantMessage
    """The response's message, unless that lacks some of the calls."""
    log: Callable[[], None]
    """Adds the reply to the run's tokens. Only one that reaches the agent is trained."""


class EngineClient:
    """The client turns one run's messages into prompts, samples the replies, and logs every token."""

    def __init__(
        self, engine: Engine, chat: ChatFormat, sampling: Sampling, seed: int, affinity: int, mode: Mode
    ) -> None:
        self.chat = chat
        self.sampling = sampling
        self.token_log = TokenLog()
        self.replies = Replies(chat.image_encoder, restores_reasoning=chat.config.thinking_retention is not None)
        self.formats = ShownFormats()
        self.fault: Fault | None = None
        """It fails the run even if the agent swallows the error."""
        self.rejection: Fault | None = None
        """Why the agent's latest request got no reply, if another request might."""
        self.session = engine.open_session(mode)
        self._activity = current_activity()
        """An agent's requests over HTTP arrive outside its episode's context."""
        self._engine = engine
        self._seed = seed
        self._affinity = affinity
        self._prompts = Prompts(self.replies)
        self._calls = 0

    @property
    def queued_s(self) -> float:
        return self.session.queued_s

    @property
    def waited_s(self) -> float:
        return self.session.waited_s

    @property
    def context_length(self) -> int:
        return self._engine.context_length

    async def reply(self, turn: PendingTurn, options: TurnOptions) -> TurnResult:
        self.rejection = None
        try:
            answer = await self._reply(turn, options)
        except TooManyImages as error:
            self.rejection = Fault(MAX_IMAGES, str(error))
            raise PromptTooLong(str(error)) from None
        except ContextOverflow as error:
            self.rejection = Fault(CONTEXT_FULL, str(error))
            raise
        except vf.ProviderError:
            raise
        except BadImage as error:
            raise self._fail("bad_image", str(error)) from None
        except EngineError as error:
            raise self._fail("engine", describe(error)) from None
        except Exception as error:
            if not (follows_a_bad_reply(turn.trace) or await self._has_a_reply_broken_the_template(turn)):
                raise self._fail("template", describe(error)) from None
            self.rejection = Fault(AGENT_CRASH, f"the chat template cannot show the model's reply: {describe(error)}")
            raise vf.ProviderError(self.rejection.message, status_code=400) from None
        self.rejection = None  # That of a request beside this one did not end the run.
        return answer

    async def _has_a_reply_broken_the_template(self, turn: PendingTurn) -> bool:
        """Says whether the prompt renders only with plain words in the place of the model's."""

        async def renders(messages: vf.Messages) -> bool:
            try:
                return bool(await self._render(messages, turn.tools))
            except Exception:
                return False

        plain = [_in_plain_words(each) if isinstance(each, vf.AssistantMessage) else each for each in turn.prompt]
        return bool(self.token_log.turns) and await renders(plain) and not await renders(turn.prompt)

    async def count_tokens(self, request: vf.Request) -> int:
        ids = await self._render(request.messages, request.tools)
        return len((await self.chat.image_encoder.expand(ids, urls_in(request.messages))).ids)

    async def _render(self, messages: vf.Messages, tools: list[vf.Tool] | None) -> list[int]:
        return await self.chat.render(list(map(self.replies.wire, messages)), self._wire_tools(tools))

    async def _reply(self, turn: PendingTurn, options: TurnOptions) -> TurnResult:
        sampling = self._sampling(options)
        response_id = f"{turn.trace.id}-{self._calls}"
        chat = options.chat or self.chat
        tools = self._wire_tools(turn.tools)
        if tools and not chat.shows_tools:
            raise self._fail("template", "the agent offers tools, which the chat template cannot show")
        (prompt, sampling.pictures), reasoned_before = await self._prompts.make(chat, turn, tools)
        ending = chat.ending_of(prompt)
        forced = chat.call_opening(ending, options.required_tool) if options.calls == "required" else []
        sent = prompt + array("i", forced) if forced else prompt
        generated = await self._sample(sent, sampling, options)
        shown, stop_string = _as_shown(chat, generated.tokens, sampling.stop)
        reply = forced + shown
        parsed = await chat.parse(reply, ending, tools)
        reasoned = parsed.reasoning_content is not None
        finished = generated.finish_reason == "stop"
        # A call that the token limit cut short is no call. Any other bad one is answered with an error.
        calls = [call for call in parsed.tool_calls if finished or call.status != ToolCallParseStatus.UNCLOSED_BLOCK]
        if calls and (options.calls == "none" or not tools):  # To Llama's reader, any JSON with a name is a call.
            parsed.content = chat.spoken(reply, reasoned=reasoned)
            calls = []
        message = as_sampled = self.replies.make(parsed, calls)
        if not options.parallel_calls and as_sampled.tool_calls and len(calls) > 1:
            message = as_sampled.model_copy(update={"tool_calls": as_sampled.tool_calls[:1]})

        def log() -> None:
            span = self.token_log.record(sent, generated, sampling.pictures)
            if message is not as_sampled:  # Its ids hold calls that the agent never saw.
                return
            self.replies.remember(message, len(turn.prompt), lambda: chat.spoken(reply, reasoned=reasoned))
            anchor = Anchor(
                message=message,
                chat=chat,
                span=Span(span.branch, len(prompt), span.end),
                shown=None if shown is generated.tokens else reply,
                reply_reasoned=reasoned,
                any_reasoned=reasoned or reasoned_before,
            )
            self._prompts.add(anchor)

        response = vf.Response(
            id=f"chatcmpl-{response_id}",
            created=0,
            model=turn.trace.agent.config.model or "",
            message=message,
            finish_reason="length" if not finished else "tool_calls" if calls else "stop",
            usage=vf.Usage(prompt_tokens=len(sent), completion_tokens=len(generated.tokens)),
        )
        return TurnResult(response, generated, stop_string, as_sampled, log)

    async def _sample(self, prompt: array, sampling: Sampling, options: TurnOptions) -> Generation:
        if len(prompt) >= self.context_length or len(prompt) > (options.max_prompt_tokens or len(prompt)):
            raise ContextOverflow(len(prompt), self.context_length)
        sampling.streams_from = self.token_log.streams_known(prompt, sampling.pictures)
        with self._activity.waiting_for("engine", "model"), self.session.requesting() as request:
            generated = await self._engine.generate(prompt, sampling, affinity=self._affinity)
            request.queued_s = generated.queued_s
        self._activity.was_queued(generated.queued_s)
        return generated

    def _wire_tools(self, tools: list[vf.Tool] | None) -> Tools:
        return self.chat.image_encoder.as_text(list(map(tool_to_wire, tools))) if tools else None

    def _sampling(self, options: TurnOptions) -> Sampling:
        self._calls += 1
        update = {
            "seed": derive_seed(self._seed, self._calls),
            "max_tokens": max(1, min(options.max_tokens or self.sampling.max_tokens, self.sampling.max_tokens)),
            "stop": [*self.sampling.stop, *options.stop],
        }
        return self.sampling.model_copy(update=update)

    def _fail(self, cause: str, message: str) -> vf.ProviderError:
        self.fault = self.fault or Fault(cause, message)
        return vf.ProviderError(message, status_code=400)  # No SDK retries a 400, and the engine has already.


def _in_plain_words(reply: vf.AssistantMessage) -> vf.AssistantMessage:
    calls = [call.model_copy(update={"arguments": "{}"}) for call in reply.tool_calls or ()]
    return vf.AssistantMessage(content=None if calls else "Yes.", tool_calls=calls or None)


def _as_shown(chat: ChatFormat, sampled: list[int], stops: list[str]) -> tuple[list[int], str | None]:
    """What the agent and later prompts get of a reply, and the stop string that cut it, if one did."""
    if sampled and sampled[-1] in chat.image_encoder.reserved_ids:  # In a prompt, it would stand for an image.
        sampled = sampled[:-1]
    return chat.cut_at_stop(sampled, stops) if stops else (sampled, None)
