"""Lays a sample's conversations out as one transcript: every turn once, in order, with what was new to the model.

Agents do not say why they begin another conversation, so compaction and helpers are inferred from what each prompt
holds of earlier turns.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from harness.state import RolloutState, conversations_of
from harness.state.conversations import TURN, Conversation, is_reply, is_sampled
from harness.view.text import ImageRef, calls_of, content_of, shown_parts

Change = Literal["compacted", "new", "again", "back", "rewritten"]


@dataclass(eq=False, kw_only=True)
class Entry:
    """An entry is a turn of the model, with the messages that led to it, or the end of a conversation without one."""

    conversation: Conversation
    conversation_number: int
    position: int
    """That of the reply in its conversation, or the conversation's length."""
    turn: int | None = None
    before: list[Any] = field(default_factory=list)
    after: list[Any] = field(default_factory=list)
    """What ends its conversation."""
    change: Change | None = None
    """How its prompt differs from the turn before with the new messages, if it does."""
    is_helper: bool = False
    follows: "Entry | None" = None
    """The latest turn whose reply its prompt holds."""

    @property
    def reply(self) -> Any:
        return self.conversation[self.position] if self.turn is not None else None


class Transcript:
    """A transcript has a sample's entries, in order."""

    def __init__(self, sample: RolloutState) -> None:
        self.conversations = conversations_of(sample)
        self._keys: dict[int, object] = {}
        self.entries = sorted(self._unlinked(), key=lambda entry: (entry.turn is None, entry.turn or 0))

    def laid_out(self) -> list[Entry]:
        threads = self._link()
        for thread in threads:
            self._note_changes(thread)
        self._note_helpers_and_restarts(threads)
        return self.entries

    def _unlinked(self) -> Iterator[Entry]:
        count = 0
        for number, conversation in enumerate(self.conversations):
            place = functools.partial(Entry, conversation=conversation, conversation_number=number)
            entry = None
            for position in (at for at, message in enumerate(conversation) if is_sampled(message)):
                turn = conversation[position].get(TURN)
                entry = place(position=position, turn=turn if isinstance(turn, int) else count, follows=entry)
                count += 1
                yield entry
            if entry:
                entry.after = conversation[entry.position + 1 :]
            else:
                yield place(position=len(conversation))

    def _key(self, message: Any) -> object:
        """A reply keeps its key where an agent drops its reasoning."""
        if id(message) not in self._keys:
            parts = tuple(part.strip() if isinstance(part, str) else part for part in shown_parts(message))
            role = str(message.get("role")) if isinstance(message, dict) else ""
            self._keys[id(message)] = role, parts, repr(list(calls_of(message)))
        return self._keys[id(message)]

    def _prompt(self, entry: Entry) -> list[object]:
        return list(map(self._key, entry.conversation[: entry.position]))

    def _link(self) -> list[list[Entry]]:
        """Finds the turn that each follows and what is new in its prompt. Returns the threads that this makes."""
        said: dict[object, Entry] = {}
        shown: set[object] = set()
        thread_of: dict[Entry, list[Entry]] = {}
        threads: list[list[Entry]] = []
        for entry in self.entries:
            messages = entry.conversation
            start = entry.follows.position + 1 if entry.follows else 0
            rest = entry.position
            while rest > start and not (is_reply(messages[rest - 1]) and self._key(messages[rest - 1]) in said):
                rest -= 1
            if rest > start:
                entry.follows = said[self._key(messages[rest - 1])]
            elif not entry.follows:  # It may begin as an earlier conversation did.
                rest = len(list(itertools.takewhile(shown.__contains__, self._prompt(entry))))
            entry.before = [each for each in messages[start:rest] if self._key(each) not in shown]
            entry.before += messages[rest : entry.position]
            shown.update(map(self._key, (*entry.before, entry.reply, *entry.after)))
            said[self._key(entry.reply)] = entry
            if not entry.follows:
                threads.append([])
            thread_of[entry] = thread_of[entry.follows] if entry.follows else threads[-1]
            thread_of[entry].append(entry)
        return threads

    def _note_changes(self, thread: list[Entry]) -> None:
        trunk = {}  # The turns that lead to the thread's last, each with the next of them.
        entry = thread[-1]
        while entry.follows:
            trunk[entry.follows], entry = entry, entry.follows
        for previous, entry in itertools.pairwise(thread):
            follows = entry.follows
            assert follows
            if entry is not thread[-1] and entry not in trunk:  # It is a helper's unless its prompt was asked again.
                prompt = self._prompt(entry)
                is_aside = follows in trunk and self._prompt(trunk[follows])[: len(prompt)] != prompt
                entry.is_helper = is_aside or (follows.is_helper and follows not in trunk)
            if follows is not previous and self._prompt(entry) == self._prompt(previous):
                entry.change, entry.before = "again", []
            elif follows.conversation is entry.conversation:
                entry.change = None if follows is previous else "back"
            elif _replies_before(entry) <= _replies_before(follows) or self._holds_only_the_reply(entry, previous):
                entry.change = "compacted"
                previous.is_helper = False  # It wrote the summary, perhaps of less than the whole history.
            elif follows is not previous:
                entry.change = "back"
            elif self._prompt(entry)[: follows.position] != self._prompt(follows):
                entry.change = "rewritten"

    def _holds_only_the_reply(self, entry: Entry, previous: Entry) -> bool:
        """Says whether a prompt has that turn's reply as a summary, ahead of an older exchange that was kept."""
        prompt = self._prompt(entry)
        is_without_its_request = not any(self._key(each) in prompt for each in previous.before)
        return entry.follows is not previous and self._key(previous.reply) in prompt and is_without_its_request

    def _note_helpers_and_restarts(self, threads: list[list[Entry]]) -> None:
        """A thread that begins while another is under way is a helper's. One that takes another's place restarts it."""
        order = {entry: number for number, entry in enumerate(self.entries)}
        main: list[Entry] = []
        for thread in threads:
            first = thread[0]
            if main and order[first] < order[main[-1]]:
                for entry in thread:
                    entry.is_helper = True
                first.change = "new"
                continue
            if main and self._prompt(first) == self._prompt(main[0]) and len(main) == 1:
                first.change = "again"
            elif main and first.turn is not None:
                first.change = "compacted" if len(main) > 1 and self._takes_over(first, main[-1]) else "new"
            main = thread

    def _takes_over(self, entry: Entry, earlier: Entry) -> bool:
        """Says whether a prompt holds the last reply as a summary, or has the same system message and tools."""
        summary = str(earlier.reply.get("content") or "").strip()
        texts = (part for message in entry.conversation[: entry.position] for part in shown_parts(message))
        if summary and any(isinstance(text, str) and summary in text for text in texts):
            return True
        systems = [
            [self._key(each) for each in held[:1] if isinstance(each, dict) and each.get("role") == "system"]
            for held in (entry.conversation, earlier.conversation)
        ]
        return systems[0] == systems[1] and entry.conversation.tools == earlier.conversation.tools


def _replies_before(entry: Entry) -> int:
    return sum(map(is_reply, entry.conversation[: entry.position]))


def prompt_of(sample: RolloutState) -> list[Any]:
    """Returns the messages before the model's first reply."""
    entries = Transcript(sample).entries
    return entries[0].conversation[: entries[0].position] if entries else []


def opening_of(sample: RolloutState) -> str:
    """What tells a task from others: the last words of its prompt."""
    return "".join(map(content_of, prompt_of(sample)[-1:]))


def prompt_images(sample: RolloutState) -> list[ImageRef]:
    return [part for message in prompt_of(sample) for part in shown_parts(message) if isinstance(part, ImageRef)]


def transcript_of(sample: RolloutState) -> list[Entry]:
    return Transcript(sample).laid_out()
