"""Whatever an agent does to its history, each reply that it received is trained once, and can be read and exported."""

import asyncio
import contextlib
import copy
import json
import tempfile
from collections import Counter
from pathlib import Path

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Status, read_rollouts
from harness.sft.examples import read_examples
from harness.store.export import Selection, export
from harness.testing import ScriptedPolicy, tool_call
from harness.view.transcript import transcript_of
from loops import LocalhostLoop
from tests.helpers.dialects import LOOK
from tests.helpers.speakers import SPEAKERS
from tests.helpers.stored_runs import MadeRun
from tests.helpers.support import config, decode, probe

CONTEXT = 20_000
MOVES = ("turn", "call", "same", "compact", "helpers", "fork", "retry", "drop reasoning", "window", "hang", "overflow")


class Model(ScriptedPolicy):
    """It does as the prompt's last words say. No two replies are alike, unless it is told to say the same."""

    def __init__(self, args):
        super().__init__(args, self._reply)
        self.count = 0
        self.hanging = asyncio.Event()
        self.aborted = asyncio.Event()

    def _reply(self, prompt, seed):
        self.count += 1
        order = prompt.rpartition("@")[2]
        if order.startswith("same"):
            return "Yes"
        thought = f"<think>\nthought {self.count}\n</think>\n\n" if self.count % 3 else ""
        return f"{thought}reply {self.count}" + (tool_call("look", at="x") if order.startswith("call") else "")

    async def _generate(self, tokens, sampling, affinity):
        if decode(tokens).rpartition("@")[2].startswith("hang"):
            self.hanging.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.aborted.set()
        return await super()._generate(tokens, sampling, affinity)


def without_reasoning(item):
    if isinstance(item.get("content"), list) and item.get("role") == "assistant" and "type" not in item:
        return item | {"content": [block for block in item["content"] if block.type != "thinking"]}
    return {key: value for key, value in item.items() if key != "reasoning_content"}


class Agent:
    def __init__(self, model, kind, stream, moves):
        self.received = []
        self.error = None
        self._model, self._kind, self._stream, self._moves = model, kind, stream, moves

    async def _ask(self, speaker, order):
        speaker.say(f"@{order}")
        said = await speaker.ask()
        self.received.append((said.reasoning.strip(), said.content.strip()))
        if said.calls:
            speaker.answer([(call, "seen") for call in said.calls])
        return said

    def _aside(self, speaker):
        other = copy.copy(speaker)
        other.history = list(speaker.history)
        return other

    async def _help(self, client, name):
        helper = self._kind(client, (), f"You are {name}.", self._stream)
        for order in ("turn", "same"):
            await self._ask(helper, order)

    async def play(self, client):
        main = self._kind(client, [LOOK], "Be brief.", self._stream)
        opening = list(main.history)
        exchanges = []  # Where each begins in the history.
        for move in (*self._moves, "turn"):
            exchanges.append(len(main.history))
            match move:
                case "compact":
                    summary = await self._ask(main, "turn")
                    main.history, exchanges = list(opening), []
                    main.say(summary.content)
                case "helpers":
                    await asyncio.gather(self._help(client, "A"), self._help(client, "B"))
                case "fork":
                    await self._ask(self._aside(main), "turn aside")
                case "retry":
                    await self._ask(self._aside(main), "same")
                    await self._ask(main, "same")
                case "drop reasoning":
                    main.history = [without_reasoning(item) for item in main.history if item.get("type") != "reasoning"]
                case "window":
                    main.history, exchanges = [*opening, *main.history[exchanges[-2:][0] :]], []
                case "hang":
                    asking = asyncio.create_task(self._ask(self._aside(main), "hang"))
                    await self._model.hanging.wait()
                    asking.cancel()
                    await asyncio.wait_for(self._model.aborted.wait(), 30)
                    self._model.hanging.clear()
                    self._model.aborted.clear()
                case "overflow":
                    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)):
                        await self._ask(self._aside(main), "x" * CONTEXT)
                case order:
                    await self._ask(main, order)


playing: list[Agent] = []


async def agent(client):
    try:
        await playing[-1].play(client)
    except BaseException as error:
        playing[-1].error = error


@pytest.fixture(scope="module")
def play():
    seat = {"harness": {"id": "function", "path": f"{__name__}.agent"}, "max_turns": 200}
    args = config(env=probe({"reward": "constant"}, agent=seat), engine={"context_length": CONTEXT})
    model = Model(args)
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:
        loop = runner.run(LocalhostLoop(args, engine=model).__aenter__())
        stack.callback(lambda: runner.run(loop.__aexit__()))

        def run(*how):
            playing[:] = [Agent(model, *how)]
            [sample] = runner.run(loop.run(loop.tasks(1)[0], 1, "eval"))
            if playing[0].error:
                raise playing[0].error
            return sample, Counter(playing[0].received)

        yield run


def words(text):
    """A sampled text as (reasoning, content)."""
    thought, _, rest = text.removesuffix("<|im_end|>").rpartition("</think>")
    return thought.removeprefix("<think>").strip(), rest.partition("<tool_call>")[0].strip()


def trained(sample):
    """Each turn's text, once the masks are seen to be 1 on the turns and nowhere else."""
    masks = [[0] * len(branch.tokens) for branch in sample.branches]
    for branch, start, end in sample.turns:
        masks[branch][start:end] = [count + 1 for count in masks[branch][start:end]]
    assert masks == [list(branch.loss_mask) for branch in sample.branches]
    return [words(decode(sample.branches[branch].tokens[start:end])) for branch, start, end in sample.turns]


def said(message):
    return message.get("reasoning_content", "").strip(), message["content"].strip()


@settings(max_examples=60)
@given(st.sampled_from(SPEAKERS), st.booleans(), st.lists(st.sampled_from(MOVES), max_size=10))
def test_each_reply_that_was_received_is_trained_read_and_exported_once(play, kind, stream, moves):
    sample, received = play(kind, stream, moves)
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1), sample.error
    turns = trained(sample)
    assert Counter(turns) == received and sample.metadata["turns"] == len(turns)

    marked = [message for conversation in sample.conversations for message in conversation if message["sampled"]]
    assert sorted((message["turn"], said(message)) for message in marked) == list(enumerate(turns))
    assert [message["content"] for message in sample.conversations[-1]] == [each["content"] for each in sample.messages]
    assert [said(entry.reply) for entry in transcript_of(sample)] == turns

    with tempfile.TemporaryDirectory() as folder:
        run = MadeRun(Path(folder, "run"))
        run.step(1, [[sample]])
        [stored] = read_rollouts(run.path)
        assert stored == sample
        assert [each.tools for each in stored.conversations] == [each.tools for each in sample.conversations]
        [line] = export(run.path, Selection())
        own = [message for each in json.loads(line)["conversations"] for message in each["own"]]
        assert Counter(said(message) for message in own if message["sampled"]) == received
        Path(folder, "data.jsonl").write_bytes(line)
        for data in (run.path, Path(folder, "data.jsonl")):
            [example] = read_examples(config(), data)
            assert Counter(trained(example)) == received
