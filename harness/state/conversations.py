"""A sample's text: every conversation that its agent held with the model.

Each reply of the model is marked as sampled in exactly one conversation, the last that holds it unchanged. Wherever
else it stands it is given, as its tokens there have mask 0. A rollout function may store anything as a message, and
what is no dict has no mark.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

Message = dict[str, Any]

SAMPLED = "sampled"
"""This key of a message says whether the model wrote it at this place."""
TURN = "turn"
"""This key of a sampled message has its position among the sample's turns."""


class Conversation(list[Message]):
    """A conversation lists messages in OpenAI's form, each marked as `sampled` or not. `tools` are its schemas."""

    def __init__(self, messages: Iterable[Message] = (), tools: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(messages)
        self.tools = list(tools)


def given(message: Any) -> Any:
    return unmarked(message) | {SAMPLED: False} if isinstance(message, dict) else message


def sampled(message: Message, turn: int | None) -> Message:
    return message | {SAMPLED: True, TURN: turn}


def is_sampled(message: object) -> bool:
    return isinstance(message, dict) and message.get(SAMPLED) is True


def unmarked(message: Any) -> Any:
    if not isinstance(message, dict) or SAMPLED not in message:
        return message
    return {key: value for key, value in message.items() if key not in (SAMPLED, TURN)}


def is_copy(a: Any, b: Any) -> bool:
    """Goes by identity, as `==` on a user's values may raise, or take 1 for true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(a[key] is b[key] for key in a)
    return a is b


def is_reply(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"


def sampled_at_the_end(conversation: Sequence[Any]) -> int:
    """Counts the sampled replies after the last given one."""
    return len(list(itertools.takewhile(is_sampled, filter(is_reply, reversed(conversation)))))


def marked(messages: Sequence[Any], replies: Sequence[int], first_turn: int = 0) -> list[Message]:
    """Marks the messages at the positions `replies` as sampled, in turn, and the others as given."""
    turns = {position: turn for turn, position in enumerate(replies, first_turn)}
    return [sampled(each, turns[at]) if at in turns else given(each) for at, each in enumerate(messages)]


def with_text_of(messages: Sequence[Any], conversation: Conversation) -> Conversation:
    """Gives edited `messages` the conversation's marks. If replies came or went, only unchanged ones keep them."""
    if len(messages) == len(conversation) and all(map(is_copy, messages, map(unmarked, conversation))):
        return conversation
    earlier = list(filter(is_reply, conversation))
    has_them_all = len(earlier) == sum(map(is_reply, messages))
    edited = Conversation(map(given, messages), conversation.tools)
    for position, message in enumerate(edited):
        alike = (at for at, each in enumerate(earlier) if has_them_all or _says(each) == _says(message))
        if is_reply(message) and (at := next(alike, None)) is not None:
            if is_sampled(earlier[at]):
                edited[position] = sampled(message, earlier[at].get(TURN))
            del earlier[: at + 1]
    return edited


def _says(reply: Message) -> str:
    return repr([reply.get("content"), reply.get("tool_calls")])


def sampled_replies(messages: Sequence[Any], turns: object, task_data: object = None) -> list[int]:
    """Finds the model's replies in messages without marks: the last `turns`, less the examples of the task's prompt."""
    said = [position for position, message in enumerate(messages) if is_reply(message)]
    # An agent that dropped some of its turns leaves fewer than were sampled, so the count may reach the examples.
    prompt = task_data.get("prompt") if isinstance(task_data, dict) else None
    texts = [each.get("content") or "" for each in prompt if is_reply(each)] if isinstance(prompt, list) else []
    examples = [at for at, text in zip(said, texts, strict=False) if (messages[at].get("content") or "") == text]
    latest = said[max(0, len(said) - turns) :] if isinstance(turns, int) else said
    return [position for position in latest if position not in examples]
