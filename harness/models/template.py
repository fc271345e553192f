"""A renderer for any chat template, which carries sampled ids into the next turn.

The text between two turns is taken from the template itself, on a stub conversation, so a turn costs the
same however long the history is. Probes at start-up find where the template would rewrite that history.
"""

import json
import re
from typing import Any

from jinja2 import TemplateError
from renderers import DefaultRendererConfig
from renderers.default import DefaultRenderer
from renderers.parsers import TOOL_PARSERS

from harness.config.schema import RendererConfig

Wire = dict[str, Any]
"""A message or a tool, in OpenAI's form."""

_MARK = "zqxmarkxqz"
_USER = {"role": "user", "content": "a"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "zqxtool",
            "description": "A probe.",
            "parameters": {
                "type": "object",
                "properties": {"text": {"type": "string", "description": "Any."}},
            },
        },
    }
]
_RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "zqxtool", "content": "zqxresult"}


def _stub_reply(results: list[Wire]) -> Wire:
    """An assistant turn that ends with _MARK, and made the calls that `results` answer."""
    calls = [
        {
            "id": r["tool_call_id"],
            "type": "function",
            "function": {"name": r.get("name", "f"), "arguments": {}},
        }
        for r in results
    ]
    if not calls:
        return {"role": "assistant", "content": _MARK}
    calls[-1]["function"]["arguments"] = {"text": _MARK}
    return {"role": "assistant", "content": "", "tool_calls": calls}


class TemplateRenderer(DefaultRenderer):
    def __init__(self, tokenizer: Any, config: RendererConfig, eos_ids: set[int]) -> None:
        thinking = {} if config.enable_thinking is None else {"enable_thinking": config.enable_thinking}
        super().__init__(tokenizer, DefaultRendererConfig.model_validate(thinking))
        self._chat = tokenizer
        self._options = thinking
        self._stop_ids = sorted(eos_ids | self._closers(_stub_reply([])))
        self._tool_parser = self._find_tool_parser()
        stops = tokenizer.convert_ids_to_tokens(self._stop_ids)
        self._stop_text = re.compile("|".join(re.escape(text) for text in stops if text) or "(?!)")
        self._appends = self._only_appends()
        self._drops_reasoning = self._roles_that_drop_reasoning(config)

    def _roles_that_drop_reasoning(self, config: RendererConfig) -> set[str]:
        """The roles whose message makes the template leave out the reasoning before it."""
        template = str(self._chat.chat_template)
        thinks = "</think>" in template or "reasoning_content" in template
        if not thinks or config.thinking_retention == "all":
            return set()
        if config.thinking_retention == "tool_cycle":
            return {"user"}
        probes = [_USER, _RESULT] if self.supports_tools else [_USER]
        return {message["role"] for message in probes if self._drops(message)}

    def _text(self, messages: list[Wire], tools: list[Wire] | None = None, *, prompt: bool = True) -> str:
        return self._chat.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **self._options
        )

    def _encode(self, text: str) -> list[int]:
        return self._chat.encode(text, add_special_tokens=False)

    def _closers(self, reply: Wire) -> set[int]:
        """The token that ends a turn, which need not be the tokenizer's end of text."""
        after = self._encode(self._text([_USER, reply], prompt=False).rpartition(_MARK)[2])
        added = self._chat.added_tokens_decoder
        return set([token for token in after if token in added and added[token].special][:1])

    def _find_tool_parser(self) -> Any:
        """The parser that reads back a call as this template writes it, if the template shows tools at all."""
        try:
            offered = self._text([_USER], _TOOLS)
            called = self._text([_USER, _stub_reply([_RESULT])], _TOOLS, prompt=False)
            answered = self._text([_USER, _stub_reply([_RESULT]), _RESULT], _TOOLS)
        except (TemplateError, TypeError):
            return None
        if "zqxtool" not in offered or "zqxresult" not in answered:
            return None
        asked = self._text([_USER], _TOOLS, prompt=False)
        for kind in TOOL_PARSERS.values():
            parser = kind(self._chat)
            for call in parser.extract(self._encode(called[len(asked) :]))[1]:
                if call.name == "zqxtool" and _MARK in json.dumps(call.arguments):
                    return parser
        return None

    def _only_appends(self) -> bool:
        """Whether what follows a turn is the same wherever the turn stands, and leaves the past alone."""
        tools = _TOOLS if self.supports_tools else None
        turn = [{"role": "assistant", "content": "b"}, _USER]
        shorter = self._text([_USER, *turn], tools, prompt=False)
        longer = self._text([_USER, *turn, _stub_reply([]), _USER], tools)
        glue = self._text([_USER, _stub_reply([]), _USER], tools).partition(_MARK)[2]
        return longer.startswith(shorter) and longer.partition(_MARK)[2] == glue

    def _drops(self, following: Wire) -> bool:
        reply = _stub_reply([following] if following["role"] == "tool" else []) | {"reasoning_content": "zqxthought"}
        return "zqxthought" not in self._text([_USER, reply, following], _TOOLS if self.supports_tools else None)

    def get_stop_token_ids(self) -> list[int]:
        return self._stop_ids

    def extend(
        self,
        prompt: list[int],
        reply: list[int],
        tail: list[Wire],
        tools: list[Wire] | None,
        *,
        reasoned: bool,
    ) -> list[int] | None:
        """The next prompt, or None where the template rewrites the history. `reasoned`: it holds reasoning."""
        if not self._appends or (reasoned and any(message["role"] in self._drops_reasoning for message in tail)):
            return None
        if any(message.get("tool_calls") for message in tail):
            return None
        stub = _stub_reply([message for message in tail if message["role"] == "tool"])
        glue = self._text([_USER, stub, *tail], tools).partition(_MARK)[2]
        if closer := self._stop_text.search(glue):
            glue = glue[closer.start() :]
        ids = self._encode(glue)
        if closer and reply and reply[-1] in self._stop_ids:  # The model has ended its turn itself.
            ids = ids[1:]
        return prompt + reply + ids
