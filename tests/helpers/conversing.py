"""Plays generated conversations with a model that writes as its template does, and holds our ids to the template's."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from harness import Status
from harness.adapter.token_log import TokenLog
from harness.chat.format import chat_format
from harness.models.files import load_tokenizer
from harness.sft.exported import rows_of
from harness.sft.tokens import play_back
from harness.store.export import as_row
from harness.testing import ScriptedPolicy
from loops import LocalhostLoop
from tests.helpers.speakers import SPEAKERS
from tests.helpers.support import config, probe

PROPERTIES = {
    "text": {"type": "string", "description": "Any."},
    "count": {"type": "integer", "description": "A number."},
    "flag": {"type": "boolean", "description": "Yes or no."},
    "items": {"type": "array", "items": {"type": "string"}, "description": "Some."},
}
TOOLS = [
    {"name": name, "description": "Do it, 今.", "parameters": {"type": "object", "properties": PROPERTIES}}
    for name in ("edit", "edit_all")
]

_PIECES = ["a", "b c", "東京", "é", "🙂", " ", "  ", "\n", "\n\n", "\t", '"', "\\", "007", "true", '{"a": 1}', "null"]
texts = st.lists(st.sampled_from(_PIECES), max_size=4).map("".join)
words = st.builds("{}w{}".format, texts, texts)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "count": st.integers(-5, 500),
        "flag": st.booleans(),
        "items": st.lists(texts, max_size=2),
    },
)


@dataclass
class Turn:
    reasoning: str | None
    content: str
    calls: list
    follows: str
    """The user's next words, or each tool's result."""


@dataclass
class Conversation:
    speaker: type
    stream: bool
    system: str | None
    opening: str
    turns: list


def conversations(template):
    said = words.map(str.strip) if template.trims else words
    call = st.tuples(st.sampled_from(["edit", "edit_all"]), arguments)
    calls = st.lists(call, max_size=template.has_tools * (1 if template.bare_calls else 2))
    reasoning = said if template.always_thinks else st.none() | said if template.thinks else st.none()
    turns = st.builds(Turn, reasoning, st.just("") | said, calls, words)
    if template.bare_calls:
        turns = turns.map(lambda turn: replace(turn, content="") if turn.calls else turn)
    return st.builds(
        Conversation,
        st.sampled_from(SPEAKERS),
        st.booleans(),
        st.none() | words,
        words,
        st.lists(turns, min_size=2, max_size=4),
    )


class Stage:
    """One loop for many conversations. `turns` counts those that were compared."""

    current = None

    def __init__(self, template, model):
        self.turns = 0
        self._template = template
        self._tokenizer = load_tokenizer(model)
        self._runner = asyncio.Runner()
        agent = {"harness": {"id": "function", "path": f"{__name__}.agent"}}
        self._args = config(model=model, env=probe(agent=agent))
        self._policy = ScriptedPolicy(self._args, lambda prompt, seed: self._reply)
        self._tools = TOOLS if template.has_tools else []

    @contextlib.contextmanager
    def opened(self):
        with self._runner:
            self._loop = self._runner.run(LocalhostLoop(self._args, engine=self._policy).__aenter__())
            try:
                yield self
            finally:
                self._runner.run(self._loop.__aexit__())

    def play(self, conversation):
        Stage.current = self
        self._conversation = conversation
        self._error = None
        self._replies = []
        [sample] = self._runner.run(self._loop.run(self._loop.tasks(1)[0], 1, "eval"))
        if self._error:
            raise self._error
        assert sample.status == Status.COMPLETED, sample.error
        trained = [t for b in sample.branches for t, mask in zip(b.tokens, b.loss_mask, strict=True) if mask]
        assert sorted(trained) == sorted(token for reply in self._replies for token in reply)
        self._check_supervised_tokens(sample)

    def _check_supervised_tokens(self, sample):
        """`harness sft` makes of the stored messages what was sampled."""
        always_reasoned = all(turn.reasoning for turn in self._conversation.turns[: len(self._replies)])
        if not self._replies or (self._template.omits_empty_thoughts and not always_reasoned):
            return
        tokens = TokenLog()
        for row in rows_of(as_row(sample)):
            play_back(chat_format(self._args), row.wire_messages(), row.wire_tools(), row.trained, tokens)
        turns = [(tokens.branches[turn.branch].tokens, turn) for turn in tokens.turns]
        assert [list(ids[turn.start : turn.end]) for ids, turn in turns] == self._replies
        assert [list(ids[: turn.start]) for ids, turn in turns] == self._policy.prompts[-len(turns) :]

    def _text(self, messages, *, prompt):
        if self._template.content_in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        tools = [{"type": "function", "function": tool} for tool in self._tools] or None
        return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)

    def _message(self, reasoning, content, calls):
        written = json.dumps if self._template.arguments_as_text else lambda values, **_: values
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": written(values, ensure_ascii=False)}}
            for id, name, values in calls
        ]
        optional = {"reasoning_content": reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}

    def _sampled(self, history, reply, following):
        """The ids of `reply` as the template writes it after its own generation prompt, if it does."""
        asked = self._text(history, prompt=True)
        stops = self._tokenizer.convert_tokens_to_ids(list(self._template.stops))
        for after in ([], following):  # Where no token closes a turn, the next speaker's ends it.
            answered = self._text([*history, reply], prompt=False)
            if not answered.startswith(asked):
                return None
            ids = self._tokenizer.encode(answered[len(asked) :], add_special_tokens=False)
            if after:
                everything = self._tokenizer.encode(self._text([*history, reply, *after], prompt=False))
                ids.append(next(token for token in reversed(everything) if token in stops))
            if (end := next((i for i, token in enumerate(ids) if token in stops), None)) is not None:
                return ids[: end + 1]

    async def converse(self, client):
        conversation = self._conversation
        speaker = conversation.speaker(client, self._tools, conversation.system, conversation.stream)
        speaker.say(conversation.opening)
        history = [{"role": "user", "content": conversation.opening}]
        if conversation.system and self._template.has_system:
            history.insert(0, {"role": "system", "content": conversation.system})
        elif conversation.system:
            history[0]["content"] = f"{conversation.system}\n\n{conversation.opening}"
        for turn in conversation.turns:
            calls = [(f"unsent{i:03}", *call) for i, call in enumerate(turn.calls)]
            following = _following(calls, turn.follows)
            self._reply = self._sampled(history, self._message(turn.reasoning, turn.content, calls), following)
            if self._reply is None:
                return
            self._replies.append(self._reply)
            said = await speaker.ask()
            assert self._tokenizer.decode(self._policy.prompts[-1]) == self._text(history, prompt=True)
            assert self._policy.prompts[-1] == self._tokenizer.encode(
                self._text(history, prompt=True), add_special_tokens=False
            )
            assert json.dumps([call[1:] for call in said.calls], sort_keys=True) == json.dumps(
                turn.calls, sort_keys=True
            )
            heard = [text.strip() if self._template.trims else text for text in (said.content, said.reasoning)]
            assert heard == [turn.content, turn.reasoning or ""]
            self.turns += 1
            history += [self._message(said.reasoning, said.content, said.calls), *_following(said.calls, turn.follows)]
            if said.calls:
                speaker.answer([(call, turn.follows) for call in said.calls])
            else:
                speaker.say(turn.follows)


def _following(calls, text):
    results = [{"role": "tool", "tool_call_id": id, "name": name, "content": text} for id, name, _ in calls]
    return results or [{"role": "user", "content": text}]


async def agent(client):
    try:
        await Stage.current.converse(client)
    except Exception as error:
        Stage.current._error = error
