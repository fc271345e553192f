"""A conversation's tokens, as they would be had the model sampled its replies in a rollout."""

import json
import re
from array import array
from itertools import pairwise

from harness.adapter.token_log import TokenLog
from harness.chat import probes
from harness.chat.format import ChatFormat
from harness.chat.protocol import Continuation, Tools, Wire
from harness.chat.window import Outline
from harness.engines.protocol import Generation
from harness.errors import UsageError
from harness.models.vision.encoder import Prompt
from harness.models.vision.urls import image_urls
from harness.state import Turn

_WITHOUT = "To train without what is in `reasoning_content`, set renderer.enable_thinking = false"


class LeftOut(Exception):
    """A conversation is not to be trained, or the model could not have sampled one of its replies."""


def play_back(chat: ChatFormat, messages: list[Wire], tools: Tools, trained: list[int], log: TokenLog) -> None:
    """Adds the replies at the positions `trained` to `log`. Where the template rewrites history, it gains branches.

    As in a rollout, each prompt is made from an earlier one, so that a turn costs what is new in it.
    """
    if (tools or any("tool_calls" in message for message in messages)) and not chat.shows_tools:
        raise UsageError("it uses tools, which the chat template drops or writes in an unknown form")
    given = messages
    messages = list(map(chat.image_encoder.marked, given))
    tools = chat.image_encoder.as_text(tools)
    renderings = _Renderings(chat, given, messages, tools)
    turns = _Turns(Prompt(array("i")))
    ending: list[int] = []
    reply: list[int] = []
    reply_reasoned = any_reasoned = False
    for last, position in zip([None, *trained], trained, strict=False):
        extended = None
        if last is not None:
            continuation = Continuation(
                prompt=ending,
                reply=reply,
                past=messages[: last if chat.renderer.needs_history else 1],
                tail=messages[last + 1 : position],
                tools=tools,
                reply_reasoned=reply_reasoned,
                any_reasoned=any_reasoned,
            )
            extended = chat.renderer.extend(continuation)
        known = len(ending) + len(reply)
        if not extended:
            turns.record(log)
            turns = _Turns(renderings.before(position))
            any_reasoned = renderings.has_reasoning
        elif (urls := image_urls(given[last:position])) or extended[:known] != ending + reply:
            turns.record(log)
            ids = turns.ids[:-known] + array("i", extended)
            turns = _Turns(chat.image_encoder.expand_now(ids, urls, turns.pictures))
        else:
            turns.ids += chat.image_encoder.expand_now(extended[known:], []).ids
        ending = chat.ending_of(turns.ids)
        reply = _reply_ids(chat, messages[position], ending, tools)
        heard = chat.renderer.parse(reply, ending, tools)
        reply_reasoned = heard.reasoning_content is not None
        if heard.reasoning_content and "reasoning_content" not in messages[position]:  # It stands in the content.
            messages[position] = messages[position] | {
                "content": heard.content,
                "reasoning_content": heard.reasoning_content,
            }
        any_reasoned |= reply_reasoned
        turns.add(reply)
    turns.record(log)


class _Turns:
    """These turns continue each other id for id. They are logged together, as the log reads each prompt whole."""

    def __init__(self, prompt: Prompt) -> None:
        self.ids = prompt.ids[:]
        self.pictures = prompt.pictures
        self._replies: list[tuple[int, int]] = []

    def add(self, reply: list[int]) -> None:
        self._replies.append((len(self.ids), len(self.ids) + len(reply)))
        self.ids.extend(reply)

    def record(self, log: TokenLog) -> None:
        if not self._replies:
            return
        first = self._replies[0][0]
        rest = self.ids[first:].tolist()
        as_one_reply = Generation(rest, [0.0] * len(rest), [0] * len(rest))
        branch = log.record(self.ids[:first], as_one_reply, self.pictures).branch
        for (_, end), (start, _) in pairwise(self._replies):
            branch.loss_mask[end:start] = array("B", bytes(start - end))
        number = log.turns.pop().branch
        log.turns += [Turn(number, start, end) for start, end in self._replies]


class _Renderings:
    """This renders ever longer beginnings of a conversation, each from the one before where that is exact."""

    def __init__(self, chat: ChatFormat, given: list[Wire], messages: list[Wire], tools: Tools) -> None:
        self.has_reasoning = False
        self._chat = chat
        self._given = given
        self._messages = messages
        self._tools = tools
        self._latest = Prompt(array("i"))
        self._length = 0
        self._outline = Outline([])

    def before(self, position: int) -> Prompt:
        chat, messages, done = self._chat, self._messages, self._length
        tail = messages[done:position]
        if ids := chat.render_on_now(self._latest.ids, self._outline, tail, self._tools):
            urls = image_urls(self._given[done:position])
            self._latest = chat.image_encoder.expand_now(ids, urls, self._latest.pictures)
        else:
            whole = chat.render_now(messages[:position], self._tools)
            self._latest = chat.image_encoder.expand_now(whole, image_urls(self._given[:position]))
        self._length = position
        self._outline.extend(tail)
        self.has_reasoning |= any("reasoning_content" in message for message in tail)
        return self._latest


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
    return chat.ended(chat.tokenizer.encode(text, add_special_tokens=False), message, tools)
