"""A long conversation costs what its turns do, and gives the tokens that a rollout would."""

import json
from array import array

import pytest

from harness.adapter.token_log import TokenLog
from harness.chat import window
from harness.chat.format import ChatFormat
from harness.chat.template import TemplateRenderer
from harness.models.vision.encoder import ImageEncoder
from harness.sft.examples import read_examples
from harness.state.compact import token_ids, trained_positions
from tests.helpers.long_rows import KINDS, long_conversation
from tests.helpers.support import config, probe, run_group
from tests.helpers.templates import TEMPLATES


def example_of(folder, row, **settings):
    (folder / "data.jsonl").write_text(json.dumps(row))
    [example] = read_examples(config(**settings), folder / "data.jsonl")
    return example


@pytest.mark.parametrize("kind", KINDS)
def test_ten_times_the_turns_are_ten_times_the_work(tmp_path, monkeypatch, kind):
    work = {}

    def count(owner, name, size):
        def counting(*args):
            work[name] = work.get(name, 0) + size(*args)
            return original(*args)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, counting)

    def work_of(turns):
        work.clear()
        example_of(tmp_path, long_conversation(turns, kind))
        return dict(work)

    work_of(8)  # The first use also probes the template.
    count(TemplateRenderer, "ids", lambda _, messages, tools: len(messages))
    count(TemplateRenderer, "extend", lambda _, turn: len(turn.prompt) + len(turn.past))
    count(TemplateRenderer, "parse", lambda _, reply, prompt, tools: len(prompt))
    count(window, "_has_markup", len)
    if kind != "thoughts":  # There each turn is a branch, whose whole prompt is copied.
        count(ImageEncoder, "expand_now", lambda _, ids, *rest: len(ids))
        count(TokenLog, "record", lambda _, prompt, reply, pictures: len(prompt) + len(reply.tokens))
    short, long = work_of(20), work_of(200)
    assert len(short) >= 4 and {name: long[name] / short[name] for name in short if long[name] > 11 * short[name]} == {}


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_template_the_short_cuts_change_no_token(tmp_path, monkeypatch, name):
    def tokens():
        example = example_of(tmp_path, row, model=model)
        return example.turns, [
            (token_ids(each).tolist(), trained_positions(each).tolist()) for each in example.branches
        ]

    model = TEMPLATES[name].save(tmp_path / "model")
    chat = ChatFormat(model, config().renderer)
    kinds = KINDS if chat.shows_tools else ("words", "thoughts")
    row = long_conversation(3, "calls" if chat.shows_tools else "words")
    for kind in (*kinds, *kinds):
        row["messages"] += [{"role": "user", "content": "Go on"}, *long_conversation(4, kind)["messages"][2:]]
    if not chat.renderer.text.knows_reasoning:
        row["messages"] = [each | {"reasoning_content": None} for each in row["messages"]]
    quick = turns, branches = tokens()
    assert {branches[turn.branch][0][turn.end - 1] for turn in turns} == set(chat.reply_ends())
    monkeypatch.setattr(ChatFormat, "render_on_now", lambda *_: None)
    monkeypatch.setattr(ChatFormat, "ending_of", lambda _, prompt: prompt.tolist())
    assert tokens() == quick


@pytest.mark.parametrize("thought", ["", "<think>hm</think>"])
async def test_a_long_conversation_has_the_branches_of_its_rollout(tmp_path, thought):
    [sample], _ = await run_group([f"{thought}a{i}" for i in range(12)], probe(followups=["More"] * 11))
    example = example_of(tmp_path, {"messages": sample.messages})
    assert example.turns == sample.turns and len(example.turns) == 12
    for ours, theirs in zip(example.branches, sample.branches, strict=True):
        assert (ours.tokens, ours.loss_mask) == (theirs.tokens, theirs.loss_mask)


def test_a_prompts_ending_reaches_back_to_a_stop_token_and_not_to_the_start():
    chat = ChatFormat(config().model, config().renderer)
    ending = chat.ending_of(array("i", [5] * 10_000 + chat.stop_ids + [6] * 300))
    assert ending[-301:] == chat.stop_ids + [6] * 300 and len(ending) < 1000
