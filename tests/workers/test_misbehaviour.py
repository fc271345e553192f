"""An environment can spoil only its own rollout. These are real worker processes, which really die."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness import read_rollouts
from harness.runtime.clocks import WorkClock
from harness.runtime.scope import EpisodeScope
from harness.workers.blame import KILLS_PER_TASK
from harness.workers.process.service import _ThreadRecorder
from harness.workers.process.thread_table import ThreadTable
from tests.helpers.forking import finished, start_harness
from tests.helpers.support import metrics, probe, run_command, run_group, wait_until, write_recipe
from tests.helpers.unruly import Culprits, assert_innocents_as_in, evaluated, failed, saying, served, unruly

LIMITS = {"rollout_timeout_s": 3, "worker_memory_mb": 300, "worker_freeze_timeout_s": 2}
WITH_TOOLS = unruly({"tools": {}, "work_s": 0.3})


@pytest.fixture(scope="module")
def clean(tiny_model, tmp_path_factory):
    with served(tiny_model, Culprits()) as settings:
        return evaluated(tmp_path_factory.mktemp("clean"), settings | {"env": WITH_TOOLS, "rollout_workers": 0})


# deed -> (cause, what its error shows)
RAISED = {
    "exit": ("grader", "SystemExit: 0 ("),
    "thread:exit": ("grader", "SystemExit: 0 ("),
    "tool:exit": ("tool", "SystemExit: 0 ("),
    "interrupt": ("grader", "KeyboardInterrupt"),
    "cancel": ("grader", "CancelledError"),
    "generator_exit": ("grader", "GeneratorExit"),
    "base": ("grader", "SystemExit: 1"),
    "breakpoint": ("grader", "rollout_workers = 0"),
}
CRASHES = {
    "segfault": ("worker", "# segfault"),
    "thread:segfault": ("worker", "# segfault"),
    "tool:segfault": ("worker", "# segfault"),
    "quit": ("worker", "# quit"),
    "tool:quit": ("worker", "# quit"),
    "kill": ("worker", "Killed"),
}
UNSEEN = {"unseen": ("worker", "# segfault")}
FREEZES = {"power": ("frozen", "# power"), "tool:power": ("frozen", "# power"), "block": ("frozen", "# block")}
HANGS = {
    "hang": ("deadline", "# hang"),
    "stubborn": ("deadline", "# stubborn"),
    "hog": ("deadline", "# hog"),
    "thread:block": ("deadline", "# block"),
    "tool:spin": ("deadline", "# spin"),
}
APPETITES = {"eat": ("memory", "# eat"), "tool:eat": ("memory", "# eat"), "nibble": ("memory", "# nibble")}
KINDS = {"raised": RAISED, "crash": CRASHES, "unseen": UNSEEN, "freeze": FREEZES, "hang": HANGS, "memory": APPETITES}
MARKS = {"raised": (), "hang": pytest.mark.long, "freeze": pytest.mark.long}


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=MARKS.get(kind, pytest.mark.slow)) for kind in KINDS])
def test_only_the_guilty_fail_and_their_errors_show_the_line(tiny_model, tmp_path, clean, caplog, kind):
    deeds = KINDS[kind]
    # Where no deed needs a deadline, none may pass for one.
    limits = LIMITS | {"rollout_timeout_s": 3 if kind == "hang" else 600}
    with served(tiny_model, Culprits(*deeds)) as settings:
        samples = evaluated(tmp_path, settings | limits | {"env": WITH_TOOLS})
    guilty = {task: sample for (task, _), sample in failed(samples).items()}
    assert len(failed(samples)) == len(deeds) and list(guilty) == list(range(len(deeds)))
    for task, (deed, (cause, shown)) in enumerate(deeds.items()):
        assert guilty[task].cause == cause and shown in guilty[task].error, (deed, guilty[task].error)
    assert_innocents_as_in(clean, samples)
    if kind == "freeze":  # The evidence was enough, so none had to do it twice.
        assert caplog.text.count("worker died") == len(deeds)


@pytest.mark.slow
@pytest.mark.parametrize(("innocent", "guilty"), [("churn", "late:eat"), ("fork", "late:thread:quit")])
def test_what_only_looks_guilty_is_scored(tiny_model, tmp_path, innocent, guilty):
    with served(tiny_model, Culprits(innocent, guilty)) as settings:
        samples = evaluated(tmp_path, settings | {"env": unruly(size=2), "worker_memory_mb": 300})
    [((task, _), sample)] = failed(samples).items()
    assert task == 1 and f"# {guilty.rpartition(':')[2]}" in sample.error


@pytest.mark.parametrize("deed", [deed for deed in RAISED if deed != "breakpoint"])
async def test_the_library_contains_what_is_raised_too(deed):
    [sample], _ = await run_group([saying(deed)], WITH_TOOLS)
    cause, shown = RAISED[deed]
    assert sample.cause == cause and shown in sample.error and "unruly_env.py" in sample.error


async def test_a_stack_that_is_asked_for_between_two_steps_of_a_task_is_the_tasks(monkeypatch):
    async def work():
        loop = asyncio.get_running_loop()
        stack = loop.create_future()
        loop.call_soon(lambda: stack.set_result(recorder.wanted_stack(sys._getframe())))
        return await stack  # waits

    recorder = _ThreadRecorder(ThreadTable())
    monkeypatch.setattr(EpisodeScope, "observer", recorder)
    assert "# waits" in await EpisodeScope(WorkClock(), 60).run(work)


async def test_an_exit_in_the_environments_own_run():
    [sample], _ = await run_group([], unruly(prompts=["exit"]))
    assert sample.cause == "environment" and "SystemExit" in sample.error


@pytest.mark.slow
def test_a_frozen_rollout_fails_by_its_deadline_however_long_the_freeze_timeout(tiny_model, tmp_path):
    with served(tiny_model, Culprits("power")) as settings:
        samples = evaluated(tmp_path, settings | {"env": unruly(), "rollout_timeout_s": 2})
    assert [sample.cause for sample in failed(samples).values()] == ["frozen"] and len(samples) == 64


@pytest.mark.slow
@pytest.mark.needs("bwrap")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_grader_that_blocks_costs_no_other_rollout_its_time(tiny_model, tmp_path, workers):
    """The commands write more than a pipe holds, so they cannot even finish while the event loop is blocked."""

    boxed = probe(name="boxed", loop="sandbox", sandbox={"command_timeout_s": 3}, taskset={"size": 2})
    boxed["agent"] = {"harness": {"id": "shell", "format": "fenced"}, "max_turns": 2}
    waiting = unruly({"work_s": 1}, size=1, prompts=["Waiter"]) | {"name": "waiting"}
    blocking = unruly({"deeds": ["pause"], "period": 1, "wait_s": 0.5}, size=1, prompts=["Blocker"])

    def reply(prompt, seed):
        command = "sleep 1; head -c 300000 /dev/zero | tr '\\0' x; echo; echo finished"
        if "Task" not in prompt or "[killed" in prompt:
            return "0"
        return "1" if "x\nfinished" in prompt else f"```bash\n{command}\n```"

    with served(tiny_model, reply) as settings:
        settings |= {"env": [boxed, waiting, blocking], "n_samples_per_prompt": 1, "rollout_workers": workers}
        samples = evaluated(tmp_path, settings)
    assert [(sample.env, sample.reward >= 1) for sample in samples.values()] == [
        ("boxed", True),
        ("boxed", True),
        ("waiting", True),
        ("unruly-env", True),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_graders_that_hang_in_threads_hold_up_neither_later_ones_nor_the_exit(tiny_model, tmp_path, workers):
    def reply(prompt, seed):
        return "thread:block" if "Hangs" in prompt else "thread:print"

    env = unruly(prompts=["Hangs"] * 5 + ["Later"] * 3)
    with served(tiny_model, reply) as settings:
        settings |= {"env": env, "max_in_flight": 40, "rollout_timeout_s": 2, "rollout_workers": workers}
        recipe = write_recipe(tmp_path, settings)
        done = finished(start_harness("eval", recipe, "--output-dir", tmp_path / "run", UNRULY_API_KEY="sk-123456789"))
    assert [sample.cause for sample in read_rollouts(tmp_path / "run")] == ["deadline"] * 40 + [None] * 24
    assert done.stderr.count("the key is") == 24 and "sk-123456789" not in done.stderr


@pytest.mark.slow
def test_a_worker_in_which_a_thread_spins_on_is_retired_without_playing_anything_again(tiny_model, tmp_path, caplog):
    asked = []
    script = Culprits("thread:spin")
    with served(tiny_model, lambda prompt, seed: asked.append(seed) or script(prompt, seed)) as settings:
        settings |= {"env": unruly({"work_s": 0.5}, size=9), "n_samples_per_prompt": 2, "max_in_flight": 2}
        samples = evaluated(tmp_path, settings | {"rollout_timeout_s": 1})
    assert len(failed(samples)) == 1 and len(asked) == 18 and "left code running" in caplog.text
    assert len({sample.metrics["pid"] for sample in samples.values()}) == 2


@pytest.mark.slow
def test_a_task_that_keeps_killing_workers_is_given_up(scripted, tmp_path, caplog):
    with served(scripted["model"], lambda prompt, seed: "segfault" if "Task 0" in prompt else str(seed)) as settings:
        settings |= {"env": unruly(size=2), "n_samples_per_prompt": 6, "max_replacement_groups": 0}
        assert run_command("train", tmp_path, scripted | settings) == 0
    causes = [sample.cause for sample in read_rollouts(tmp_path / "run") if sample.fate == "failed"]
    assert sorted(causes) == ["given_up"] * (18 - KILLS_PER_TASK) + ["worker"] * KILLS_PER_TASK
    assert caplog.text.count("worker died") == KILLS_PER_TASK and "played no more" in caplog.text
    assert [line["fate/trained"] for line in metrics(tmp_path / "run")] == [6] * 3


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "monitor"])
def test_a_kill_from_outside_fails_nobody(tiny_model, tmp_path, clean, caplog, victim):
    script = Culprits()
    ids = tmp_path / "ids"
    killed = []

    def reply(prompt, seed):
        if not killed and ids.exists() and (words := ids.read_text().split()):
            worker = psutil.Process(int(words[0]))
            killed.extend(worker.children(recursive=True))
            (worker if victim == "worker" else worker.parent()).kill()
        return script(prompt, seed)

    with served(tiny_model, reply) as settings:
        samples = evaluated(tmp_path, settings | {"env": unruly({"tools": {}, "daemon": str(ids)}, size=1)})
    assert killed and wait_until(lambda: all(is_gone(each.pid) for each in killed), 20)
    assert not failed(samples) and caplog.text.count("worker died") == 1
    assert_innocents_as_in({place: clean[place] for place in samples}, samples)


def test_a_worker_that_dies_as_it_starts_ends_the_job_with_its_stack(scripted, tmp_path, capsys):
    assert run_command("eval", tmp_path, scripted | {"env": unruly(dies_in_worker=True)}) == 1
    assert "as it started" in (said := capsys.readouterr().err) and "# segfault" in said


def test_an_error_of_50_mb_is_cut_and_the_step_is_stored(scripted, tmp_path):
    with served(scripted["model"], Culprits("long_error")) as settings:
        assert run_command("train", tmp_path, scripted | settings | {"env": unruly(size=2), "steps": 1}) == 0
    [error] = [sample.error for sample in read_rollouts(tmp_path / "run") if sample.error]
    assert len(error) <= 8000 and "ValueError: startxx" in error and error.endswith("xxend")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.needs("bwrap")
@pytest.mark.parametrize(
    ("number", "tool_server"),
    [(signal.SIGTERM, False), (signal.SIGKILL, False), pytest.param(signal.SIGKILL, True, marks=pytest.mark.long)],
)
def test_a_signal_ends_a_job_whose_worker_is_frozen_and_all_that_it_started(scripted, tmp_path, number, tool_server):
    ids = tmp_path / "ids"
    run = tmp_path / "run"
    frozen = []

    def reply(prompt, seed):
        if "Boxed" in prompt:
            return "```bash\nsleep 3602\n```" if metrics(run) else str(seed)
        if metrics(run) and not frozen and commands() >= {"sleep 3600", "sleep 3601", "sleep 3602"}:
            return frozen.append(time.monotonic()) or "power"
        return saying("tool:print") if metrics(run) else str(seed)

    def commands():
        family[:] = psutil.Process(process.pid).children(recursive=True)
        return {" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]) if each in family}

    family = []
    tools = {"runtime": {"type": "subprocess"}} if tool_server else {}  # A real MCP server, in a process of its own.
    on_host = unruly({"daemon": str(ids), "tools": tools}) | {"agent": {"max_turns": 1000}}
    boxed = probe({"reward": "parity"}, loop="sandbox", taskset={"prompt": "Boxed"})
    boxed["agent"] = {"harness": {"id": "shell", "format": "fenced"}}
    with served(scripted["model"], reply) as settings:
        recipe = write_recipe(tmp_path, scripted | settings | {"env": [on_host, boxed], "n_samples_per_prompt": 2})
        with start_harness("train", recipe, "--output-dir", run, UNRULY_API_KEY="sk-123456789") as process:
            wait_until(lambda: frozen or process.wait(0) is not None)
            assert frozen, process.stderr
            time.sleep(0.5)
            assert any("unruly_env" in command for command in commands()) == tool_server
            process.send_signal(number)
            assert process.wait(60) == (75 if number == signal.SIGTERM else -number)
    wait_until(lambda: all(is_gone(each.pid) for each in family), 20)
    assert not Path(ids.read_text().split()[2]).exists()
    assert number == signal.SIGKILL or os.listdir(run / "checkpoints") == ["step-1"]
