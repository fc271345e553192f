"""Messages to ids and ids to messages, for one model."""

import asyncio
import copy
import functools
from array import array
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import TYPE_CHECKING, TypeVar

import orjson
from renderers.base import ParsedResponse, ParsedToolCall, ToolCallParseStatus

from harness.chat import probes
from harness.chat.arguments import form_of, read_arguments
from harness.chat.choose import choose_renderer
from harness.chat.jinja import ThinkTags
from harness.chat.protocol import Continuation, Tools, Wire
from harness.chat.template import NO_SWITCH
from harness.chat.window import Outline, Windows
from harness.config.schema import Config, RendererConfig, VisionConfig
from harness.models.files import load_tokenizer
from harness.models.vision.encoder import Prompt, image_encoder
from harness.models.vision.families import check_vision
from harness.models.vision.urls import image_urls
from harness.runtime.logs import warn_once

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

T = TypeVar("T")

INLINE_BYTES = 8_000
"""Less text than this is tokenised on the event loop, where it costs less than the trip to a thread."""
REMEMBERED_CHARACTERS = 16_384
PROMPTS_KEPT = 64
ENDING_TOKENS = 64
MAX_NESTING = 64
"""Of a call's arguments. Deeper ones make it malformed, as they would break whatever reads them next."""

_THREAD = ThreadPoolExecutor(1, "tokenizer")


def _with_quick_encode(tokenizer: "PreTrainedTokenizerFast") -> "PreTrainedTokenizerFast":
    """Texts come again: a format's scraps on every turn, and a file in each rollout of a group that reads it."""
    backend = tokenizer.backend_tokenizer

    def ids(text: str, add_special_tokens: bool) -> array:
        # The batch call is the one that lets other threads run.
        return array("i", backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    remembered = functools.lru_cache(maxsize=1024)(ids)

    def encode(text: str, add_special_tokens: bool = True) -> list[int]:
        return (remembered if len(text) < REMEMBERED_CHARACTERS else ids)(text, add_special_tokens).tolist()

    quick = copy.copy(tokenizer)
    vars(quick)["encode"] = encode
    vars(quick)["__call__"] = None  # Or renderers work out each token's place in the text, which doubles their cost.
    quick.clean_up_tokenization_spaces = False  # It would change what the model said.
    return quick


class ChatFormat:
    """A chat format renders one model's prompts and parses its replies."""

    def __init__(self, model: str, config: RendererConfig, vision: VisionConfig = VisionConfig()) -> None:  # noqa: B008
        self.config = config
        self._model = model
        self._vision = vision
        self.tokenizer = _with_quick_encode(load_tokenizer(model))
        self.image_encoder = image_encoder(model, vision)
        image_mark = self.image_encoder.family.mark if self.image_encoder.family else ""
        self.renderer = renderer = choose_renderer(model, self.tokenizer, config, image_mark)
        self.stop_ids = renderer.stop_ids
        self.stop_texts = list(filter(None, self.tokenizer.convert_ids_to_tokens(self.stop_ids)))
        self.shows_tools = renderer.shows_tools
        self.tags = ThinkTags(self.tokenizer)
        self._windows = Windows(renderer)
        self._prompts: OrderedDict[bytes, asyncio.Future[list[int]] | list[int]] = OrderedDict()
        call = probes.reply_before([probes.result()])
        self._call_text = probes.as_sampled(renderer.text, self.tokenizer, call, probes.TOOLS)
        self._argument_form = form_of(self._call_text)

    def with_thinking(self, enabled: bool) -> "ChatFormat":
        config = self.config.model_copy(update={"enable_thinking": enabled})
        return _cached(self._model, config.model_dump_json(), self._vision.model_dump_json())

    def render_now(self, messages: list[Wire], tools: Tools) -> list[int]:
        return self.renderer.ids(messages, tools)

    def prompt_now(self, messages: list[Wire], tools: Tools) -> Prompt:
        """Renders messages whose content may be in parts, with images."""
        ids = self.render_now(list(map(self.image_encoder.marked, messages)), self.image_encoder.as_text(tools))
        return self.image_encoder.expand_now(ids, image_urls(messages))

    async def render(self, messages: list[Wire], tools: Tools) -> list[int]:
        """A group's episodes share one rendering of their prompt, which nobody may change."""
        key = orjson.dumps([messages, tools])
        ids = self._prompts.get(key)
        if ids is None or (isinstance(ids, asyncio.Future) and ids.get_loop() is not asyncio.get_running_loop()):
            if len(key) < INLINE_BYTES:
                ids = self.render_now(messages, tools)
            else:
                ids = asyncio.wrap_future(_THREAD.submit(self.render_now, messages, tools))
            self._prompts[key] = ids
            if len(self._prompts) > PROMPTS_KEPT:
                self._prompts.popitem(last=False)
        return ids if isinstance(ids, list) else await asyncio.shield(ids)

    async def render_on(self, ids: array, past: list[Wire], tail: list[Wire], tools: Tools) -> array | None:
        return await _sized(lambda: self.render_on_now(ids, past, tail, tools), len(orjson.dumps(tail)))

    def render_on_now(self, ids: array, past: list[Wire] | Outline, tail: list[Wire], tools: Tools) -> array | None:
        """Renders `past` and `tail` from the `ids` of `past`. Returns None where that takes the whole."""
        edit = self._windows.edit(past if isinstance(past, Outline) else Outline(past), tail, tools)
        if edit is None or ids[-len(edit.old) :].tolist() != edit.old:
            return None
        return ids[: -len(edit.old)] + array("i", edit.new)

    def ending_of(self, prompt: array) -> list[int]:
        """What may stand for `prompt` below: renderers read nothing before its last stop token."""
        length = ENDING_TOKENS
        while length < len(prompt) and set(self.stop_ids).isdisjoint(prompt[-length:]):
            length *= 2
        return prompt[-length:].tolist()

    async def extend(self, turn: Continuation) -> list[int] | None:
        """The prompt and the reply, id for id, then the tail. None if the format rewrites the history here."""
        return await _sized(lambda: self.renderer.extend(turn), len(orjson.dumps(turn.tail)))

    async def parse(self, reply: list[int], prompt: list[int], tools: Tools) -> ParsedResponse:
        return await _sized(lambda: self._parse(reply, prompt, tools), len(reply))

    def _parse(self, reply: list[int], prompt: list[int], tools: Tools) -> ParsedResponse:
        try:
            parsed = self._read(reply, prompt, tools)
            if not any(_is_nested_deeper(call.arguments, MAX_NESTING) for call in parsed.tool_calls):
                return parsed
        except (ValueError, RecursionError):  # Python's own limits on JSON, which a model that repeats itself meets.
            pass
        reasoned = self.tags.close in self.tokenizer.decode(reply)
        call = ParsedToolCall(raw=self.spoken(reply, reasoned=reasoned), status=ToolCallParseStatus.INVALID_JSON)
        return ParsedResponse(content="", reasoning_content="" if reasoned else None, tool_calls=[call])

    def _read(self, reply: list[int], prompt: list[int], tools: Tools) -> ParsedResponse:
        parsed = self.renderer.parse(reply, prompt, tools)
        if form := self._argument_form:
            padded = f"\n{probes.MARK}\n" in self._call_text
            for call in parsed.tool_calls:
                if call.name and call.status != ToolCallParseStatus.UNCLOSED_BLOCK and form.search(call.raw):
                    call.arguments = read_arguments(form, call.raw, call.name, tools, padded=padded)
        return parsed

    def spoken(self, reply: list[int], *, reasoned: bool) -> str:
        """The reply after its reasoning, with its calls as they were written."""
        text = self.tokenizer.decode(reply[:-1] if reply[-1] in self.stop_ids else reply)
        return text.split(self.tags.close, 1)[-1].lstrip("\n") if reasoned else text

    def ended(self, ids: list[int], reply: Wire, tools: Tools) -> list[int]:
        """Takes the ids of `reply` as the format writes it, up to and with the token at which an engine would stop."""
        end = next((position for position, token in enumerate(ids) if token in self.stop_ids), None)
        return [*ids, self._next_speaker(reply, tools)] if end is None else ids[: end + 1]

    def _next_speaker(self, reply: Wire, tools: Tools) -> int:
        """Finds what ends a reply in a format in which no token closes a turn."""
        tail = [probes.result() if "tool_calls" in reply else probes.AGAIN]
        text = probes.attempt(self.renderer.text, [probes.USER, probes.reply_before(tail), *tail], tools)
        ids = self.tokenizer.encode(text.rpartition(probes.MARK)[2], add_special_tokens=False)
        return next((token for token in ids if token in self.stop_ids), self.tokenizer.eos_token_id)

    def reply_ends(self) -> list[int]:
        """Returns the ids in which an answer and a call of a tool are trained to end."""
        replies = [(probes.ANSWER, None), *[(probes.reply_before([probes.result()]), probes.TOOLS)] * self.shows_tools]
        ends = []
        for reply, tools in replies:
            text = probes.as_sampled(self.renderer.text, self.tokenizer, reply, tools)
            ends.append(self.ended(self.tokenizer.encode(text, add_special_tokens=False), reply, tools)[-1])
        return [token for token in dict.fromkeys(ends) if token is not None]

    def call_opening(self, prompt: list[int], name: str) -> list[int]:
        """The ids that begin a call of the tool `name` after `prompt`; of any tool, if that is empty."""
        before, _, after = self._call_text.partition(probes.TOOL_NAME)
        if self.tags.left_open(prompt) and self.tags.close not in before:
            before = self.tags.close + before
        # Cut from a whole call, so that each token is one that the model would have there.
        ids = self.tokenizer.encode(before + (name or probes.TOOL_NAME) + after, add_special_tokens=False)
        heads = (self.tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(1, len(ids)))
        count = sum(1 for _ in takewhile((before + name).startswith, heads))
        # One more ends the name, which may be the start of another. A marker there would force an argument.
        ends_the_name = bool(name) and ids[count] not in self.tokenizer.added_tokens_decoder
        return ids[: count + ends_the_name]

    def cut_at_stop(self, reply: list[int], stops: list[str]) -> tuple[list[int], str | None]:
        """`reply` up to the first stop string, and that string. Only a token that straddles it changes."""
        text = self.tokenizer.decode(reply)
        stop = min((stop for stop in stops if stop in text), key=text.index, default=None)
        if stop is None:
            return reply, None
        text = text[: text.index(stop)]
        kept = len(reply)
        while not text.startswith(head := self.tokenizer.decode(reply[:kept])):
            kept -= 1
        return reply[:kept] + self.tokenizer.encode(text[len(head) :], add_special_tokens=False), stop


def _is_nested_deeper(value: object, levels: int) -> bool:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(levels == 0 or _is_nested_deeper(item, levels - 1) for item in inside)


async def _sized(work: Callable[[], T], size: int) -> T:
    return work() if size < INLINE_BYTES else await asyncio.wrap_future(_THREAD.submit(work))


@functools.lru_cache(maxsize=8)
def _cached(model: str, config: str, vision: str) -> ChatFormat:
    return ChatFormat(model, RendererConfig.model_validate_json(config), VisionConfig.model_validate_json(vision))


def chat_format(args: Config) -> ChatFormat:
    """The one that all of a process's environments share."""
    check_vision(args.model, args.vision)
    chat = _cached(args.model, args.renderer.model_dump_json(), args.vision.model_dump_json())
    if NO_SWITCH in chat.renderer.workarounds:
        warn_once(f"{NO_SWITCH}. Remove the setting if this model never thinks")
    return chat
