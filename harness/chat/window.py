"""Renders a conversation that has grown without going through all of it again.

Where a format drops reasoning, no turn continues the last one's ids, and each would cost as much as its whole history.
But what was dropped stays dropped: so a few real messages are rendered with and without the new ones, and if only the
generation prompt gives way, the same is done to the whole.
"""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from harness.chat import probes
from harness.chat.probes import AGAIN, ANSWER, SYSTEM, TOOLS, USER
from harness.chat.protocol import Renderer, Tools, Wire

_OVERLAP = 8
"""Tokens before the generation prompt, in which window and whole must agree too."""
_MARKUP = ("think>", "/think", "no_think", "nothink", "tool_response>")
"""Templates look for these inside a message, and then treat others differently, which a window might leave out."""


class Edit(NamedTuple):
    """A prompt that ends with `old` ends with `new` in its place."""

    old: list[int]
    new: list[int]


def _has_reasoned(reply: Wire) -> bool:
    return bool(reply.get("reasoning_content", "").strip())


def _has_markup(messages: list[Wire]) -> bool:
    text = "".join([message["content"] for message in messages if message["role"] in ("user", "assistant")])
    return any(markup in text for markup in _MARKUP)


class Outline:
    """An outline of a conversation reads each message once, and knows the few that can stand for the whole."""

    def __init__(self, messages: list[Wire]) -> None:
        self._messages: list[Wire] = []
        self._system: list[Wire] = []
        self._has_markup = False
        self._has_reasoned = False
        self._has_later_system = False
        self._last_user: Wire | None = None
        self._start = 0
        self._asking: Wire | None = None
        """The user's last message before `_start`, unless a system message would be left out with it."""
        self.extend(messages)

    def extend(self, messages: list[Wire]) -> None:
        for place, message in enumerate(messages, len(self._messages)):
            role = message["role"]
            if role == "system" and place == len(self._system):
                self._system.append(message)
            elif role == "system":
                self._has_later_system = True
            elif role == "user":
                self._last_user = message
            elif role == "assistant" and ((reasoned := _has_reasoned(message)) or not self._has_reasoned):
                self._start, self._has_reasoned = place, reasoned
                self._asking = None if self._has_later_system else self._last_user
        self._messages += messages
        self._has_markup |= _has_markup(messages)

    def window(self) -> list[Wire] | None:
        """Starts at the last reply that reasoned: if its thought is gone, so are those before. None will not serve."""
        left_out = self._start - len(self._system)
        saves_little = left_out <= 1 + len(self._system) + len(self._messages) - self._start
        if saves_little or self._has_markup or not self._asking:
            return None
        return [*self._system, self._asking, *self._messages[self._start :]]


class Windows:
    """This works out what new messages change in a prompt from a part of the conversation."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def edit(self, past: Outline, tail: list[Wire], tools: Tools) -> Edit | None:
        """What `tail` does to the prompt of `past`. None if only a rendering of the whole can tell."""
        window = past.window()
        if window is None or _has_markup(tail) or self._fails_a_probe:
            return None
        return self._edit(window, tail, tools)

    def _edit(self, window: list[Wire], tail: list[Wire], tools: Tools) -> Edit | None:
        with contextlib.suppress(Exception):  # If the template refuses the whole too, that will say why.
            before = self._renderer.ids(window, tools)
            after = self._renderer.ids([*window, *tail], tools)
            kept = len(before) - self._opening_length
            if kept >= _OVERLAP and before[:kept] == after[:kept]:
                return Edit(before[kept - _OVERLAP :], after[kept - _OVERLAP :])
        return None

    @cached_property
    def _opening_length(self) -> int:
        """The tokens of the generation prompt that a reply may replace. One more may merge with its first."""
        asked = self._renderer.ids([USER], None)
        return 1 + len(asked) - probes.shared_length(asked, self._renderer.ids([USER, ANSWER, AGAIN], None))

    @cached_property
    def _fails_a_probe(self) -> bool:
        """A template fails if it counts turns, say, or treats the last few apart."""
        for messages, tools in _probes(with_tools=self._renderer.shows_tools):
            past = messages[:-2]
            window = Outline(past).window()
            if window and (edit := self._edit(window, messages[-2:], tools)):
                try:
                    before, after = (self._renderer.ids(each, tools) for each in (past, messages))
                except Exception:
                    return True
                if before[-len(edit.old) :] == edit.old and before[: -len(edit.old)] + edit.new != after:
                    return True
        return False


def _probes(*, with_tools: bool) -> Iterator[tuple[list[Wire], Tools]]:
    """Twelve exchanges of one kind, and then one of any."""
    kinds = [[ANSWER, AGAIN], *([[probes.calling([probes.result()], text="a"), probes.result()]] * with_tools)]
    kinds += [list(map(probes.thinking, kind)) for kind in kinds]
    for earlier in kinds:
        for last in kinds:
            yield [SYSTEM, USER, *earlier * 12, *last], TOOLS if with_tools else None
