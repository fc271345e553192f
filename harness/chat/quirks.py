"""Reshapes a conversation so that a format shows all of it. Many raise on a part, or drop it without a word."""

import json
from dataclasses import dataclass, replace
from typing import Self

import orjson

from harness.chat import probes
from harness.chat.probes import AGAIN, ANSWER, MARK, SYSTEM, THOUGHT, TOOLS, USER
from harness.chat.protocol import Tools, Wire, Writer

AS_SAMPLED = "as_sampled"
"""The key under which a reply with a malformed call has its text, less the reasoning."""
_IMAGE = {"type": "image"}


def is_object(arguments: str) -> bool:
    try:
        return isinstance(orjson.loads(arguments), dict)
    except orjson.JSONDecodeError:
        return False


@dataclass(frozen=True, kw_only=True)
class TemplateQuirks:
    """These are the parts of a conversation that a template cannot show as they are, as probes found them."""

    content_in_parts: bool = False
    folds_system: bool = False
    lacks_later_system: bool = False
    joins_users: bool = False
    joins_user_to_result: bool = False
    arguments_as_text: bool = False
    calls_in_content: bool = False
    takes_calls_as_text: bool = False
    """Whether a call that is written into the content looks the same as a real one."""
    reasoning_key: str = "reasoning_content"
    image_mark: str = ""
    """The template writes it for an image part, so the user's text goes back into parts there."""

    @classmethod
    def probe(cls, write: Writer, image_mark: str = "") -> Self:
        """Each finding rests on those before it."""
        found = cls()
        if image_mark and image_mark in probes.attempt(write, [{"role": "user", "content": [_IMAGE]}]):
            found = replace(found, image_mark=image_mark)

        def shows(word: str, messages: list[Wire], tools: Tools = None, **trying: object) -> bool:
            fitted = replace(found, **trying).apply(messages)  # type: ignore[arg-type]
            return word in probes.attempt(write, fitted, tools)

        if not shows(USER["content"], [USER]):
            found = replace(found, content_in_parts=True)
        later_system = [SYSTEM, USER, ANSWER, {"role": "system", "content": MARK}, AGAIN]
        found = replace(
            found,
            folds_system=not shows(SYSTEM["content"], [SYSTEM, USER]),
            lacks_later_system=not (shows(MARK, later_system) and shows(SYSTEM["content"], later_system)),
            joins_users=not all(shows(each["content"], [USER, AGAIN]) for each in (USER, AGAIN)),
        )
        called = [USER, probes.reply_before([probes.result()]), probes.result()]
        if not shows(MARK, called, TOOLS):
            if shows(MARK, called, TOOLS, arguments_as_text=True):
                found = replace(found, arguments_as_text=True)
            elif shows("<tool_call>", [USER], TOOLS):  # It tells the model how to call, and leaves the rest to us.
                found = replace(found, calls_in_content=True)
        if shows(MARK, called, TOOLS) and not shows(AGAIN["content"], [*called, AGAIN], TOOLS):
            found = replace(found, joins_user_to_result=True)
        real = probes.attempt(write, found.apply(called), TOOLS)
        plain = probes.attempt(write, found.apply([USER, probes.reply_before([]), probes.result()]), TOOLS)
        before, _, after = plain.partition(MARK)
        found = replace(found, takes_calls_as_text=bool(after) and real.startswith(before) and real.endswith(after))
        thought = [USER, probes.thinking(called[1]), called[2]]
        for key in ("reasoning_content", "thinking", "reasoning"):
            if shows(THOUGHT, thought, TOOLS, reasoning_key=key):
                return replace(found, reasoning_key=key)
        return found

    @property
    def workarounds(self) -> list[str]:
        notes = {
            "it has no system role, so system text goes into the user's turn": self.folds_system,
            "it takes one system message, so later ones become the user's": (
                self.lacks_later_system and not self.folds_system
            ),
            "it wants turns to alternate, so the user's messages in a row are joined": self.joins_users,
            "it takes no user's turn after a tool's result, so that is joined to it": self.joins_user_to_result,
            "it does not print tool calls, so they are written into the content": self.calls_in_content,
        }
        return [note for note, applies in notes.items() if applies]

    def apply(self, messages: list[Wire], *, from_start: bool = True) -> list[Wire]:
        fitted: list[Wire] = []
        after_system = False
        for message in messages:
            role = was = message["role"]
            opens = from_start and all(earlier["role"] == "system" for earlier in fitted[-1:])
            if role == "system" and (self.folds_system or (self.lacks_later_system and not opens)):
                role = "user"
            joins = self.lacks_later_system if role == "system" else role == "user" and self.joins_users
            if fitted and fitted[-1]["role"] == role and (joins or (after_system and role == "user")):
                fitted[-1] = {"role": role, "content": f"{fitted[-1]['content']}\n\n{message['content']}"}
            elif fitted and self.joins_user_to_result and (fitted[-1]["role"], role) == ("tool", "user"):
                fitted[-1] = fitted[-1] | {"content": f"{fitted[-1]['content']}\n\n{message['content']}"}
            else:
                fitted.append(self._reply(message) if role == "assistant" else message | {"role": role})
            after_system = was == "system"
        return list(map(self._in_parts, fitted)) if self.content_in_parts or self.image_mark else fitted

    def _in_parts(self, message: Wire) -> Wire:
        text = message["content"]
        if self.image_mark and message["role"] == "user" and self.image_mark in text:
            parts = [
                part for piece in text.split(self.image_mark) for part in (_IMAGE, {"type": "text", "text": piece})
            ]
            return message | {"content": [part for part in parts[1:] if part.get("text") != ""]}
        return message | {"content": [{"type": "text", "text": text}]} if self.content_in_parts else message

    def _reply(self, message: Wire) -> Wire:
        reply = {"role": "assistant", "content": message["content"]}
        if "reasoning_content" in message:
            reply[self.reasoning_key] = message["reasoning_content"]
        if AS_SAMPLED in message and self.takes_calls_as_text:
            return reply | {"content": message[AS_SAMPLED]}
        calls = [self._call(call) for call in message.get("tool_calls", ())]
        if self.calls_in_content:
            texts = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            blocks = [f"<tool_call>\n{text}\n</tool_call>" for text in texts]
            return reply | {"content": "\n".join(filter(None, [message["content"], *blocks]))}
        return reply | {"tool_calls": calls} if calls else reply

    def _call(self, call: Wire) -> Wire:
        arguments = call["function"]["arguments"] or "{}"
        if not self.arguments_as_text:
            arguments = json.loads(arguments) if is_object(arguments) else {"arguments": arguments}
        return call | {"function": {"name": call["function"]["name"], "arguments": arguments}}
