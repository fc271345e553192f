"""Messages to ids and ids to messages, for one model."""

import asyncio
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import orjson
import renderers
from renderers.base import MODEL_RENDERER_MAP, ParsedResponse
from renderers.configs import config_from_name

from harness.config.schema import Config, RendererConfig
from harness.errors import UsageError, describe
from harness.models.files import eos_token_ids, load_tokenizer
from harness.models.template import TemplateRenderer, Wire

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

T = TypeVar("T")

INLINE_BYTES = 8_000
"""Less text than this is tokenised on the event loop, where it costs less than the trip to a thread."""
PROMPTS_KEPT = 64

_THREAD = ThreadPoolExecutor(1, "tokenizer")


def _with_quick_encode(tokenizer: "PreTrainedTokenizerFast") -> "PreTrainedTokenizerFast":
    """Renderers encode the same few scraps on every turn, and transformers spends more on each call than on them."""

    def ids(text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets other threads run.
        return tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    remembered = functools.lru_cache(maxsize=1024)(ids)

    def encode(text: str, add_special_tokens: bool = True) -> list[int]:
        return (remembered if len(text) < 100 else ids)(text, add_special_tokens).copy()

    quick = copy.copy(tokenizer)
    vars(quick)["encode"] = encode
    return quick


class ChatFormat:
    """The renderer is chosen here and nowhere else: a dedicated one, or one derived from the chat template."""

    def __init__(self, model: str, config: RendererConfig) -> None:
        self.tokenizer = _with_quick_encode(load_tokenizer(model))
        name = MODEL_RENDERER_MAP.get(model, "template") if config.name == "auto" else config.name
        self.name = "template" if name == "default" else name
        if self.name == "template" and not self.tokenizer.chat_template:
            raise UsageError(f"the model {model!r} has no chat template; use an instruct model or renderer.name")
        self._renderer: Any
        try:
            if self.name == "template":
                self._renderer = TemplateRenderer(self.tokenizer, config, eos_token_ids(model))
            else:
                options = config.model_dump(exclude={"name"}, exclude_none=True)
                kind: Any = type(config_from_name(name))
                self._renderer = renderers.create_renderer(self.tokenizer, kind(**options))
            self._renderer.render_ids([{"role": "user", "content": "a"}], add_generation_prompt=True)
        except Exception as error:
            raise UsageError(f"the renderer {name!r} does not fit {model!r}: {describe(error)[:300]}") from None
        self.stop_ids: list[int] = self._renderer.get_stop_token_ids()
        self.shows_tools: bool = getattr(self._renderer, "supports_tools", True)
        self._prompts: OrderedDict[bytes, asyncio.Future[list[int]] | list[int]] = OrderedDict()

    def render_now(self, messages: list[Wire], tools: list[Wire] | None) -> list[int]:
        return self._renderer.render_ids(messages, tools=tools, add_generation_prompt=True)

    async def render(self, messages: list[Wire], tools: list[Wire] | None) -> list[int]:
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

    async def extend(
        self,
        prompt: list[int],
        reply: list[int],
        tail: list[Wire],
        tools: list[Wire] | None,
        *,
        reasoned: bool,
    ) -> list[int] | None:
        """`prompt` and `reply`, id for id, then `tail`. None if the format rewrites the history here."""

        def work() -> list[int] | None:
            if isinstance(self._renderer, TemplateRenderer):
                return self._renderer.extend(prompt, reply, tail, tools, reasoned=reasoned)
            bridged = self._renderer.bridge_to_next_turn(prompt, reply, tail, tools=tools)
            return bridged and bridged.token_ids

        return await _sized(work, len(orjson.dumps(tail)))

    async def parse(self, reply: list[int], prompt: list[int], tools: list[Wire] | None) -> ParsedResponse:
        return await _sized(lambda: self._renderer.parse_response(reply, tools=tools, prompt_ids=prompt), len(reply))

    def cut_at_stop(self, reply: list[int], stops: list[str]) -> list[int]:
        """`reply` as an agent sees it: up to the first stop string. Only a token that straddles it changes."""
        text = self.tokenizer.decode(reply)
        text = text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
        kept = len(reply)
        while not text.startswith(head := self.tokenizer.decode(reply[:kept])):
            kept -= 1
        return reply[:kept] + self.tokenizer.encode(text[len(head) :], add_special_tokens=False)


async def _sized(work: Callable[[], T], size: int) -> T:
    return work() if size < INLINE_BYTES else await asyncio.wrap_future(_THREAD.submit(work))


@functools.lru_cache(maxsize=8)
def _cached(model: str, config: str) -> ChatFormat:
    return ChatFormat(model, RendererConfig.model_validate_json(config))


def chat_format(args: Config) -> ChatFormat:
    """The one that all of a process's environments share."""
    return _cached(args.model, args.renderer.model_dump_json())
