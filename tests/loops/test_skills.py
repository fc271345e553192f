"""Tasks with skills, under each of our agents."""

import pytest

from harness import Status
from harness.testing import tool_call
from tests.helpers.support import decode, probe, run_command, run_group

SKILL = "---\r\nname: sums\r\ndescription: Adds numbers in 東京.\r\n---\r\nRun add.sh."


@pytest.fixture
def skills(tmp_path):
    folder = tmp_path / "sums"
    folder.mkdir()
    (folder / "SKILL.md").write_text(SKILL, encoding="utf-8-sig", newline="")
    (folder / "add.sh").write_text("#!/bin/sh\necho 42 > answer\n")
    (folder / "add.sh").chmod(0o755)
    return {"data": {"skills": [str(folder)]}, "system": "Be brief"}


async def passes_messages_on(client, messages):
    await client.chat.completions.create(model="m", messages=messages)


@pytest.mark.parametrize("agent", ["chat", "function"])
async def test_an_agent_without_a_shell_is_shown_the_whole_skill(skills, hook, agent):
    harness = {"id": agent} | ({"path": hook(passes_messages_on)} if agent == "function" else {})
    [sample], policy = await run_group(["1"], probe(taskset=skills, agent={"harness": harness}))
    assert sample.reward == 1, sample.error
    assert sample.messages[0]["content"].startswith("Be brief\n\n") and SKILL in decode(policy.prompts[0])


async def builds_its_prompt(client, task):
    await passes_messages_on(client, [{"role": "user", "content": f"{task.system_prompt} {task.prompt}"}])


async def test_an_agent_that_takes_the_task_finds_them_in_its_system_prompt(skills, hook):
    env = probe(taskset=skills, agent={"harness": {"id": "function", "path": hook(builds_its_prompt)}})
    _, policy = await run_group(["1"], env)
    assert SKILL in decode(policy.prompts[0])


@pytest.mark.parametrize("system", [None, "Be brief"])
async def test_a_dialogue_shows_them_once(skills, hook, system):
    agent = {"harness": {"id": "function", "path": hook(passes_messages_on)}}
    env = probe(taskset=skills | {"system": system}, agent=agent, followups=["And?", "More"])
    [sample], policy = await run_group(["1"] * 3, env)
    assert [decode(prompt).count(SKILL) for prompt in policy.prompts] == [1, 1, 1] and len(sample.branches) == 1


@pytest.mark.needs("bwrap")
@pytest.mark.parametrize("whose", ["the task's", "the seat's"])
async def test_the_shell_is_told_where_a_skill_is_and_can_run_it(skills, whose):
    given = {"taskset": skills} if whose == "the task's" else {"agent": {"harness": {"id": "shell", **skills["data"]}}}
    env = probe({"reward": "grep 42 answer"}, loop="sandbox", sandbox={"max_output_bytes": 1000}, **given)
    [sample], _ = await run_group([tool_call("bash", command="/tmp/skills/sums/add.sh; seq 9999"), "Done"], env)
    system = sample.messages[0]["content"]
    assert sample.reward == 1 and len(sample.messages[-2]["content"]) < 1200
    assert "/tmp/skills/sums/SKILL.md\nname: sums" in system and "東京" in system and "add.sh" not in system


@pytest.mark.needs("bwrap")
async def test_a_command_finds_them_by_a_variable_and_in_its_messages(skills):
    harness = {"id": "command", "command": 'grep -q SKILL.md "$TASK_MESSAGES_FILE" && "$SKILLS_DIR/sums/add.sh"'}
    env = probe({"reward": "grep 42 answer"}, loop="sandbox", taskset=skills, agent={"harness": harness})
    [sample], _ = await run_group([], env)
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1)


@pytest.mark.slow
def test_a_check_and_a_job_play_them(skills, tmp_path, tiny_model):
    env = probe({"reward": "parity"}, taskset=skills)
    settings = {"model": tiny_model, "device": "cpu", "env": env, "sampling": {"max_tokens": 4}, "steps": 1}
    assert run_command("check", tmp_path, settings) == run_command("train", tmp_path, settings) == 0


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"taskset": {"data": {"skills": ["/no/such/skill"]}}}, "/no/such/skill is not a folder with a SKILL.md"),
        ({"agent": {"harness": {"id": "null"}}}, "has skills, which its agent cannot take"),
    ],
)
def test_skills_that_could_not_be_given_are_refused_at_start_up(skills, tmp_path, tiny_model, capsys, change, says):
    assert run_command("eval", tmp_path, {"model": tiny_model, "env": probe(**{"taskset": skills} | change)}) == 2
    assert says in capsys.readouterr().err
