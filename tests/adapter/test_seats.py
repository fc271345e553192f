"""Judges, simulated users, several runs in an episode, and what is refused at start-up."""

import itertools

import pytest

from harness import Status, VerifiersRolloutFn, pass_at_k
from harness.errors import UsageError
from harness.testing import tool_call
from tests.helpers.support import chat_endpoint, config, decode, probe, run_group


def judged(**judge):
    return probe({"reward": "constant", "judges": [{"id": "reference", "answer_field": "prompt", **judge}]})


async def test_a_simulated_user_keeps_its_endpoint_and_is_no_sample(monkeypatch):
    monkeypatch.setenv("USER_KEY", "k")
    answers = iter([503, "Give me a number", "###DONE###"])
    with chat_endpoint(lambda body: next(answers)) as (url, seen):
        user = {"model": "big", "client": {"type": "eval", "base_url": url, "api_key_var": "USER_KEY"}}
        [sample], policy = await run_group(["7"], probe(id="user-sim", user=user))
    assert (sample.agent, sample.reward, len(policy.prompts)) == ("assistant", 7, 1)
    assert [(body["model"], body["key"]) for body in seen] == [("big", "Bearer k")] * 3


async def test_a_simulated_user_on_the_runs_model_is_no_sample_either():
    group, _ = await run_group(["Give me a number", "1", "###DONE###"], probe(id="user-sim"))
    assert [(s.agent, s.reward, sum(s.branches[0].loss_mask)) for s in group] == [("assistant", 1, 2)]


async def test_four_runs_of_one_seat_are_one_episode():
    group, _ = await run_group(["1"] * 8, probe(id="best-of-n", n=4), n=2)
    assert [s.episode for s in group] == [0] * 4 + [1] * 4
    assert pass_at_k(group, 2) == {"pass@1": 1, "pass@2": 1} and pass_at_k(group, 4) == {}


async def test_one_failed_run_fails_its_episode():
    group, _ = await run_group(["1", "raises"], probe(id="best-of-n", n=2), mode="train")
    assert (group, [s.cause for s in group.dropped]) == ([], ["grader"] * 2)


@pytest.mark.parametrize(("failures", "status", "calls"), [(2, Status.COMPLETED, 3), (99, Status.FAILED, 4)])
async def test_a_judge_is_retried_within_a_bound(failures, status, calls):
    count = itertools.count()
    with chat_endpoint(lambda body: 500 if next(count) < failures else "yes") as (url, seen):
        [sample], _ = await run_group(["a"], judged(base_url=url, api_key_var="UNSET"))
    assert (sample.status, len(seen)) == (status, calls)
    assert (sample.reward, sample.cause) == ((2, None) if status == Status.COMPLETED else (None, "grader"))


async def test_a_judge_made_in_code_never_reaches_its_default(monkeypatch):
    with chat_endpoint(lambda body: "yes") as (url, seen):
        monkeypatch.setenv("PRIME_INFERENCE_URL", url)  # Stands in for the hosted default.
        [sample], _ = await run_group(["a"], {"taskset": {"id": "judged-env"}})
    assert (sample.cause, seen) == ("grader", []) and "hosted" in sample.error


async def test_a_retried_success_is_a_success():
    [sample], _ = await run_group(["raises", "1"], probe(agent={"retries": {"max_retries": 1}}))
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1)


async def test_a_seats_own_temperature_reaches_the_trainer():
    [sample], _ = await run_group(["1"], probe(agent={"sampling": {"temperature": 0.5}}))
    assert sample.metadata["sampling_temperature"] == 0.5


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (judged(), "judges would call Verifiers' hosted service"),
        (probe(id="user-sim", user={"client": {"type": "eval"}}), "user.client would call Verifiers' hosted"),
        (probe(id="user-sim", user={"model": "big"}), "needs env.user.client.base_url"),
        (probe(agent={"harness": {"id": "bash"}}), "'bash' would run the model's commands on this machine"),
        (probe(agent={"harness": {"id": "shell"}}), "'shell' would run the model's commands on this machine"),
        (probe(loop="sandbox", agent={"runtime": {"type": "subprocess"}}), "on this machine"),
        (probe(agent={"harness": {"id": "nobody"}}), "nobody"),
        (probe(loop="cloud"), "localhost"),
        (probe(taskset={"sise": 1}), "env.taskset.sise; the nearest valid one is env.taskset.size"),
        (probe(lop="sandbox"), "nearest valid one is env.loop"),
        ({"taskset": {"id": "no-such-env"}}, "needs the module 'no_such_env'"),
        ({"taskset": {"id": "file-hunt"}}, "needs a container"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(env, message):
    with pytest.raises(UsageError, match=message):
        VerifiersRolloutFn(config(env=env))


async def test_one_of_verifiers_own_runtimes_can_be_chosen():
    from loops import SandboxLoop

    loop = SandboxLoop(config(env=probe(agent={"runtime": {"type": "docker", "image": "mine"}})))
    assert loop.runner.environment.config.agent.runtime.image == "mine"


async def test_shared_tools_reach_only_the_tasksets_own_tasks():
    _, policy = await run_group(["Hi", "1", "###DONE###"], probe(id="user-sim", taskset={"shared_tools": True}))
    assert ["calc_add" in decode(prompt) for prompt in policy.prompts] == [False, True, False]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"taskset": {"id": "shell-env"}}, "rewards look at the runtime and not at the reply"),
        ({"taskset": {"id": "shell-env"}, "id": "best-of-n"}, "would have no tools"),
        ({"taskset": {"id": "bash-seat-env"}}, "'bash' would run the model's commands on this machine"),
        ({"taskset": {"id": "bash-seat-env"}, "coder": {"max_turns": 3}}, "'bash' would run"),
    ],
)
def test_a_seat_that_needs_a_shell_is_never_left_without(env, message):
    with pytest.raises(UsageError, match=message):
        VerifiersRolloutFn(config(env=env))


@pytest.mark.needs("bwrap")
async def test_in_a_box_it_gets_one():
    env = {"taskset": {"id": "shell-env"}, "loop": "sandbox"}
    [sample], _ = await run_group([tool_call("bash", command="touch made"), "Done"], env)
    assert sample.reward == 1


def test_a_seat_with_a_container_of_its_own_gets_one_too():
    from loops import LocalhostLoop

    loop = LocalhostLoop(config(env={"taskset": {"id": "shell-env"}, "agent": {"runtime": {"type": "docker"}}}))
    assert loop.runner.seats["agent"].agent.config.id == "shell"


async def test_a_user_who_names_the_chat_agent_gets_it():
    [sample], _ = await run_group(["No"], {"taskset": {"id": "shell-env"}, "agent": {"harness": {"id": "chat"}}})
    assert sample.reward == 0
