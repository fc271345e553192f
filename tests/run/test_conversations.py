"""All of a rollout's conversations and notes reach hooks, the store, the export and `harness sft`."""

import json
import pickle

import pyarrow.parquet as pq
import pytest
from long_agents import user
from openai.types.chat import ChatCompletionMessage

from harness import Conversation, RolloutGroup, RolloutState, read_rollouts
from harness.errors import UsageError
from harness.sft.examples import read_examples
from harness.store import layout
from harness.store.export import Selection, export
from harness.testing import stub_model, tool_call, trained_text
from harness.workers.serialization import pack_group
from tests.helpers.dialects import conversing
from tests.helpers.seeing import as_url, noise
from tests.helpers.speakers import Chat
from tests.helpers.stored_runs import MadeRun
from tests.helpers.support import chat_endpoint, config, probe, run_command, run_group
from tests.helpers.training import train


def with_agent(name, task=None, **env):
    harness = {"id": "function", "path": f"long_agents.{name}"}
    return probe(task or {"reward": "constant"}, agent={"harness": harness}, **env)


def sampled(sample):
    return [each["content"] for conversation in sample.conversations for each in conversation if each["sampled"]]


def exported(folder, sample):
    run = MadeRun(folder / "run")
    run.step(1, [[sample]])
    [line] = export(run.path, Selection())
    return json.loads(line)


def learned(folder, line, **settings):
    (folder / "data.jsonl").write_text(json.dumps(line))
    [example] = read_examples(config(**settings), folder / "data.jsonl")
    return [text.removesuffix("<|im_end|>") for text in trained_text(example)]


NINE = [f"Reply {number}" for number in range(1, 10)]


@pytest.mark.slow
def test_a_hook_sees_every_turn_that_a_worker_played(scripted, tmp_path, hook):
    seen = []
    settings = scripted | {"env": with_agent("compacting", {"reward": "parity"}), "steps": 1, "rollout_workers": 1}
    path = hook(lambda args, groups: seen.extend(sample for group in groups for sample in group))
    assert train(tmp_path, settings | {"rollout_sample_filter_path": path}) == 0
    stored = {sample.index: sample for sample in read_rollouts(tmp_path / "run")}
    assert seen and all(sample.conversations == stored[sample.index].conversations for sample in seen)
    for sample in seen:
        assert list(map(len, sample.conversations)) == [6, 6, 6] and isinstance(sample.conversations[0], Conversation)
        assert [f"{text}<|im_end|>" for text in sampled(sample)] == trained_text(sample, scripted["model"])


async def test_each_screenshot_is_kept_once_and_exported_in_its_place(tmp_path):
    urls = [as_url(noise(seed)) for seed in range(4)]
    model = stub_model(vision=True)
    [sample], _ = await run_group(NINE, with_agent("watching", taskset={"prompts": [" ".join(urls)]}), model=model)
    line = exported(tmp_path, sample)
    [stored] = read_rollouts(tmp_path / "run")
    assert [conversation[-2]["content"][0]["image_url"]["url"] for conversation in stored.conversations] == urls
    assert [json.dumps(line["conversations"]).count(url) for url in urls] == [1] * 4
    part = layout.Part(tmp_path / "run", 1, "train")
    assert pq.read_table(part.images).num_rows == 4 and "base64" not in str(pq.read_table(part.tokens)["conversations"])
    assert learned(tmp_path, line, model=model) == NINE[:4] and line["sampled_turns"] == 1


async def test_a_history_that_is_rewritten_on_every_turn_is_stored_and_exported_in_the_space_of_its_turns(
    tmp_path, hook
):
    async def talk(speaker):
        for _ in range(40):
            speaker.say(f"Question {len(speaker.history)}?")
            await speaker.ask()
            del speaker.history[-1]["reasoning_content"]

    _, sample, _ = await conversing(hook, Chat, talk, [f"<think>Hm</think>{number}" for number in range(40)])
    line = exported(tmp_path, sample)
    [cell] = pq.read_table(layout.Part(tmp_path / "run", 1, "train").tokens)["conversations"].to_pylist()
    assert len(sample.conversations) == 40 and "Question" not in cell and cell.count("Hm") == 39
    assert json.dumps(line["conversations"]).count("Question") == 40 and json.dumps(line).count('"Look."') == 1
    assert sample.conversations[5][0] is sample.conversations[30][0]


async def test_a_reply_that_the_agent_got_changed_is_recorded_and_learned_as_it_was_sampled(tmp_path, hook):
    calls = tool_call("look", at="first") + tool_call("look", at="second")

    async def talk(speaker):
        speaker.say("Go")
        await speaker.ask()
        speaker.say("And?")
        speaker.answer([((await speaker.ask(parallel_tool_calls=False)).calls[0], "seen")])
        await speaker.ask()

    _, sample, _ = await conversing(hook, Chat, talk, ["rude", calls, "1"], taskset="guarded-env")
    replies = [(each["content"], each["sampled"]) for each in sample.conversations[-1] if each["role"] == "assistant"]
    assert replies == [("[removed]", False), (None, False), ("1", True)]
    rude, both, last = learned(tmp_path, exported(tmp_path, sample))
    assert (rude, last) == ("rude", "1") and "first" in both and "second" in both


async def test_an_edit_of_an_exported_line_counts_or_is_refused(tmp_path):
    [sample], _ = await run_group(NINE, with_agent("compacting"))
    line = exported(tmp_path, sample)
    assert learned(tmp_path, line) == NINE
    line["messages"][-1]["content"] = "Mended"
    line["messages"][1]["weight"] = 0
    assert learned(tmp_path, line) == [*NINE[:6], "Reply 8", "Mended"]
    alone = {key: line[key] for key in ("messages", "tools", "sampled_turns")}
    assert learned(tmp_path, alone) == ["Reply 8", "Mended"]
    for edit in ({"messages": line["messages"][:2]}, {"sampled_turns": 1}):
        with pytest.raises(UsageError, match=r"line 1: .* remove `conversations`"):
            learned(tmp_path, line | edit)
    line["conversations"][1] |= {"base": 5, "shared": 1}
    with pytest.raises(UsageError, match="not as `harness export` writes it"):
        learned(tmp_path, line)


async def test_a_conversation_with_its_marks_serves_as_a_row(tmp_path):
    [sample], _ = await run_group(NINE, with_agent("compacting"))
    sample.conversations[0][1]["sampled"] = False
    assert learned(tmp_path, {"messages": sample.conversations[0]}) == NINE[1:3]


async def test_an_edit_of_messages_reaches_the_whole_record(tmp_path):
    [sample], _ = await run_group(NINE, with_agent("compacting"))
    sample.messages[-1]["content"] = "Mended"
    sample.messages.append(user("Well done"))
    line = exported(tmp_path / "edited", sample)
    assert learned(tmp_path, line) == [*NINE[:8], "Mended"] and NINE[8] not in json.dumps(line)
    sample.messages = [each for each in sample.messages if each["content"] != "Mended"]
    assert learned(tmp_path, exported(tmp_path / "cut", sample)) == NINE[:8]


@pytest.mark.parametrize("travels_as_json", [False, True])
def test_an_sdks_message_is_marked_as_sampled_and_an_example_is_not(tmp_path, travels_as_json):
    example, reply = (ChatCompletionMessage(role="assistant", content=text) for text in ("Example", "Reply"))
    sample = RolloutState(reward=1.0, messages=[user("Like this"), example, user("Go"), reply])
    if travels_as_json:
        sample.metadata["unpicklable"] = (each for each in ())
        [sample] = pickle.loads(pack_group(RolloutGroup([sample])))
    sample.metadata["turns"] = 1  # As the manager finds it from the mask.
    assert learned(tmp_path, exported(tmp_path, sample)) == ["Reply"]


def test_a_rollout_function_may_give_plain_lists(tmp_path):
    held = [[user("Hi"), {"role": "assistant", "content": text, "sampled": True}] for text in "ab"]
    assert learned(tmp_path, exported(tmp_path, RolloutState(reward=1.0, conversations=held))) == ["a", "b"]


@pytest.mark.slow
def test_a_judges_verdict_and_the_endpoints_counts_are_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-a-key-of-the-judge")
    with chat_endpoint(lambda body: "Sound, by sk-a-key-of-the-judge") as (url, _):
        env = {"taskset": {"id": "noting-env", "task": {"url": url}}}
        settings = {"model": "m", "client": {"base_url": url}, "env": env, "n_samples_per_prompt": 1}
        assert run_command("eval", tmp_path, settings) == 0
    [sample, *_] = read_rollouts(tmp_path / "run")
    assert sample.metadata["info"]["verdict"] == {"reason": "Sound, by <redacted>"}
    assert sample.metadata["info"]["judge_calls"][0]["response"]["message"]["content"].startswith("Sound")
    assert sample.metadata["usage"] == sample.metadata["judge_usage"] == {"prompt_tokens": 10, "completion_tokens": 3}


async def test_what_a_seat_that_is_not_trained_noted_is_kept_with_the_sample():
    with chat_endpoint(lambda body: "0") as (url, _):
        helper = {"model": "other", "client": {"type": "eval", "base_url": url}}
        [sample], _ = await run_group(["1 1 a"], {"taskset": {"id": "team-env"}, "helper": helper, "peer_key": "noted"})
    usage = {"prompt_tokens": 10, "completion_tokens": 3}
    assert sample.metadata["other_seats"] == [{"agent": "helper", "info": {"peer_key": "noted"}, "usage": usage}]
