"""`agent.harness.compact`, in our chat and shell agents."""

import pytest

from harness import Status
from harness.errors import UsageError
from harness.models.files import load_tokenizer
from harness.testing import tool_call, trained_text
from loops import LocalhostLoop
from loops.agents.compaction import ASK, GO_ON
from tests.helpers.support import chat_endpoint, config, decode, probe, run_group
from tests.helpers.templates import Template, jinja, raising

SMALL = {"engine": {"context_length": 4000}, "sampling": {"max_tokens": 200}}
ROOMY = {"engine": {"context_length": 6000}, "sampling": {"max_tokens": 900}}
READ = tool_call("calc_repeat", text="word " * 20, times=4)


def model(calls, summary="Summary {}", call=READ):
    """It makes so many calls, sums up whenever it is asked to, and then says 1."""
    said = []

    def reply(prompt, seed):
        is_asked = ASK in prompt.rpartition("<|im_start|>assistant")[0].rpartition("<|im_start|>")[2]
        said.append(summary.format(len(said)) if is_asked else call if said.count(call) < calls else "1")
        return said[-1]

    return reply, said


def compacting(compact=True, task=None, agent=None, **env):
    return probe(task or {"tools": {}}, agent={"harness": {"id": "chat", "compact": compact}, **(agent or {})}, **env)


async def test_each_summary_trains_and_the_history_goes_on_from_it():
    reply, said = model(20)
    [sample], policy = await run_group(reply, compacting(taskset={"system": "Be brief"}), **ROOMY)
    summaries = [text for text in said if text.startswith("Summary")]
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1) and len(summaries) >= 2
    assert trained_text(sample) == [f"{text}<|im_end|>" for text in said]
    assert len(sample.conversations) == len(sample.branches) == len(summaries) + 1
    for summary, before, after in zip(summaries, sample.conversations, sample.conversations[1:], strict=False):
        assert [(each["content"], each["sampled"]) for each in before[-2:]] == [(ASK, False), (summary, True)]
        opening = [(each["content"], each["sampled"]) for each in after[:4]]
        assert opening == [("Be brief", False), ("Task 0", False), (summary, False), (GO_ON, False)]
    assert max(map(len, policy.prompts)) <= 6000 - 900
    assert sample.metadata["token_budget"] > 6000


async def test_without_it_the_same_run_is_truncated_and_with_room_it_changes_nothing():
    [sample], _ = await run_group(model(20)[0], compacting(False), **SMALL)
    assert (sample.status, sample.cause) == (Status.TRUNCATED, "context_length")
    prompts = [(await run_group(model(2)[0], compacting(each), **SMALL))[1].prompts for each in (False, True)]
    assert prompts[0] == prompts[1]


async def test_a_number_is_the_most_tokens_of_a_prompt_but_for_a_summarys():
    [sample], policy = await run_group(model(10)[0], compacting(2500))
    assert sample.reward == 1 and len(sample.conversations) > 2
    assert all(len(prompt) <= 2500 or ASK in decode(prompt) for prompt in policy.prompts)


@pytest.mark.parametrize(
    ("summary", "settings"),
    [
        ("", {}),
        ("<think>1</think>", {}),
        ("1" + READ.replace("{", "{{").replace("}", "}}"), {}),
        ("1" * 300, {}),
        ("1" * 1500, {"sampling": {"max_tokens": 2000}, "engine": {"context_length": 100_000}, "compact": 2000}),
    ],
    ids=["empty", "only a thought", "a call", "cut short", "too long to help"],
)
async def test_a_summary_that_fails_or_does_not_help_truncates_and_is_never_the_answer(summary, settings):
    reply, said = model(20, summary)
    settings = SMALL | settings
    [sample], _ = await run_group(reply, compacting(settings.pop("compact", True)), **settings)
    assert (sample.status, sample.cause, sample.reward) == (Status.TRUNCATED, "compaction_failed", 0)
    assert len(sample.turns) == len(said) and said[-1] != READ and said[-2] == READ


async def test_a_summary_on_the_last_turn_allowed_is_not_the_answer():
    reply, said = model(20, "7")
    await run_group(reply, compacting(), **SMALL)
    [sample], _ = await run_group(model(20, "7")[0], compacting(agent={"max_turns": said.index("7") + 1}), **SMALL)
    assert (sample.cause, sample.messages[-1]["content"], sample.reward) == ("max_turns", "7", 0)


async def test_a_result_too_large_to_sum_up_follows_the_summary_as_it_is():
    large = tool_call("calc_repeat", text="large " * 10, times=22)
    replies = [READ, READ, READ, large, "Summary", "1"]
    [sample], policy = await run_group(replies, compacting(), **SMALL)
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1)
    assert "large" not in decode(policy.prompts[-2]) and decode(policy.prompts[-2]).count("word " * 20) == 3 * 5
    assert [each["role"] for each in sample.messages] == ["user", "assistant", "user", "assistant", "tool", "assistant"]
    assert "word" not in decode(policy.prompts[-1]) and decode(policy.prompts[-1]).count("large " * 10) == 23
    assert sorted(trained_text(sample)) == sorted(f"{text}<|im_end|>" for text in replies)


async def test_a_users_next_turn_is_never_summed_up_before_it_is_answered():
    followups = [f"Question {number}. " + "x" * 600 for number in range(12)]
    reply, said = model(0)
    [sample], policy = await run_group(reply, compacting(task={"reward": "said"}, followups=followups), **SMALL)
    assert sample.reward == 1 and said.count("1") == 13 < len(said)
    answered = [decode(prompt) for prompt, text in zip(policy.prompts, said, strict=True) if text == "1"]
    assert all(question in prompt[-700:] for question, prompt in zip(followups, answered[1:], strict=True))


@pytest.mark.needs("bwrap")
@pytest.mark.parametrize("fenced", [False, True])
async def test_the_shell_keeps_its_state_through_a_compaction(fenced):
    command = "n=$((n + 1)); echo $n > count; seq 150"
    reply, _ = model(15, call=f"```bash\n{command}\n```" if fenced else tool_call("bash", command=command))
    harness = {"id": "shell", "compact": True, "format": "fenced" if fenced else "tool"}
    env = probe({"reward": "grep -x 15 count"}, loop="sandbox", agent={"harness": harness})
    [sample], _ = await run_group(reply, env, **SMALL)
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1) and len(sample.conversations) > 2


async def test_a_template_that_takes_no_user_after_a_result_can_compact(tmp_path):
    guard = raising("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    saved = Template(jinja(guard=guard)).save(tmp_path)
    [sample], policy = await run_group(model(20)[0], compacting(), model=saved, **SMALL)
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1), sample.error
    assert any(ASK in load_tokenizer(saved).decode(prompt) for prompt in policy.prompts)


@pytest.mark.parametrize("compact", [True, 12], ids=["by its error", "by its counts"])
async def test_an_endpoint_is_compacted_too(compact):
    def answer(body):
        if compact is True and len(body["messages"]) > 6:
            return 400, "maximum context length"
        return "Summary" if body["messages"][-1]["content"] == ASK else "1"

    with chat_endpoint(answer) as (url, _):
        env = compacting(compact, {"reward": "said"}, followups=["More"] * 4)
        async with LocalhostLoop(config(client={"base_url": url}, env=env)) as loop:
            [sample] = await loop.run(loop.tasks(1)[0], 1, "eval")
    assert (sample.status, sample.reward, sample.messages[1]["content"]) == (Status.COMPLETED, 1, "Summary")


@pytest.mark.parametrize("value", [0, 1, -5, "often"])
async def test_a_value_that_means_nothing_is_refused(value):
    with pytest.raises(UsageError, match=r"harness\.compact"):
        await run_group([], compacting(value))


async def test_a_users_turn_that_fits_the_context_is_answered_however_large():
    env = compacting(task={"reward": "said"}, followups=["x" * 4300])
    [sample], policy = await run_group(model(0)[0], env, engine={"context_length": 8192})
    assert sample.status == Status.COMPLETED and "x" * 4300 in decode(policy.prompts[-1])
