"""A conversation as people store it, in OpenAI's form, and as the renderers take it."""

import json
from collections import deque
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, model_validator

from harness.chat.protocol import Tools, Wire
from harness.errors import UsageError
from harness.sft import keys
from harness.sft.nulls import unpadded_arguments, unpadded_tools
from harness.state.conversations import SAMPLED, sampled_replies

_REASONING = ("reasoning_content", "reasoning", "thinking")
_REASONING_BLOCKS = ("reasoning_details", "thinking_blocks")
_SYSTEM = ("system", "system_prompt")


class _Table(BaseModel):
    """An empty cell counts as absent. Keys that are no field are kept, so that they can be read or refused."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_empty_cells(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        may_be_empty = ("messages", "content", "text", "arguments")
        return {k: v for k, v in table.items() if v is not None and (k in may_be_empty or not keys.is_empty(v))}

    @property
    def others(self) -> dict[str, Any]:
        return self.model_extra or {}


class _Text(_Table):
    type: Literal["text"]
    text: str


class _Source(BaseModel):
    url: str


class _Image(_Table):
    type: Literal["image_url"]
    image_url: _Source


_Part = Annotated[_Text | _Image, Field(discriminator="type")]


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None


class _Call(_Table):
    id: str | None = None
    function: _Function


class _Message(_Table):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] | str | None = None
    tool_calls: list[_Call] | Json[list[_Call]] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @property
    def reasoning(self) -> str:
        """Providers' blocks count only where no key has it as text. An encrypted block has nothing to train."""
        if given := [self.others[key] for key in _REASONING if key in self.others]:
            return given[0]
        blocks = (block for key in _REASONING_BLOCKS for block in self.others.get(key, ()))
        return "".join(block.get("text") or block.get("thinking") or "" for block in blocks)

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part.text for part in self.content if isinstance(part, _Text))

    @property
    def wire_content(self) -> str | list[Wire]:
        """In parts only if it has an image."""
        if isinstance(self.content, list) and any(isinstance(part, _Image) for part in self.content):
            return [part.model_dump(include={"type", "text", "image_url"}) for part in self.content]
        return self.text

    def check(self, where: str) -> None:
        """Refuses whatever it says that would not reach training."""
        is_reply = self.role == "assistant"
        read = [*keys.MARKS, *((*_REASONING, *_REASONING_BLOCKS) if is_reply else ())]
        for key in filter(self.others.__contains__, _REASONING_BLOCKS):
            if not all(isinstance(block, dict) for block in self.others[key]):
                raise UsageError(f"{where}{key} must be a list of blocks, each with its `text` or `thinking`")
        given = {key: self.others[key] for key in _REASONING if key in self.others}
        if not all(isinstance(text, str) and text == self.reasoning for text in given.values()):
            raise UsageError(f"{' and '.join(where + key for key in given)} must be one text, the reasoning")
        keys.refuse_unread(self.others, read, where, self.text, self.reasoning + self.text if is_reply else "")
        for name, items in (("content", self.content), ("tool_calls", self.tool_calls)):
            for number, item in enumerate(items if isinstance(items, list) else ()):
                keys.refuse_unread(item.others, (), f"{where}{name}.{number}.")
        if keys.is_trained(self.others, where) and not is_reply:
            mark = next(filter(keys.MARKS.__contains__, self.others))
            raise UsageError(f"{where}{mark} asks to train a {self.role} message, and only an assistant's can be")
        if self.others.get(SAMPLED) is True and not is_reply:
            raise UsageError(f"{where}{SAMPLED} is true of a {self.role} message, and only an assistant's can be")
        if self.tool_calls and not is_reply:
            raise UsageError(f"{where}tool_calls are in a {self.role} message, and only an assistant can call")
        has_words_elsewhere = not self.content and not self.others.keys().isdisjoint(("text", "value"))
        if has_words_elsewhere or (self.content is None and not (self.tool_calls or self.reasoning)):
            raise UsageError(f"{where[:-1]}: it has no `content`, only {', '.join(['role', *self.others])}")


class _TemplateOptions(_Table):
    enable_thinking: bool | None = None


class Row(_Table):
    """A row is one conversation of the data. Validation refuses whatever would change its meaning and is not read."""

    messages: list[_Message] | Json[list[_Message]]
    tools: list[dict[str, Any] | Json[dict[str, Any]]] | Json[list[dict[str, Any]]] | None = None
    sampled_turns: int | None = Field(default=None, ge=0)
    """Only the last so many assistant messages are the model's. The others are examples in its prompt."""
    enable_thinking: bool | None = None
    chat_template_kwargs: _TemplateOptions | Json[_TemplateOptions] = _TemplateOptions()

    @model_validator(mode="before")
    @classmethod
    def _with_tools_as_written(cls, row: Any) -> Any:
        """No table format can have padded what is inside a JSON string."""
        has_list = isinstance(row, dict) and isinstance(row.get("tools"), list)
        return row | {"tools": unpadded_tools(row["tools"])} if has_list else row

    @model_validator(mode="after")
    def _means_what_is_trained(self) -> Self:
        replies = set(self.replies)
        for number, message in enumerate(self.messages):
            message.check(f"messages.{number}.")
            if number not in replies and keys.is_trained(message.others, ""):
                by = SAMPLED if message.others.get(SAMPLED) is False else "sampled_turns"
                raise UsageError(f"messages.{number} is marked to be trained, and {by} makes it an example")
        self._check_columns()
        self._read_thinking()
        self._unpad_arguments()
        for key in filter(self.others.__contains__, _SYSTEM):
            self._add_system(key)
        return self

    def _check_columns(self) -> None:
        is_answered = bool(self.messages) and self.messages[-1].role != "user"
        reply = "".join(
            each.reasoning + each.text for each in self.messages if is_answered and each.role == "assistant"
        )
        whole = "".join(message.reasoning + message.text for message in self.messages)
        read = [*keys.MARKS, *_SYSTEM]
        chosen = self.others.get("chosen")
        if chosen and keys.is_copy(chosen, whole if isinstance(chosen, list) else reply):
            read += ["chosen", "rejected"]  # Preference data that comes with the better answer as its `messages`.
        keys.is_trained(self.others, "")  # To refuse its marks here, with the others.
        keys.refuse_unread(self.others, read, "", prompt=whole, reply=reply)

    def _read_thinking(self) -> None:
        options = self.chat_template_kwargs
        if key := next(iter(options.others), None):
            raise UsageError(f"chat_template_kwargs.{key} would be passed over: only enable_thinking is read there")
        if self.enable_thinking is None:
            self.enable_thinking = options.enable_thinking
        elif options.enable_thinking not in (None, self.enable_thinking):
            raise UsageError("enable_thinking and chat_template_kwargs.enable_thinking contradict each other")
        if self.enable_thinking is False and any(self.messages[position].reasoning for position in self.trained):
            raise UsageError("enable_thinking is false, but a reply has reasoning")

    def _unpad_arguments(self) -> None:
        schemas = {tool["function"].get("name"): tool["function"].get("parameters") for tool in self.wire_tools() or ()}
        for number, message in enumerate(self.messages):
            for place, call in enumerate(message.tool_calls or ()):
                function, where = call.function, f"messages.{number}.tool_calls.{place}.function.arguments"
                function.arguments = unpadded_arguments(function.arguments, schemas.get(function.name) or {}, where)

    def _add_system(self, key: str) -> None:
        text = self.others[key]
        if not isinstance(text, str):
            raise UsageError(f"{key} must be the text of the system message")
        if not self.messages or self.messages[0].text.strip().startswith(text.strip()):
            return
        if self.messages[0].role in ("system", "developer"):
            raise UsageError(f"{key} differs from the system message in `messages`: keep one of them")
        self.messages.insert(0, _Message(role="system", content=text))

    @property
    def replies(self) -> list[int]:
        """The positions of the assistant's messages, less the examples in its prompt."""
        if any(isinstance(message.others.get(SAMPLED), bool) for message in self.messages):
            return [at for at, message in enumerate(self.messages) if message.others.get(SAMPLED) is True]
        said = [{"role": message.role, "content": message.text} for message in self.messages]
        return sampled_replies(said, self.sampled_turns, self.others.get("task_data"))

    @property
    def trained(self) -> list[int]:
        """The positions of the messages to learn."""
        if keys.is_trained(self.others, "") is False:
            return []
        return [at for at in self.replies if keys.is_trained(self.messages[at].others, "") is not False]

    def wire_tools(self) -> Tools:
        return [
            tool if "function" in tool else {"type": "function", "function": tool} for tool in self.tools or ()
        ] or None

    def wire_messages(self) -> list[Wire]:
        """A result that names no call answers the first that is open."""
        wires = []
        calls: dict[str, str] = {}  # id -> name
        open_calls: deque[str] = deque()
        for message in self.messages:
            role = "system" if message.role == "developer" else message.role
            wire: Wire = {"role": role, "content": message.wire_content}
            if message.role == "assistant":
                open_calls.clear()
                if message.reasoning:
                    wire["reasoning_content"] = message.reasoning
                for call in message.tool_calls or ():
                    open_calls.append(call.id or f"call{len(calls):05}")
                    calls[open_calls[-1]] = call.function.name
                    wire.setdefault("tool_calls", []).append(_wire_call(open_calls[-1], call.function))
            elif message.role == "tool":
                if not (message.tool_call_id or open_calls):
                    raise UsageError("a tool's result answers no call")
                wire["tool_call_id"] = call_id = message.tool_call_id or open_calls.popleft()
                wire["name"] = message.name or calls.get(call_id, "tool")
            wires.append(wire)
        return wires


def _wire_call(call_id: str, function: _Function) -> Wire:
    arguments = function.arguments or {}
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": function.name, "arguments": written}}
