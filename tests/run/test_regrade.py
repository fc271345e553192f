"""A regrade gives every stored reward again, or what a fresh eval would give, or refuses the grader by name."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import regraded_env

from harness import read_rollouts
from harness.cli import main
from harness.store import layout
from harness.testing import stub_model, tool_call
from loops.agents.compaction import ASK, GO_ON
from tests.helpers.regrading import Runs, any_number, as_format_2, assert_same, contents, env, figures, files, rewards
from tests.helpers.support import chat_endpoint, run_command, write_recipe

HERE = Path(__file__).parent
REWARD = "--env.taskset.task.reward"
long = pytest.mark.long


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("harness.runtime.process_state.gc", Mock())  # The last collection is most of a tiny job.
    return Runs(tmp_path)


def with_tools(prompt, seed):
    return tool_call("moves_add", amount=seed % 7) if prompt.count("tool_call>") < 6 and seed % 5 else str(seed % 1000)


def sometimes_in_words(prompt, seed):
    return "many" if seed % 3 == 0 else str(seed % 1000)


def text(code):
    """A flag's value is read as TOML."""
    return json.dumps(code)


def reviewed(task=None, **table):
    return env(task, "reviewed-env", **table)


def varied(run):
    assert len(set(rewards(run))) > 1, "the test would show nothing"
    return run


EVERYTHING = (
    "crc32(repr([trace.transcript, trace.messages, trace.tool_messages, trace.assistant_messages, trace.last_reply, "
    "trace.tools, trace.num_turns, trace.num_branches, trace.is_truncated, trace.stop_condition, trace.ok, "
    "trace.is_completed, trace.usage, trace.num_input_tokens, trace.num_output_tokens, trace.metrics, trace.info, "
    "[(n.parent, n.sampled, n.message, n.tools, n.token_ids) for n in trace.nodes], trace.task.key, trace.task.data, "
    "[(c.node, c.finish_reason) for c in trace.calls], trace.agent.name, trace.agent.config.max_turns, "
    "trace.state.moves, sorted(trace.state.seen), trace.response_rewrites, self.bonus]).encode())"
)
NOTING = "trace.info.update({(1, 2): b'x', 'when': ('set-up', 1.5, None)})"


def function(name, module="long_agents"):
    return {"harness": {"id": "function", "path": f"{module}.{name}"}}


def sometimes_rude(prompt, seed):
    return "rude" if seed % 2 else any_number(prompt, seed)


def summing_up(prompt, seed):
    if ASK in prompt or GO_ON in prompt:
        return any_number(prompt, seed)
    return "word " * 30 + tool_call("moves_add", amount=seed % 7)


SAME = {
    "tools, state and info": (env({"reward": EVERYTHING, "tools": True, "setup": NOTING}), with_tools, {}),
    "cut replies": (env({"reward": EVERYTHING}), any_number, {"sampling": {"max_tokens": 3}}),
    "empty replies and reasoning": (
        env({"reward": EVERYTHING}),
        lambda prompt, seed: ["", "<think>so</think>", "<think>so</think>4"][seed % 3],
        {},
    ),
    "too many turns": (env({"reward": EVERYTHING, "tools": True}, agent={"max_turns": 2}), with_tools, {}),
    "compaction": (
        env({"reward": EVERYTHING, "tools": True}, agent={"harness": {"id": "chat", "compact": 1200}}),
        summing_up,
        {},
    ),
    "rewritten replies": (env({"reward": EVERYTHING}, agent=function("compacting")), sometimes_rude, {}),
    "an agent's answer": (env({"reward": EVERYTHING}, agent=function("answering", "counting_agent")), any_number, {}),
    "an agent's metric": (env(agent={"harness": {"id": "counting-agent"}}), any_number, {}),
    "workers": (env({"reward": "draw_after_waiting()"}), any_number, {"rollout_workers": 1}),
    "sub-agents": (env({"reward": EVERYTHING}, agent=function("delegating")), any_number, {}),
    "seeded draws": (env({"reward": "draw_after_waiting()", "setup": "random.random()"}), any_number, {}),
    "reward_key": (
        env({"reward": "{'a': len(trace.last_reply), 'b': int(trace.last_reply)}"}),
        any_number,
        {"reward_key": "b"},
    ),
    "a failure reward": (env(on_grader_error="score", failure_reward=-2), sometimes_in_words, {}),
    "failures": (env(), sometimes_in_words, {}),
    "finalize": (env({"finalize": "trace.info.setdefault('n', []).append(1)", "reward": EVERYTHING}), any_number, {}),
    "two seats": (
        reviewed(
            then="trace.info.update(noted=trace.last_reply)",
            finalize="[t.record_reward('team', random.random() + int(traces[0].info['noted']), 2) for t in traces]",
        ),
        any_number,
        {},
    ),
    "a seat that is not trained": (
        reviewed(
            trains_the_reviewer=False,
            finalize="traces[0].record_reward('review', int(traces[1].last_reply) + traces[1].reward)",
        ),
        any_number,
        {},
    ),
    "best of n": (env(id="regraded-env") | {"id": "best-of-n", "n": 2}, any_number, {}),
    "a simulated user": (
        {
            "id": "user-sim",
            "taskset": {"id": "regraded-env"},
            "user": {"max_turns": 2},
            "assistant": {"harness": {"id": "chat"}},
        },
        any_number,
        {},
    ),
    "shuffled tasks": (env(taskset={"size": -1}, select={"include": {"idx": "0:6"}, "shuffle": True}), any_number, {}),
    "endless tasks": (env(taskset={"size": -1}), any_number, {"eval": {"n_tasks": 2}}),
}


QUICK = ("tools, state and info", "compaction", "seeded draws", "two seats", "a seat that is not trained")


@pytest.mark.parametrize("case", [pytest.param(case, marks=() if case in QUICK else long) for case in SAME])
def test_an_unchanged_grader_gives_the_same_run(runs, capsys, case):
    table, replies, settings = SAME[case]
    run = varied(runs.evaluate(table, replies, **settings))
    before = files(run)
    new = runs.regrade(run)
    assert ": 0 of " in capsys.readouterr().out
    assert files(run) == before
    assert_same(new, run)
    if case in ("compaction", "rewritten replies", "sub-agents"):
        assert all(len(sample.conversations) > 1 for sample in read_rollouts(run))
    assert (case == "an agent's metric") == ("in_runtime" in next(read_rollouts(new)).metrics)


@long
def test_an_eval_of_a_chat_endpoint_is_regraded_without_it(runs, tmp_path):
    with chat_endpoint(lambda body: str(len(seen))) as (url, seen):
        settings = {"model": "m", "client": {"base_url": url}, "env": env({"reward": EVERYTHING}), "rollout_workers": 0}
        assert run_command("eval", tmp_path, settings) == 0
    assert_same(runs.regrade(varied(tmp_path / "run")), tmp_path / "run")


def key_lookup(prompt, seed):
    *_, last = (line for line in prompt.replace("<|im_end|>", "").splitlines() if " = " in line or "value of" in line)
    word = last.split()[-1].strip("?")
    return "No" if seed % 3 == 0 else f"ANSWER {word}" if " = " in last else f"GET {word}"


def card_zoom(prompt, seed):
    from card_zoom.drawing import COLOURS

    return (
        "123"
        if "<tool_response>" in prompt or prompt.count("tool_call>") > 3
        else tool_call("card_zoom", colour=list(COLOURS)[seed % len(COLOURS)])
    )


@pytest.mark.parametrize(
    "name", ["key-lookup", *(pytest.param(each, marks=long) for each in ("card-zoom", "qa-file", "reasoning-tasks"))]
)
def test_bundled_environments_give_the_same_run(runs, tmp_path, name):
    taskset, replies, settings = {"id": name, "num_tasks": 3}, key_lookup, {}
    if name == "card-zoom":
        replies, settings = card_zoom, {"model": stub_model(vision=True), "n_samples_per_prompt": 8}
    elif name == "qa-file":
        (tmp_path / "q.csv").write_text("question,answer\nHalf?,1/2\nOne?,1\n")
        taskset, replies = {"id": name, "path": "q.csv", "grader": "math"}, lambda _, seed: ["0.5", "1"][seed % 2]
    elif name == "reasoning-tasks":
        taskset |= {"options": {"max_terms": 2, "max_digits": 1}}
        replies, settings = lambda _, seed: f"<answer>{seed % 10}</answer>", {"n_samples_per_prompt": 16}
    run = varied(runs.evaluate({"taskset": taskset}, replies, **settings))
    assert_same(runs.regrade(run), run)


MENDED = {
    "it raised": ({"reward": "int(trace.last_reply) % 2"}, {}),
    "it gave NaN": ({"reward": "float(trace.last_reply.replace('many', 'nan'))"}, {}),
    "it blamed the model": ({"reward": "mistake() if trace.last_reply == 'many' else -1"}, {}),
    "it exited": ({"reward": "leave() if trace.last_reply == 'many' else 1"}, {}),
    "it hung": ({"reward": "asyncio.sleep(3600 * (trace.last_reply == 'many'), 1)"}, {"timeout": {"scoring": 0.2}}),
    "finalize raised": ({"finalize": "int(trace.last_reply)"}, {}),
}
RIGHT = {"reward": "len(trace.last_reply) + random.random() + len(trace.info)", "finalize": "trace.info.update(a=1)"}


@pytest.mark.parametrize("case", [pytest.param(case, marks=() if case == "it raised" else long) for case in MENDED])
def test_a_mended_grader_gives_what_a_fresh_eval_gives_and_so_does_a_broken_one(runs, capsys, case):
    task, agent = MENDED[case]
    settings = {"sampling": {"max_tokens": 4}}  # The rollouts that failed were truncated too.
    agent = {"harness": {"id": "chat"}} | agent
    broken = runs.evaluate(env(task, agent=agent), sometimes_in_words, **settings)
    fresh = runs.evaluate(env(RIGHT, agent=agent), sometimes_in_words, **settings)
    assert any(sample.error for sample in read_rollouts(broken))
    capsys.readouterr()
    mended = runs.regrade(broken, fresh.with_name("recipe.toml"))
    assert "6 of 6 rollouts changed" in capsys.readouterr().out
    assert_same(mended, fresh)
    assert [sample.metadata["before_regrade"]["reward"] for sample in read_rollouts(mended)] == rewards(broken)
    assert_same(runs.regrade(mended, broken.with_name("recipe.toml")), broken, but=["error"])


def test_episode_level_scoring_is_mended_too(runs):
    mended = "traces[1].record_reward('team', traces[0].reward)"
    broken = runs.evaluate(reviewed(finalize="1 / 0"), code=1)
    fresh = runs.evaluate(reviewed({"reward": "int(trace.last_reply)"}, finalize=mended))
    assert_same(runs.regrade(broken, fresh.with_name("recipe.toml")), fresh)


def test_weights_and_the_reward_key_are_todays(runs, capsys):
    run = runs.evaluate(env())
    parts = [sample.rewards for sample in read_rollouts(run)]
    assert rewards(runs.regrade(run, "--reward-key", "main")) == [each["main"] for each in parts]
    assert "reward_key: None -> 'main'" in capsys.readouterr().out
    weighted = runs.regrade(run, "--env.taskset.task.rewards.main.weight", "2")
    assert rewards(weighted) == [2 * each["main"] + 0.3 * each["right"] for each in parts]


def test_what_failed_for_another_reason_stays_failed(runs, capsys):
    run = runs.evaluate(reviewed({"reward": "1"}, then="int(trace.last_reply)"), sometimes_in_words)
    failed = [sample for sample in contents(run) if sample["cause"] == "environment"]
    new = runs.regrade(run, REWARD, text("2"))
    assert failed
    assert [sample for sample in contents(new) if sample["reward"] is None] == failed
    assert f"left as stored, with nothing that could be graded again: {len(failed)} env" in capsys.readouterr().out


def test_an_episode_that_a_failed_grader_cut_short_is_not_scored_as_if_it_were_whole(runs):
    run = runs.evaluate(reviewed(then="1 / trace.ok"), sometimes_in_words)
    new = runs.regrade(run, REWARD, text("1"))
    assert None in rewards(run)
    assert [reward is None for reward in rewards(new)] == [reward is None for reward in rewards(run)]


def test_judges_are_asked_again_with_todays_secret(runs, capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "unused")
    verdicts = ["yes", "no"]
    with chat_endpoint(lambda body: verdicts[sum(json.dumps(body["messages"]).encode()) % 2]) as (url, seen):
        judge = {"id": "reference", "base_url": url, "model": "m", "api_key_var": "JUDGE_KEY", "weight": 2}
        table = env({"judges": [judge | {"headers": {"X-Team": "sesame-12345"}}]})
        run = runs.evaluate(table)
        runs.regrade(run, code=2)
        assert "env.taskset.task.judges is a secret" in capsys.readouterr().err
        assert len(seen) == 6
        assert_same(runs.regrade(run, run.with_name("recipe.toml")), run)
        verdicts.reverse()
        new = runs.regrade(as_format_2(run), run.with_name("recipe.toml"))
    judged = [[sample.rewards["reference"] for sample in read_rollouts(each)] for each in (run, new)]
    assert set(judged[0]) == {0, 1}
    assert judged[1] == [1 - each for each in judged[0]]
    assert not any(b"sesame" in content for content, _ in files(new).values())


UNSTORED = {
    "runtime.read('a')": "the rollout's box or runtime",
    "swallowing(lambda: runtime.type)": "the rollout's box or runtime",
    "in_a_bare_thread(lambda: trace.timing.agent.duration)": "trace.timing",
    "trace.calls[0].time.duration": "a call.time",
    "trace.nodes[0].timestamp": "a node.timestamp",
    "len(trace.id)": "trace.id",
    "len(trace.model_dump())": "trace.id",
    "trace.agent.config.model is None": "trace.agent.config.model",
    "trace.state.api_key is None": "trace.state.api_key",
    "trace.state.hidden == ''": "trace.state.hidden",
    "len(trace.state.large)": "trace.state.large",
    "trace.state._private == 0": "trace.state._private",
    "trace.info.get('object') is None": "trace.info['object']",
    "len(str(trace.info))": "trace.info['object']",
    "self.bonus": "the task.bonus",
}


def test_a_reward_that_reads_what_was_not_stored_is_refused_by_name(runs, capsys):
    live = "api_key='sesame-12345', hidden='sesame-67890', large='x' * 10**5"
    setup = f"vars(trace.state).update({live}), trace.info.update(object=len), setattr(self, 'bonus', 1000)"
    run = runs.evaluate(env({"setup": setup}))
    assert "sesame" not in str([sample.metadata for sample in read_rollouts(run)])
    assert_same(runs.regrade(run), run)
    for code, what in UNSTORED.items():
        runs.regrade(run, REWARD, text(code), code=2)
        assert f"'main' reads {what}, which was not stored" in capsys.readouterr().err


def test_what_needs_the_box_can_be_kept_while_the_rest_is_graded_again(runs, capsys):
    task = {
        "reward": "trace.info.update(log=runtime.type) or trace.record_reward('aside', 2, 0.5) or "
        "{'boxed': len(runtime.type) + trace.info['found'], 'more': 1}",
        "finalize": "trace.info.update(found=len(runtime.type) * int(trace.last_reply))",
    }
    run = runs.evaluate(env(task), sometimes_in_words)
    fresh = runs.evaluate(env(task | {"rewards": {"right": {"fn": "regraded_env.halved"}}}), sometimes_in_words)
    runs.regrade(run, code=2)
    assert "add --keep finalize main" in capsys.readouterr().err
    runs.regrade(run, "--keep", "mian", code=2)
    assert "no result of 'mian'" in capsys.readouterr().err
    new = runs.regrade(run, fresh.with_name("recipe.toml"), "--keep", "finalize", "main")
    assert_same(new, fresh)
    assert_same(runs.regrade(new, "--keep", "finalize", "main"), fresh)
    runs.regrade(
        run, "--keep", "finalize", "main", "--env.taskset.task.rewards.right.fn", "regraded_env.logged", code=2
    )
    assert "'right' reads trace.info['log']" in capsys.readouterr().err


def test_a_reward_that_the_play_recorded_is_refused_or_kept(runs, capsys):
    run = runs.evaluate(reviewed(then="trace.record_reward('game', int(trace.last_reply), 0.5)"))
    runs.regrade(run, code=2)
    assert "'game' is recorded as the episode plays" in capsys.readouterr().err
    assert_same(runs.regrade(run, "--keep", "game"), run)


@long
def test_an_older_format_cannot_tell_what_the_play_recorded(runs, capsys):
    runs.regrade(as_format_2(runs.evaluate(env({"setup": "trace.record_reward('game', 1)"}))), code=2)
    said = capsys.readouterr().err
    assert "'game' may have been recorded" in said
    assert "--keep" not in said


@long
def test_a_new_reward_does_not_reach_a_seat_with_a_plain_task(runs):
    user = {"id": "user-sim", "user": {"max_turns": 2}, "assistant": {"harness": {"id": "chat"}}}
    added = {"rewards": {"halved": {"fn": "regraded_env.halved"}}}
    run, fresh = (runs.evaluate(user | {"taskset": {"id": "regraded-env", "task": task}}) for task in ({}, added))
    new = runs.regrade(run, fresh.with_name("recipe.toml"))
    assert_same(new, fresh)
    gave = {each["agent"]: set(each["gave"]) for each in next(read_rollouts(new)).metadata["grading"]["runs"]}
    assert "halved" in gave["assistant"] - gave["user"]


@long
@pytest.mark.needs("bwrap")
@pytest.mark.parametrize("case", ["code-repair", "isolated-verifier", "file-hunt"])
def test_runs_in_real_boxes(runs, capsys, case):
    taskset = {"id": case, "num_tasks": 2}
    table = {"loop": "sandbox", "taskset": taskset}
    if case == "isolated-verifier":
        table |= {"id": case, "taskset": {"id": "regraded-env"}}
    look = tool_call("bash", command="cat */*")
    run = runs.evaluate(table, lambda prompt, seed: look if seed % 2 and case == "file-hunt" else "1")
    if case == "file-hunt":  # Its rewards read only the conversation.
        return assert_same(runs.regrade(varied(run)), run)
    runs.regrade(run, code=2)
    assert ("'hidden_tests' reads the" if case == "code-repair" else "'main' is run on") in capsys.readouterr().err


def test_changed_tasks_are_refused_until_the_user_says_which_count(runs, capsys):
    task = {"reward": "self.data.answer"}
    run, fresh = (runs.evaluate(env(task, taskset={"first_answer": first})) for first in (0, 5))
    mended = ("--env.taskset.first-answer", 5)
    runs.regrade(run, *mended, code=2)
    assert "has another answer today" in capsys.readouterr().err
    assert_same(runs.regrade(run, *mended, "--task-data", "today"), fresh, but=["task"])
    assert_same(runs.regrade(run, *mended, "--task-data", "stored"), run)
    others = ("--env.taskset.prompt", "Other")
    runs.regrade(run, *others, "--task-data", "today", code=2)
    assert "is not among today's tasks" in capsys.readouterr().err
    runs.regrade(run, *others, "--task-data", "stored", REWARD, "self.bonus", code=2)
    assert "'main' reads the task.bonus" in capsys.readouterr().err


def test_it_needs_no_model_and_takes_an_environment_that_has_moved(runs, tmp_path, capsys):
    model = shutil.copytree(stub_model(), tmp_path / "model")
    run = runs.evaluate(env(), model=str(model))
    shutil.rmtree(model)
    config = run / "config.toml"
    config.write_text(config.read_text().replace('id = "regraded-env"', 'id = "gone-env"'))
    runs.regrade(run, code=2)
    assert f"harness regrade {run} RECIPE" in capsys.readouterr().err
    assert_same(runs.regrade(run, "regraded-env"), run)


def test_slow_graders_run_together_up_to_the_limit(runs, monkeypatch):
    monkeypatch.setattr(regraded_env, "together", {"now": 0, "most": 0})
    runs.regrade(runs.evaluate(env()), REWARD, "wait_for_others(4)", "--max-in-flight", 4, "--rollout-timeout-s", 60)
    assert regraded_env.together["most"] == 4


@long
@pytest.mark.parametrize(("code", "cause"), [("asyncio.Event().wait()", "deadline"), ("swallowing(block)", "frozen")])
def test_a_reward_that_hangs_fails_only_its_rollout(runs, code, cause):
    run = runs.evaluate(env({"reward": "1"}))
    first = next(read_rollouts(run)).messages[-1]["content"]
    hanging = f"{code} if trace.last_reply == '{first}' else 1"
    new = runs.regrade(run, REWARD, text(hanging), "--rollout-timeout-s", 1)
    assert [sample.cause for sample in read_rollouts(new)] == [cause, *[None] * 5]
    assert_same(runs.regrade(new, REWARD, text("1")), run)


def test_ctrl_c_leaves_nothing(runs, capfd):
    runs.regrade(runs.evaluate(env()), REWARD, "interrupt()", "--max-in-flight", 1, code=75)
    said = capfd.readouterr().err
    assert "stopping: removing what was written" in said and "nothing was written" in said


def test_bad_requests_are_refused(runs, tmp_path, capsys):
    run = runs.evaluate(env())
    before = files(run)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes").touch()
    for words, said in [
        ([run, "--output-dir", run], "leaves untouched"),
        ([run, "--output-dir", run / "inside"], "leaves untouched"),
        ([run, "--output-dir", "taken"], "is not empty"),
        ([run, "--sampling.temperature", "0"], "cannot honour --sampling.temperature"),
        ([run, "--step", "7"], "no rollouts that were played in those steps"),
        ([run, "--env.name", "other"], "--env.name regraded-env"),
        (["taken"], "is not a run folder"),
    ]:
        assert main(["regrade", *map(str, words)]) == 2
        assert said in capsys.readouterr().err
    assert files(run) == before
    assert not Path("runs").exists()
    [part] = layout.parts(run)
    part.tokens.write_bytes(part.tokens.read_bytes()[:100])
    runs.regrade(run, code=2)
    assert part.summary.name in capsys.readouterr().err
    shutil.rmtree(run / "rollouts")
    runs.regrade(run, code=2)
    assert "--resume" in capsys.readouterr().err


def test_the_new_folder_is_an_ordinary_run(runs, capsysbinary):
    run = runs.evaluate(env())
    assert main(["regrade", str(run), REWARD, text("5")]) == 0
    [new] = Path("runs").iterdir()
    described = layout.read_description(new)
    assert described["command"] == "regrade"
    assert (new / described["regraded"]["run"]).samefile(run)
    assert layout.read_config(new)["env"][0]["taskset"]["task"]["reward"] == "5"
    assert (new / "tokenizer.json").read_bytes() == (run / "tokenizer.json").read_bytes()
    capsysbinary.readouterr()
    assert main(["export", str(new), "--min-reward", "3"]) == 0
    assert len(capsysbinary.readouterr().out.splitlines()) == 6


@pytest.mark.parametrize("number", [1, 2])
def test_released_formats_are_regraded(runs, number):
    run = HERE / f"format-{number}"
    same = runs.regrade(varied(run))
    assert contents(same) == contents(run)
    for old, now in zip(figures(run), figures(same), strict=True):
        assert old.items() <= now.items()
    new = runs.regrade(run, REWARD, "letters")  # It reaches the held-out environment too.
    replies = [sample.messages[-1]["content"].strip() for sample in read_rollouts(run)]
    assert rewards(new) == [sum(map(str.islower, said)) / max(1, len(said)) for said in replies]


@pytest.mark.parametrize(
    ("table", "unstored"),
    [
        (
            env({"tools": True}),
            {
                "len(trace.state.moves)": "reads trace.state.moves",
                "trace.info.get('a', 0)": "reads trace.info",
                "trace.num_output_tokens": "reads a call.usage",
                "random.random()": "draws random numbers",
            },
        ),
        (env(agent=function("compacting_once")), {"len(trace.tool_messages)": "reads trace.nodes"}),
    ],
)
def test_an_older_format_refuses_what_it_lacks(runs, capsys, table, unstored):
    replies = with_tools if table["taskset"]["task"] else sometimes_in_words
    settings = {"sampling": {"max_tokens": 200 if table["taskset"]["task"] else 4}}
    run = as_format_2(runs.evaluate(table, replies, **settings))
    for code, why in unstored.items():
        runs.regrade(run, REWARD, text(code), code=2)
        assert f"'main' {why}" in capsys.readouterr().err
    mended = "len(trace.transcript) + trace.num_turns"
    fresh = runs.evaluate(
        table | {"taskset": env(table["taskset"]["task"] | {"reward": mended})["taskset"]}, replies, **settings
    )
    assert_same(runs.regrade(run, REWARD, text(mended)), fresh, but=["conversations", "token_budget"])


@long
def test_an_older_format_lacks_a_seats_own_task_and_an_agents_own_answer(runs, capsys):
    runs.regrade(as_format_2(runs.evaluate(env(agent=function("answering", "counting_agent")))), code=2)
    assert "'main' reads trace.root_reply" in capsys.readouterr().err
    runs.regrade(as_format_2(runs.evaluate(reviewed())), code=2)
    assert "the task that the seat 'reviewer' was given" in capsys.readouterr().err


@pytest.fixture
def train(scripted, tmp_path):
    def train(name, task, **settings):
        usual = {"env": env(task), "steps": 2, "rollout_workers": 0, "n_samples_per_prompt": 4}
        trainer = scripted["trainer"] | settings.pop("trainer", {})
        assert run_command("train", tmp_path / name, scripted | usual | settings | {"trainer": trainer}) == 0
        return tmp_path / name / "run"

    return train


def test_a_training_run_gets_the_fates_and_advantages_of_its_new_rewards(runs, train):
    settings = {
        "sampling": {"max_tokens": 3},
        "max_replacement_groups": 0,
        "eval": {"envs": [{"taskset": {"first_answer": 3}}]},
    }
    trainer = {"length_penalty": {"coef": 0.1}, "mask_truncated": True}
    broken = train("broken", {"reward": "1 / (int(trace.last_reply) % 2)"}, trainer=dict(trainer), **settings)
    fresh = train("fresh", {"reward": "int(trace.last_reply)"}, trainer=dict(trainer), **settings)
    assert {"failed", "masked", "evaluated"} <= {sample.fate for sample in read_rollouts(broken)}
    assert_same(runs.regrade(broken), broken)
    new = runs.regrade(broken, REWARD, "int(trace.last_reply)")
    # A run numbers its failed rollouts last, and a step with nothing to train on makes no new version.
    assert_same(new, fresh, but=["index", "branches"])
    assert not any(name.startswith("train/") for line in layout.read_metrics(new) for name in line)


@long
def test_hooks_do_not_run_and_what_they_decided_stands(runs, train, hook, capsys, scripted, tmp_path):
    def shape(args, groups):
        for group in groups:
            group[0].remove_sample = True
            for sample in group:
                sample.reward += 10

    task = {"reward": "1 / (int(trace.last_reply) % 3)"}
    run = train("hooked", task, rollout_sample_filter_path=hook(shape))
    capsys.readouterr()
    same = runs.regrade(run)
    out = capsys.readouterr().out
    assert ": 0 of " in out
    assert "hooks had changed" in out
    assert max(filter(None, rewards(same))) <= 1 < max(filter(None, rewards(run)))
    new = runs.regrade(run, REWARD, "int(trace.last_reply)")
    fates = {(old.fate, now.fate) for old, now in zip(read_rollouts(run), read_rollouts(new), strict=True)}
    assert {("failed", "filtered"), ("masked", "masked")} <= fates
    assert not {("failed", "trained"), ("masked", "trained")} & fates
    runs.regrade(as_format_2(run))
    assert "does not say whether its hooks" in capsys.readouterr().out
    lessons = {"model": scripted["model"], "steps": 1, "sft": {"data": str(new)}}
    assert main(["sft", str(write_recipe(tmp_path, lessons))]) == 0


@long
def test_a_hooks_advantages_give_way_to_the_estimators(runs, train, hook, capsys):
    def credit(args, groups):
        for sample in (sample for group in groups for sample in group):
            sample.branches[0].advantages = [7] * len(sample.branches[0].tokens)

    new = runs.regrade(train("credited", {}, custom_reward_post_process_path=hook(credit)))
    assert "custom_reward_post_process_path: 'test_hooks_module." in capsys.readouterr().out
    assert "custom_reward_post_process_path" not in layout.read_config(new)
    assert all(sample.branches[0].advantages is None for sample in read_rollouts(new))
    assert_same(new, train("plain", {}), but=["branches"])


@long
def test_messages_that_a_hook_edited_are_not_graded(runs, train, hook, capsys):
    def edit(args, groups):
        groups[0][0].messages[-1]["content"] = "0"

    runs.regrade(train("edited", {}, rollout_sample_filter_path=hook(edit)), code=2)
    assert "as it was before a hook changed it" in capsys.readouterr().err


def test_steps_without_their_messages_are_left_out_or_refused(runs, tmp_path, capsys):
    run = shutil.copytree(HERE / "format-1", tmp_path / "pruned")
    for part in layout.parts(run)[:2]:
        part.tokens.unlink()
    assert [part.step for part in layout.parts(runs.regrade(run))] == [2, 2]
    assert "steps 0 to 1" in capsys.readouterr().err
    runs.regrade(run, "--step", "1-2", code=2)
    assert "The first step that has them is 2" in capsys.readouterr().err
