"""Unmodified agents, set up as the manual says, each in a box with no network."""

import pytest

from harness import read_rollouts
from harness.testing import ScriptedServer, tool_call, trained_text
from tests.helpers.real_agents import as_documented
from tests.helpers.support import ANY_GAP, make_tiny_model, metrics, probe, run_command

pytestmark = [pytest.mark.long, pytest.mark.needs("bwrap"), pytest.mark.needs("micromamba")]


def assert_it_trains(folder, admin_key, env, script, **extra):
    """`script(n)` is the replies of a rollout that works towards n. Of two, the one with 42 is right."""
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}  # Prompts reach 70,000 bytes.
    model = make_tiny_model(folder / "model", max_position_embeddings=2**18, **shape)
    scripts = [script(42), script(7)]
    unplayed = iter(scripts)
    prompts = []

    def reply(prompt, seed):
        started = next((each for each in scripts if each[0] in prompt), None)
        return started[prompt.count("<|im_start|>assistant") - 1] if started else next(unplayed)[0]

    def note(request):
        prompts.append(request["input_ids"])

    with ScriptedServer(model, reply, admin_key=admin_key, fault=note) as server:
        settings = {"model": model, "env": env, "engine": {"urls": [server.url]}, "steps": 1, "rollout_timeout_s": 200}
        settings |= {"rollout_batch_size": 1, "n_samples_per_prompt": 2, "max_replacement_groups": 0}
        settings["trainer"] = {**ANY_GAP}
        code = run_command("train", folder, settings | extra)
    samples = sorted(read_rollouts(folder / "run"), key=lambda sample: -(sample.reward or 0))
    assert [(sample.reward, sample.error) for sample in samples] == [(1, None), (0, None)] and code == 0
    for sample, replies in zip(samples, scripts, strict=True):
        [branch] = sample.branches
        assert trained_text(sample, model) == [f"{reply}<|im_end|>" for reply in replies]
        starts = [i for i in range(1, len(branch.tokens)) if branch.loss_mask[i] > branch.loss_mask[i - 1]]
        assert all(list(branch.tokens[:start]) in prompts for start in starts)
    assert len(prompts) == sum(map(len, scripts))
    [step] = metrics(folder / "run")
    assert step["train/tokens"] == step["rollout/sampled_tokens"] and step["train/grad_norm"] > 0
    assert step["rollout/fork_rate"] == 0


def in_a_shell(tool, key="command", last="Done."):
    def script(n):
        return [
            "<think>First 東京.</think>" + tool_call(tool, **{key: f"echo {n} > draft"}),
            "Checking. " + tool_call(tool, **{key: "cat draft"}) + tool_call(tool, **{key: "ls"}),
            "<think>Now copy.</think>" + tool_call(tool, **{key: "cp draft answer"}),
            last,
        ]

    return script


def with_the_toolset(tool):
    return lambda n: [tool_call(tool, amount=n), tool_call(tool, amount=1), tool_call(tool, amount=-1), "Done."]


@pytest.mark.parametrize(
    ("word", "changes", "script"),
    [
        pytest.param("with_agents_sdk", [], in_a_shell("bash"), id="openai-agents, Responses"),
        pytest.param("with_anthropic_sdk", [], in_a_shell("bash"), id="anthropic"),
        pytest.param(".bin/codex", [], in_a_shell("exec_command", "cmd"), id="Codex CLI"),
        pytest.param(".bin/claude", [], in_a_shell("Bash"), id="Claude Code"),
        pytest.param("vf-node", [], in_a_shell("exec_command", "cmd"), id="Codex over ACP"),
        pytest.param("vf-node", [('"codex"', '"claude-code"')], in_a_shell("Bash"), id="Claude Code over ACP"),
        pytest.param(
            "bin/mini",
            [],
            in_a_shell("bash", last=tool_call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")),
            id="mini-swe-agent",
        ),
    ],
)
def test_an_agent_trains_in_one_branch(tmp_path, admin_key, word, changes, script):
    env = probe({"reward": "grep -q 42 answer"}, **as_documented(word, *changes))
    assert_it_trains(tmp_path, admin_key, env, script)


def test_an_agent_that_sends_no_reasoning_back_is_one_branch_if_the_run_keeps_it(tmp_path, admin_key):
    documented = as_documented("with_agents_sdk", (" responses", " chat_completions"))
    env = probe({"reward": "grep -q 42 answer"}, **documented)
    assert_it_trains(tmp_path, admin_key, env, in_a_shell("bash"), renderer={"thinking_retention": "tool_cycle"})


@pytest.mark.parametrize("word", [".bin/claude", "vf-node"], ids=["Claude Code", "Codex over ACP"])
def test_an_agent_uses_the_tasks_toolset(tmp_path, admin_key, word):
    env = probe({"reward": "total is 42", "tools": {}}, **as_documented(word))
    assert_it_trains(tmp_path, admin_key, env, with_the_toolset("mcp__calc__add"))
