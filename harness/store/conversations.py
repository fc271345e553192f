"""A sample's conversations as JSON, in the token file and in an export. What they share stands once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness.state import RolloutState, conversations_of
from harness.state.conversations import TURN, Conversation, given, is_copy, is_sampled, sampled, unmarked
from harness.state.prefixes import NO_BASE, PrefixTree
from harness.store.json_text import to_json

Json = dict[str, Any]


class _Distinct:
    """This numbers values by their JSON, and begins with the `known` ones."""

    def __init__(self, known: Sequence[Any] = ()) -> None:
        self.added: list[Any] = []
        self._known = known
        self._by_text: dict[str, int] | None = None
        self._by_id: dict[int, int] = {}  # Most are the very same object in many conversations.

    def number(self, value: Any, likely: int = 0) -> int:
        if id(value) not in self._by_id:
            self._by_id[id(value)] = self._find(unmarked(value), likely)
        return self._by_id[id(value)]

    def _find(self, value: Any, likely: int) -> int:
        if likely < len(self._known) and is_copy(value, self._known[likely]):  # The usual sample needs no JSON.
            return likely
        if self._by_text is None:
            self._by_text = {to_json(each): number for number, each in enumerate(self._known)}
        unused = len(self._known) + len(self.added)
        if (number := self._by_text.setdefault(to_json(value), unused)) == unused:
            self.added.append(value)
        return number


def _split(conversations: list[Conversation], messages: _Distinct) -> Iterator[tuple[int, int, list[int]]]:
    """Yields each as (base, shared, own): the first `shared` messages of an earlier one, and the others' numbers."""
    tree = PrefixTree()
    for conversation in conversations:
        tree.add(np.array(list(map(messages.number, conversation, itertools.count())), np.int32))
        base, shared, own = tree.pieces[-1]
        yield base, shared, np.frombuffer(own, np.int32).tolist()


def pack(sample: RolloutState) -> Json:
    """Returns the token file's form, whose numbers count on from the sample's own `messages` and `tools`."""
    messages = _Distinct(sample.messages)
    tools = _Distinct([sample.tools])
    conversations = conversations_of(sample) if sample.conversations else []
    packed = [
        {
            "base": base,
            "shared": shared,
            "own": own,
            "tools": tools.number(conversation.tools),
            "sampled": [[at, each.get(TURN)] for at, each in enumerate(conversation) if is_sampled(each)],
        }
        for conversation, (base, shared, own) in zip(conversations, _split(conversations, messages), strict=True)
    ]
    return {"messages": messages.added, "tools": tools.added, "conversations": packed}


def unpack(packed: Json, sample: RolloutState) -> list[Conversation]:
    """The sample must have its `messages` and `tools` already."""
    messages = list(map(given, [*sample.messages, *packed["messages"]]))
    tools = [sample.tools, *packed["tools"]]
    all_given: list[list[Any]] = []
    conversations = []
    for each in packed["conversations"]:
        start = all_given[each["base"]][: each["shared"]] if each["base"] != NO_BASE else []
        all_given.append(start + [messages[number] for number in each["own"]])
        conversation = Conversation(all_given[-1], tools[each["tools"]])
        for position, turn in each["sampled"]:
            conversation[position] = sampled(conversation[position], turn)
        conversations.append(conversation)
    return conversations


def for_export(conversations: list[Conversation], tools: list[Json]) -> list[Json]:
    """Here `own` has the messages themselves, every sampled one among them. Only other `tools` than these are named."""
    entries = []
    for conversation, (base, shared, _) in zip(conversations, _split(conversations, _Distinct()), strict=True):
        shared = next((at for at in range(shared) if is_sampled(conversation[at])), shared)
        entry = {"base": base if shared else NO_BASE, "shared": shared, "own": conversation[shared:]}
        entries.append(entry if conversation.tools == tools else entry | {"tools": conversation.tools})
    return entries


def is_exported(entries: object) -> bool:
    """Other data sets have a key `conversations` too."""
    return isinstance(entries, list) and any(isinstance(each, dict) and "own" in each for each in entries)


def from_export(entries: list[Json], tools: list[Json]) -> list[Conversation]:
    conversations: list[Conversation] = []
    for number, entry in enumerate(entries):
        base, shared = entry["base"], entry["shared"]
        if shared and not (0 <= base < number and 0 < shared <= len(conversations[base])):
            raise ValueError(f"conversations.{number} begins with {shared} messages that no earlier one has")
        start = map(given, conversations[base][:shared]) if shared else ()
        own_tools = entry.get("tools")
        conversations.append(Conversation([*start, *entry["own"]], tools if own_tools is None else own_tools))
    return conversations
