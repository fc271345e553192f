"""A conversation's tokens, as they would be had the model sampled its replies in a rollout."""

import json
import re

from harness.adapter.token_log import TokenLog
from harness.chat import probes
from harness.chat.format import ChatFormat
from harness.chat.protocol import Continuation, Tools, Wire
from harness.engines.protocol import Generation
from harness.errors import UsageError
from harness.models.vision.urls import image_urls
from harness.state import Picture

_WITHOUT = "To train without what is in `reasoning_content`, set renderer.enable_thinking = false"


class LeftOut(Exception):
    """A conversation is not to be trained, or the model could not have sampled one of its replies."""


def play_back(chat: ChatFormat, messages: list[Wire], tools: Tools, trained: list[int], log: TokenLog) -> None:
    """Adds the replies at the positions `trained` to `log`. Where the template rewrites history, it gains branches."""
    if (tools or any("tool_calls" in message for message in messages)) and not chat.shows_tools:
        raise UsageError("it uses tools, which the chat template drops or writes in an unknown form")
    given = messages
    messages = list(map(chat.image_encoder.marked, given))
    tools = chat.image_encoder.as_text(tools)
    pictures: tuple[Picture, ...] = ()
    prompt: list[int] = []
    reply: list[int] = []
    reply_reasoned = any_reasoned = False
    for last, position in zip([None, *trained], trained, strict=False):
        extended = None
        if last is not None:
            continuation = Continuation(
                prompt=prompt,
                reply=reply,
                past=messages[:last],
                tail=messages[last + 1 : position],
                tools=tools,
                reply_reasoned=reply_reasoned,
                any_reasoned=any_reasoned,
            )
            extended = chat.renderer.extend(continuation)
        if extended and last is not None:
            ids, pictures = chat.image_encoder.expand_now(extended, image_urls(given[last:position]), pictures)
        else:
            ids, pictures = chat.image_encoder.expand_now(
                chat.render_now(messages[:position], tools), image_urls(given[:position])
            )
            any_reasoned = any("reasoning_content" in message for message in messages[:position])
        prompt = ids.tolist()
        reply = _reply_ids(chat, messages[position], prompt, tools)
        heard = chat.renderer.parse(reply, prompt, tools)
        reply_reasoned = heard.reasoning_content is not None
        if heard.reasoning_content and "reasoning_content" not in messages[position]:  # It stands in the content.
            messages[position] = messages[position] | {
                "content": heard.content,
                "reasoning_content": heard.reasoning_content,
            }
        any_reasoned |= reply_reasoned
        log.record(prompt, Generation(reply, [0.0] * len(reply), [0] * len(reply)), pictures)


def _reply_ids(chat: ChatFormat, message: Wire, prompt: list[int], tools: Tools) -> list[int]:
    """With the token at which an engine would stop."""
    if stop := next((text for text in chat.stop_texts if text in str(message)), None):
        raise LeftOut(f"a reply holds {stop}, which ends a turn")
    for call in message.get("tool_calls", ()):
        try:
            arguments = json.loads(call["function"]["arguments"])
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise LeftOut("a call's arguments are not a JSON object")
    chat.renderer.text([probes.USER, message], tools, prompt=False)  # To raise what `as_sampled` would pass over.
    text = probes.as_sampled(chat.renderer.text, chat.tokenizer, message, tools)
    inline = re.match(rf"\s*{chat.tags.open}(.*?){chat.tags.close}", message["content"], re.DOTALL)
    reasoning = (message.get("reasoning_content") or (inline[1] if inline else "")).strip()
    if chat.tags.left_open(prompt) and chat.tags.close not in text:  # The template opens thoughts, and prints none.
        text = f"{reasoning}\n{chat.tags.close}\n\n{text}"
    if reasoning and chat.tokenizer.decode(prompt[-8:]).rstrip().endswith(chat.tags.close):
        raise UsageError(f"a reply has reasoning, and thinking is off: set renderer.enable_thinking = true. {_WITHOUT}")
    if reasoning not in text:
        raise UsageError(f"the chat template would drop a reply's reasoning: put it in the `content`. {_WITHOUT}")
    ids = chat.tokenizer.encode(text, add_special_tokens=False)
    end = next((position for position, token in enumerate(ids) if token in chat.stop_ids), None)
    return [*ids, _next_speaker(chat, message, tools)] if end is None else ids[: end + 1]


def _next_speaker(chat: ChatFormat, message: Wire, tools: Tools) -> int:
    """Finds what ends a reply in a format in which no token closes a turn."""
    tail = [probes.result() if "tool_calls" in message else probes.AGAIN]
    after = probes.attempt(chat.renderer.text, [probes.USER, probes.reply_before(tail), *tail], tools).rpartition(
        probes.MARK
    )[2]
    ids = chat.tokenizer.encode(after, add_special_tokens=False)
    return next((token for token in ids if token in chat.stop_ids), chat.tokenizer.eos_token_id)
