"""Every command sets its job up in one way."""

import asyncio
import random
import sys

import pytest

from harness import RolloutState, VerifiersRolloutFn, evaluate_async, load_config, read_rollouts, train_async
from harness.jobs.tasks import JobTasks
from harness.testing import tool_call
from loops import LocalhostLoop
from tests.helpers.support import config, probe, run_command, run_group, sample


def split(how):
    env = {"taskset": {"id": "drawn-env", "how": how}, "select": {"skip": 8}}
    return {"env": env, "eval": {"n_samples": 1, "envs": [{"select": {"limit": 8}}]}, "n_samples_per_prompt": 2}


def split_by_its_own_key(how):
    held_out = {"n_samples": 1, "n_tasks": 8, "envs": [{"taskset": {"split": "eval"}}]}
    return split(how) | {"env": {"taskset": {"id": "drawn-env", "how": how}}, "eval": held_out}


SPLITS = {f"{how}, by select": split(how) for how in ("python", "numpy", "import", "in place", "endless")}
SPLITS |= {f"{how}, by a key": split_by_its_own_key(how) for how in ("sliced", "generated", "endless")}
MARKS = dict.fromkeys(("python, by select", "generated, by a key"), pytest.mark.slow)


@pytest.mark.parametrize("how", [pytest.param(how, marks=MARKS.get(how, pytest.mark.long)) for how in SPLITS])
def test_every_command_sees_one_split_of_a_taskset_that_draws_at_random(scripted, tmp_path, capsys, how):
    settings = scripted | SPLITS[how] | {"steps": 2, "rollout_batch_size": 6}

    def run(command):
        sys.modules.pop("drawn_env", None)  # As in a new process.
        random.seed(command)
        run_command(command, tmp_path / command, settings)

    def prompts(command, *, evaluated):
        samples = read_rollouts(tmp_path / command / "run")
        return {s.messages[0]["content"] for s in samples if (s.fate == "evaluated") == evaluated}

    for command in ("train", "eval", "check"):
        run(command)
    trained, held_out = prompts("train", evaluated=False), prompts("train", evaluated=True)
    assert (len(trained), len(held_out), trained & held_out) == (12, 8, set())
    assert prompts("eval", evaluated=True) == held_out
    assert "no eval task is a training task" in capsys.readouterr().out


def test_a_loop_reads_the_jobs_tasks_and_leaves_the_callers_generators_alone():
    args = config(**split("python"))
    before = random.getstate()
    tasks = LocalhostLoop(args).tasks()
    assert random.getstate() == before
    assert [task.key for task in tasks] == [t.key for t in JobTasks(args).training()[0].tasks]


def test_an_endless_taskset_draws_the_same_whatever_else_draws():
    def first_five(between):
        tasks = JobTasks(config(**split("endless"))).training()[0].tasks
        return [(between(), next(tasks).data.prompt)[1] for _ in range(5)]

    assert first_five(random.random) == first_five(lambda: None)
    assert len(set(first_five(lambda: None))) == 5


@pytest.mark.parametrize("job", [train_async, evaluate_async])
async def test_hooks_see_the_run_folder_and_the_config_stays_as_asked(scripted, tmp_path, hook, monkeypatch, job):
    seen = []

    def rollout(args, request):
        seen.append(args.output_dir)
        return [[sample(1), sample(0)]]

    monkeypatch.chdir(tmp_path)
    args = load_config(scripted, rollout_function_path=hook(rollout), steps=1)
    asked = args.model_dump()
    await job(args)
    assert {path.absolute() for path in seen} == set(tmp_path.glob("runs/*")) and args.model_dump() == asked


@pytest.mark.parametrize("command", ["train", "eval"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": probe(sandbox={"memory_mb": 256})}, "env.sandbox.memory_mb would be ignored"),
        ({"env": probe(sandbox={"command_timeout_s": 1})}, "env.sandbox.command_timeout_s would be ignored"),
        (
            {"env": probe(loop="sandbox", sandbox={"disk_mb": 9}, agent={"runtime": {"type": "docker"}})},
            "env.sandbox.disk_mb would be ignored",
        ),
        ({"client": {"base_ulr": "http://127.0.0.1:1"}}, "nearest valid one is client.base_url"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(scripted, tmp_path, capsys, command, settings, message):
    assert run_command(command, tmp_path, scripted | settings) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [({}, "add [[eval.envs]]"), ({"env": [], "rollout_function_path": "plain_rollouts.made_up"}, "set eval.n_tasks")],
)
def test_an_eval_interval_with_nothing_to_evaluate_is_refused(scripted, tmp_path, capsys, settings, remedy):
    assert run_command("train", tmp_path, scripted | settings, "--eval.interval", "5") == 2
    assert f"nothing to evaluate: {remedy}" in capsys.readouterr().err


def test_a_setting_of_a_part_that_is_off_is_named(scripted, tmp_path, capsys):
    words = "--trainer.lora.alpha 8 --engine.servers 2 --wandb.entity me"
    assert run_command("eval", tmp_path, scripted, *words.split()) == 0
    named = [line.split()[1] for line in capsys.readouterr().err.splitlines() if "has no effect" in line]
    assert named == ["engine.servers", "trainer.lora.alpha", "wandb.entity"]


async def test_the_shell_keeps_its_limits_without_a_box():
    limits = {"command_timeout_s": 0.3, "max_output_bytes": 100}
    env = probe(allow_host_commands=True, agent={"harness": {"id": "shell"}}, sandbox=limits)
    [found], _ = await run_group([tool_call("bash", command=c) for c in ("sleep 5", "seq 999")] + ["1"], env)
    slow, long = (m["content"] for m in found.messages if m["role"] == "tool")
    assert slow == "[killed: timed out after 0.3 s]" and "output clipped" in long


@pytest.mark.parametrize(("n", "tasks"), [(1, 1000), (5, 100), (16, 20), (40, 10)])
def test_a_custom_function_never_has_more_episodes_than_max_in_flight(scripted, tmp_path, hook, n, tasks):
    running, seeds = [0], []

    async def rollout(args, request):
        seeds.append(request.seed)
        running.append(running[-1] + request.n)
        await asyncio.sleep(0.001)
        running.append(running[-1] - request.n)
        return [[RolloutState(reward=1, episode=i) for i in range(request.n)]]

    settings = {"env": [], "rollout_function_path": hook(rollout), "max_in_flight": 16, "n_samples_per_prompt": 2}
    assert run_command("eval", tmp_path, scripted | settings | {"eval": {"n_tasks": tasks, "n_samples": n}}) == 0
    assert max(running) == (15 if n == 5 else 16)
    assert len({(s.group_index, s.episode) for s in read_rollouts(tmp_path / "run")}) == n * tasks
    assert len(set(seeds)) == len(seeds)


def test_a_function_that_wraps_the_default_one_trains_as_that_does(scripted, tmp_path, hook):
    class Wrapper:
        def __init__(self, args):
            self.inner = VerifiersRolloutFn(args)
            self.aclose = self.inner.aclose

        async def __call__(self, request):
            return await self.inner(request)

    assert run_command("train", tmp_path / "default", scripted) == 0
    assert run_command("train", tmp_path / "wrapped", scripted | {"rollout_function_path": hook(Wrapper)}) == 0
    wrapped, default = (list(read_rollouts(tmp_path / name / "run")) for name in ("wrapped", "default"))
    for each in default:  # Only a job that calls the default function itself seeds the generators for each episode.
        assert each.metadata["grading"]["seed"] is not None
        each.metadata["grading"]["seed"] = None
    assert wrapped == default


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_staleness": 1}, "cluster.colocate needs max_staleness = 0"),
        ({"engine": {"urls": ["http://127.0.0.1:1"]}}, "not engine.urls"),
        ({"engine": {"type": "sglang", "weight_transfer": "broadcast"}}, "cannot broadcast within one GPU"),
        ({"engine": {"type": "sglang", "release_memory": False}}, "remove engine.release_memory"),
        ({"cluster": {"colocate": True, "trainer_ranks": 2}}, "they have 1 and 2"),
        ({"trainer": {"context_parallel": 2}}, "must divide cluster.trainer_ranks"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_before_ray_starts(
    tiny_model, tmp_path, capsys, monkeypatch, settings, message
):
    monkeypatch.setattr("harness.jobs.setup.open_services", None)
    usual = {"model": tiny_model, "env": probe(), "engine": {"type": "sglang"}, "cluster": {"colocate": True}}
    assert run_command("train", tmp_path, usual | settings) == 2
    assert message in capsys.readouterr().err
