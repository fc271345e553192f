"""Training and evaluating from a program, a script and a notebook."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jupyter_client.manager
import pytest
import torch
import verifiers.v1 as vf

import harness
import harness.samplers
from harness import load_config, read_rollouts
from tests.helpers.support import metrics, probe, run_command, wait_until, weights
from tests.helpers.training import saved

README = (Path(__file__).parents[2] / "README.md").read_text()
[README_LINES] = re.findall(r"^```python\n(.*?)^```$", README, re.M | re.S)

OWN_ENVIRONMENT = """
import os
import verifiers.v1 as vf
import harness

NOTES = {}

class ParityTask(vf.Task):
    @vf.reward
    async def parity(self, trace):
        trace.record_metrics({"pid": os.getpid(), "noted": NOTES[self.data.prompt]})
        return float(int(trace.last_reply) % 2)

class ParityTaskset(vf.Taskset[ParityTask, vf.TasksetConfig]):
    def load(self):
        return [ParityTask(vf.TaskData(prompt=f"Say {i}."), self.config.task) for i in range(4)]

class NotingEnv(vf.SingleAgentEnv):
    async def run(self, task, agents):
        NOTES[task.data.prompt] = 7
        await super().run(task, agents)

async def agent(client, messages, model):
    await client.chat.completions.create(model=model, messages=messages)

def check(run, name):
    samples = list(harness.read_rollouts(run))
    assert len(samples) == 16 and {sample.env for sample in samples} == {name}, samples
    assert {sample.reward for sample in samples} == {0, 1}, samples[0].error
    assert all(sample.metrics["noted"] == 7 and sample.metrics["pid"] != os.getpid() for sample in samples)
"""

CALLERS_STATE = """
import gc, logging, os, random, resource, signal, sys
import numpy, psutil, torch, transformers

def state():
    loggers = [logging.getLogger(name) for name in (None, "harness", "loops", "verifiers", "verifiers.v1.taskset")]
    return {
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 2000),
        "generators": repr((random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist())),
        "variables": dict(os.environ),
        "logging": [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        "bars": transformers.logging.is_progress_bar_enabled(),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        "children": psutil.Process().children(recursive=True),
        "others": (list(sys.path), os.getcwd(), sys.getswitchinterval(), resource.getrlimit(resource.RLIMIT_NOFILE)),
    }

def unchanged(call):
    before = state()
    result = call()
    after = state()
    assert before == after, {name: (before[name], after[name]) for name in before if before[name] != after[name]}
    return result
"""


@pytest.fixture
def settings(scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return scripted


def without_env(settings):
    return {key: value for key, value in settings.items() if key != "env"} | {"steps": 1}


def start_script(code):
    Path("script.py").write_text(code)
    return subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_script(code):
    with start_script(code) as process:
        output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output[-6000:]
    return output


class Notebook:
    """A real Jupyter kernel, on sockets in the working directory."""

    def __enter__(self):
        self.kernel = jupyter_client.manager.KernelManager(transport="ipc", ip="kernel")
        self.kernel.start_kernel()
        self._client = self.kernel.client()
        self._client.start_channels()
        self._client.wait_for_ready(120)
        return self

    def run(self, cell, error=None):
        output = []
        reply = self._client.execute_interactive(
            cell, timeout=900, output_hook=lambda message: output.append(message["content"].get("text", ""))
        )["content"]
        assert reply.get("ename") == error, "".join(output + reply.get("traceback", []))
        return "".join(output)

    def __exit__(self, *exception):
        self._client.stop_channels()
        self.kernel.shutdown_kernel(now=True)


@pytest.mark.long
@pytest.mark.parametrize("place", ["script", "notebook"])
def test_the_readmes_lines_train(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    if place == "script":
        output = run_script(README_LINES)
    else:
        with Notebook() as notebook:
            output = notebook.run(README_LINES)
    [run] = tmp_path.glob("runs/*")
    assert "step 1/1" in output and str(run.relative_to(tmp_path)) in output.splitlines()[-1]
    assert [line["train/skipped"] for line in metrics(run)] == [0] and (run / "checkpoints/step-1").is_dir()


def test_a_call_trains_as_the_command_does(settings, tmp_path):
    assert run_command("train", tmp_path, settings, "--steps", "2", "--trainer.lr", "0.01") == 0
    run = harness.train(settings, steps=2, trainer={"lr": 0.01})
    assert list(read_rollouts(run)) == list(read_rollouts(tmp_path / "run"))
    torch.testing.assert_close(
        *(weights(each / "checkpoints/step-2") for each in (run, tmp_path / "run")), atol=0, rtol=0
    )


async def test_a_loop_of_ones_own_trains_as_the_built_in_one_does(settings):
    async with harness.open_job(load_config(settings)) as job:
        async for batch in job.batches():
            report = await job.learner.step(batch)
            await job.engine.publish(job.learner)
            await job.record(batch, report)
    built_in = await harness.train_async(settings)
    torch.testing.assert_close(*(weights(run / "checkpoints/step-3") for run in (job.path, built_in)), atol=0, rtol=0)


def test_every_hook_may_be_a_callable_that_keeps_its_state(settings):
    class Recorder:
        def __init__(self):
            self.lock = threading.Lock()  # It could not be sent to a worker, and need not be.
            self.calls = []

        def see(self, args, groups):
            self.calls.append("see")

        def __call__(self, args, tokens):
            self.calls.append("loss")
            return -tokens.logprobs * tokens.advantages

    recorder = Recorder()
    hooks = {
        "rollout_all_samples_process_path": recorder.see,
        "custom_loss_function_path": recorder,
        "dynamic_sampling_filter_path": lambda args, group: recorder.calls.append("filter") or True,
        "task_sampler_path": harness.samplers.ByDifficulty,
    }
    run = harness.train(settings, steps=1, **hooks)
    assert list(dict.fromkeys(recorder.calls)) == ["filter", "see", "loss"]
    assert 'task_sampler_path = "harness.samplers.ByDifficulty"' in (run / "config.toml").read_text()

    args = load_config(settings | hooks, steps=2, resume=True, output_dir=run)
    args.rollout_sample_filter_path = lambda args, groups: recorder.calls.append("set afterwards")
    assert harness.train(args) == run and len(metrics(run)) == 2 and "set afterwards" in recorder.calls


@pytest.mark.parametrize(
    ("overrides", "flags"),
    [
        ({"stpes": 1}, "--stpes 1"),
        ({"trainer": {"lr": -1}}, "--trainer.lr=-1"),
        ({"env": {"taskset": {"sizee": 1}}}, "--env.taskset.sizee 1"),
        ({"rollout_function_path": "no.such"}, "--rollout-function-path no.such"),
    ],
)
@pytest.mark.parametrize(("command", "function"), [("train", harness.train), ("eval", harness.evaluate)])
def test_bad_input_raises_what_the_command_prints(settings, tmp_path, capsys, command, function, overrides, flags):
    assert run_command(command, tmp_path, settings, *flags.split()) == 2
    with pytest.raises(ValueError) as raised:
        function(settings, **overrides)
    assert capsys.readouterr().err.splitlines()[-1] == f"error: {raised.value}"
    assert not list(tmp_path.glob("run*/*"))


def test_what_only_a_program_can_get_wrong_is_refused_before_anything_starts(settings, tmp_path):
    lock = threading.Lock()
    for recipe, overrides, message in (
        (load_config(settings), {"steps": 1}, "give steps to load_config"),
        (saying("a")(vf.TasksetConfig()), {}, "give taskset a class"),
        (settings, {"custom": {"scorer": print}}, "must fit in config.toml"),
        (settings, {"rollout_sample_filter_path": lambda groups: None}, r"must take \(args, groups\)"),
        (settings, {"rollout_function_path": lambda args, request: lock, "rollout_workers": 1}, "sent to a worker"),
    ):
        with pytest.raises(ValueError, match=message):
            harness.train(recipe, **overrides)
    assert not list(tmp_path.iterdir())


def saying(word):
    class WordTask(vf.Task):
        @vf.reward
        async def one(self, trace):
            return 1.0

    class WordTaskset(vf.Taskset[WordTask, vf.TasksetConfig]):
        def load(self):
            return [WordTask(vf.TaskData(prompt=word), self.config.task)]

    return WordTaskset


def test_two_tasksets_of_one_name_stay_two(settings):
    held_out = {"envs": [{"taskset": saying("held out")}]}
    run = harness.train(without_env(settings), env={"taskset": saying("trained")}, eval=held_out)
    seen = {(sample.fate == "evaluated", sample.env, sample.messages[0]["content"]) for sample in read_rollouts(run)}
    assert seen == {(True, "word", "held out"), (False, "word", "trained")}


def test_a_taskset_and_its_subclass_bring_the_env_of_their_package(settings, tmp_path, monkeypatch):
    (tmp_path / "split_env").mkdir()
    (tmp_path / "split_env/parts.py").write_text(OWN_ENVIRONMENT)
    exports = "from split_env.parts import NotingEnv, ParityTaskset\n__all__ = ['NotingEnv', 'ParityTaskset']"
    (tmp_path / "split_env/__init__.py").write_text(exports)
    monkeypatch.syspath_prepend(tmp_path)
    import split_env

    class Harder(split_env.ParityTaskset):
        pass

    for kind, name in ((split_env.ParityTaskset, "parity"), (Harder, "harder")):
        split_env.parts.check(harness.train(kind, **without_env(settings) | {"model": Path(settings["model"])}), name)


async def test_a_loop_that_skips_a_record_ends(settings):
    with pytest.raises(RuntimeError, match="step 1 was not recorded"):
        async with harness.open_job(load_config(settings)) as job:
            async for _ in job.batches():
                continue


@pytest.mark.slow
def test_a_scripts_toolset_plays_in_a_worker_or_is_refused_at_once(settings):
    run_script(f"""from __future__ import annotations
from typing import Literal
import pytest, verifiers.v1 as vf, harness

class Moves(vf.Toolset):
    @vf.tool
    def move(self, way: Literal["up", "down"]) -> str:
        return way

class MoveTask(vf.Task):
    @classmethod
    def toolsets(cls, config):
        return [Moves(vf.ToolsetConfig())]

    @vf.reward
    async def one(self, trace):
        return 1.0

class MoveTaskset(vf.Taskset[MoveTask, vf.TasksetConfig]):
    def load(self):
        return [MoveTask(vf.TaskData(prompt="Go."), self.config.task)]

settings = {without_env(settings)!r}
samples = list(harness.read_rollouts(harness.evaluate(MoveTaskset, **settings)))
assert all(sample.reward == 1 and "'down'" in str(sample.tools) for sample in samples), samples[0].error
Moves.register = lambda *args: None
with pytest.raises(ValueError, match="Moves needs an MCP server"):
    harness.evaluate(MoveTaskset, **settings)
""")


def test_an_error_holds_no_secret(settings, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-123456789")
    with pytest.raises(RuntimeError, match="KeyError: '<redacted>'"):
        harness.train(settings, rollout_sample_filter_path=lambda args, groups: {}[os.environ["JUDGE_API_KEY"]])


async def test_cancelling_saves_and_a_second_job_at_once_is_refused(settings, tmp_path):
    training = asyncio.create_task(harness.train_async(settings, steps=1000, output_dir="run"))
    while not metrics("run"):
        await asyncio.sleep(0.01)
    with pytest.raises(ValueError, match="another job runs"):
        await harness.evaluate_async(settings)
    training.cancel()
    with pytest.raises(asyncio.CancelledError):
        await training
    assert saved(tmp_path) == [f"step-{len(metrics('run'))}"]


@pytest.mark.long
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, 75)])
def test_a_signal_saves_a_scripts_run(settings, tmp_path, number, code):
    """The script may catch Ctrl-C and go on."""
    script = f"""
import signal, harness
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    harness.train({settings!r}, steps=100_000, checkpoint_interval=0, output_dir="run")
except KeyboardInterrupt:
    print("went on")
"""
    with start_script(script) as process:
        wait_until(lambda: metrics("run") or process.poll() is not None)
        process.send_signal(number)
        output = process.communicate(timeout=120)[0]
    assert (process.returncode, "went on" in output) == (code, not code), output
    assert saved(tmp_path) == [f"step-{len(metrics('run'))}"]


@pytest.mark.long
def test_a_variable_that_a_rollout_functions_module_sets_reaches_its_workers_libraries(settings):
    Path("own_rollouts.py").write_text("""
import os

os.environ["HF_HUB_ETAG_TIMEOUT"] = "77"

from harness import RolloutState

async def play(args, request):
    from huggingface_hub import constants

    return [[RolloutState(reward=constants.HF_HUB_ETAG_TIMEOUT) for _ in range(request.n)] for _ in request.tasks]
""")
    run_script(f"""import harness
own = {{"rollout_function_path": "own_rollouts.play", "rollout_workers": 1, "eval": {{"n_tasks": 1}}}}
samples = list(harness.read_rollouts(harness.evaluate({without_env(settings)!r}, **own)))
assert {{sample.reward for sample in samples}} == {{77}}, samples[0]
""")


@pytest.mark.long
def test_a_script_defines_its_environment_and_agent_for_workers(settings):
    run_script(f"""{OWN_ENVIRONMENT}
settings = {without_env(settings)!r}
own_agent = {{"harness": {{"id": "function", "path": agent}}}}
check(harness.train(settings, env={{"taskset": ParityTaskset, "id": NotingEnv, "agent": own_agent}}), "parity")

__all__ = ["ParityTaskset", "NotingEnv"]
check(harness.train(ParityTaskset, rollout_workers=2, **settings), "parity")
check(harness.train(settings, env={{"taskset": {{"id": "__main__"}}}}), "__main__")
""")


@pytest.mark.long
def test_a_notebook_defines_and_redefines_its_environment_and_survives_an_interrupt(settings, tmp_path):
    with Notebook() as notebook:
        notebook.run(f"{OWN_ENVIRONMENT}\nsettings = {without_env(settings)!r}")
        notebook.run("env = {'taskset': ParityTaskset, 'id': NotingEnv}")
        notebook.run("check(await harness.train_async(settings, env=env), 'parity')")
        notebook.run(OWN_ENVIRONMENT.replace("% 2", "% 1 + 5") + "env = {'taskset': ParityTaskset, 'id': NotingEnv}")
        rewards = "print({sample.reward for sample in harness.read_rollouts(harness.evaluate(settings, env=env))})"
        assert notebook.run(rewards).endswith("{5.0}\n")

        threading.Thread(
            target=lambda: wait_until(lambda: metrics("run")) and notebook.kernel.interrupt_kernel()
        ).start()
        endless = f"harness.train({settings!r}, steps=100_000, checkpoint_interval=0, output_dir='run')"
        notebook.run(endless, error="KeyboardInterrupt")
        assert saved(tmp_path) == [f"step-{len(metrics('run'))}"]
        assert notebook.run("import psutil; print(psutil.Process().children())") == "[]\n"


@pytest.mark.long
@pytest.mark.needs("bwrap")
def test_a_call_leaves_its_caller_as_it_found_it(settings):
    Path("sums.csv").write_text("question,answer\n1+1,2\n")
    maths = {"taskset": {"id": "qa-file", "path": "sums.csv", "grader": "math"}}
    in_this_process = {"env": [probe(loop="sandbox"), maths], "rollout_workers": 0, "eval": {"n_tasks": 1}}
    run_script(f"""{CALLERS_STATE}
import harness
settings = {settings | {"steps": 1}!r}
signal.signal(signal.SIGUSR1, lambda *_: None)
first = unchanged(lambda: harness.train(settings))
second = unchanged(lambda: harness.train(settings, wandb={{"project": "p", "offline": True}}))
assert list(harness.read_rollouts(first)) == list(harness.read_rollouts(second))
unchanged(lambda: harness.train(settings | {{"engine": {{}}}}, sampling={{"max_tokens": 4}}))
assert not [each for each in gc.get_objects() if type(each).__name__ == "Qwen3ForCausalLM"], "a model is left"
unchanged(lambda: harness.evaluate(settings, **{in_this_process!r}))

def failing():
    try:
        harness.train(settings, rollout_sample_filter_path=lambda args, groups: sys.exit(0))
    except RuntimeError:
        return "failed"
assert unchanged(failing) == "failed"
""")


@pytest.mark.long
def test_a_script_trains_twice_on_a_cluster_with_its_own_environment_and_loss(settings):
    cluster = {"gpus_per_server": 0, "gpus_per_rank": 0}
    run_script(f"""{OWN_ENVIRONMENT}{CALLERS_STATE}
import ray

def train():
    loss = lambda args, tokens: (-tokens.logprobs * tokens.advantages, {{"own": 3}})
    env = {{"taskset": ParityTaskset, "id": NotingEnv}}
    return harness.train({without_env(settings)!r}, env=env, cluster={cluster!r}, custom_loss_function_path=loss)

for _ in range(2):
    run = unchanged(train)
    check(run, "parity")
    assert '"train/own": 3' in (run / "metrics.jsonl").read_text()
""")
