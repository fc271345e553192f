"""An eval keeps each rollout as it ends, and a resume plays only the rest."""

import shutil
import signal
import sys
import threading
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import read_rollouts
from harness.cli import main
from harness.engines.sglang.server import Server
from harness.errors import UsageError
from harness.hardware.devices import Hardware
from harness.jobs.eval_resume import check_same_eval, measures_of
from harness.jobs.tasks import JobTasks
from harness.state import Status
from harness.store import layout
from harness.store.folder import RunFolder
from harness.store.journal import Journal, read_journal
from harness.testing import ScriptedServer, tool_call
from tests.helpers.folders import contents
from tests.helpers.forking import start_harness
from tests.helpers.support import (
    chat_endpoint,
    config,
    make_tiny_model,
    probe,
    run_command,
    untimed,
    wait_until,
    write_recipe,
)


def begin_eval(args, run, measures):
    with closing(RunFolder(args, run)) as folder:
        folder.begin(0, None, "eval", measures=measures)
    (run / "metrics.jsonl").write_text('{"step": 0}\n')


def stored(run):
    """Its rollouts, less their timing."""
    return [
        replace(each, metadata={k: v for k, v in each.metadata.items() if k in ("turns", "stop")})
        for each in read_rollouts(run)
    ]


@pytest.mark.slow
def test_an_eval_that_is_killed_three_times_gives_the_result_of_an_unbroken_one(tiny_model, tmp_path, capsys):
    first_turns = []
    allowed = threading.Semaphore(0)

    def answer(prompt, seed):
        if "tool_response" in prompt:
            return f"東京 {seed % 10}"
        if not allowed.acquire(blocking=False):
            killed.wait(60)
            return ""
        first_turns.append(seed)
        return tool_call("calc_add", amount=seed % 7)

    run = tmp_path / "run"
    settings = {"model": tiny_model, "env": probe({"reward": "parity", "tools": {}}, taskset={"size": 10})}
    settings |= {"n_samples_per_prompt": 4, "max_in_flight": 1}
    for kept, number in ((24, signal.SIGKILL), (27, signal.SIGINT), (39, signal.SIGKILL)):
        killed = threading.Event()
        allowed.release(kept - len(first_turns))
        with ScriptedServer(tiny_model, answer) as server:
            recipe = write_recipe(tmp_path, settings | {"engine": {"urls": [server.url]}})
            with start_harness("eval", recipe, "--output-dir", run, "--resume") as process:
                wait_until(
                    lambda kept=kept: len(read_journal(run)) == kept or process.wait(0) is not None, interval=0.05
                )
                process.send_signal(number)
                assert process.wait() in (75, -9), process.stderr
            killed.set()
        assert [bool(each.messages and each.task) for each in read_rollouts(run)] == [True] * kept
    assert main(["export", str(run)]) == 0 and len(capsys.readouterr().out.splitlines()) == 39

    allowed.release(1 + 40)
    with ScriptedServer(tiny_model, answer) as server:
        settings["engine"] = {"urls": [server.url]}
        assert run_command("eval", tmp_path, settings, "--resume") == 0
        assert len(first_turns) == len(set(first_turns)) == 40
        report = capsys.readouterr().out
        assert run_command("eval", tmp_path / "unbroken", settings) == 0
    assert report == capsys.readouterr().out and not layout.journals(run)
    assert stored(run) == stored(tmp_path / "unbroken/run") and untimed(run) == untimed(tmp_path / "unbroken/run")


@pytest.fixture
def partly_failed(tmp_path, capsys):
    """The endpoint refused every episode of the third task. Yields the settings, and the requests made since."""
    refuses = True
    with chat_endpoint(lambda body: 400 if refuses and "2" in body["messages"][-1]["content"] else "1") as (url, seen):
        settings = {"model": "m", "client": {"base_url": url}, "env": probe(), "n_samples_per_prompt": 2}
        settings["rollout_workers"] = 0
        assert run_command("eval", tmp_path, settings) == 0
        assert f"To play the 2 that failed again, add --resume --output-dir {tmp_path}/run" in capsys.readouterr().out
        refuses = False
        seen.clear()
        yield settings, seen


def test_a_resume_plays_those_that_we_failed_and_sets_the_old_result_aside(partly_failed, tmp_path, capsys):
    settings, seen = partly_failed
    assert (
        run_command("eval", tmp_path, settings, "--resume", "--max-in-flight=3", "--env.agent.timeout.rollout=30") == 0
    )
    report, said = capsys.readouterr()
    assert len(seen) == 2 and "pass@1   1.000" in report and "6 of 8 rollouts are kept; 2 that failed" in said
    assert [(each.index, each.reward) for each in read_rollouts(tmp_path / "run")] == [(n, 1) for n in range(8)]
    [aside] = (tmp_path / "run/replaced").iterdir()
    assert sum(each.status == Status.FAILED for each in read_rollouts(aside)) == 2
    before = contents(tmp_path / "run")
    assert run_command("eval", tmp_path, settings, "--resume") == 0
    assert capsys.readouterr().out == report and len(seen) == 2 and contents(tmp_path / "run") == before
    assert run_command("eval", tmp_path, settings, "--resume", "--model=another") == 2


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--model=another", "another model"),
        ("--env.taskset.size=5", "env.taskset.size"),
        ("--eval.n-tasks=3", "other tasks"),
        ("--eval.sampling.temperature=0.5", "sampling.temperature = 1.0, which is now 0.5"),
        ("--eval.n-samples=3", "eval.n_samples"),
        ("--seed=1", "seed"),
    ],
)
def test_a_change_to_what_is_measured_is_refused(partly_failed, tmp_path, capsys, flag, named):
    settings, seen = partly_failed
    before = contents(tmp_path / "run")
    assert run_command("eval", tmp_path, settings, "--resume", flag) == 2
    assert named in capsys.readouterr().err and not seen and contents(tmp_path / "run") == before


def test_a_record_that_a_kill_cut_short_is_played_again(partly_failed, tmp_path):
    settings, seen = partly_failed
    [journal] = layout.journals(tmp_path / "run")
    journal.write_bytes(journal.read_bytes()[: journal.stat().st_size // 2])
    kept = sum(samples[0].status != Status.FAILED for samples in read_journal(tmp_path / "run").values())
    assert run_command("eval", tmp_path, settings, "--resume") == 0
    assert 0 < kept == 8 - len(seen) and [each.reward for each in read_rollouts(tmp_path / "run")] == [1] * 8


def test_other_weights_and_an_edited_grader_are_refused(tmp_path, capsys, monkeypatch):
    source = Path(__file__).parents[1] / "envs/probe_env.py"
    code = Path(shutil.copy(source, tmp_path / "edited_probe.py"))
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"model": make_tiny_model(tmp_path / "model"), "sampling": {"max_tokens": 2}, "rollout_workers": 0}
    helper = tmp_path / "edited_helper.py"
    helper.write_text("WEIGHT = 1")
    code.write_text(f"{code.read_text()}\nimport edited_helper\n")
    settings |= {"env": {"taskset": {"id": "edited-probe", "size": 1}}, "n_samples_per_prompt": 1}
    assert run_command("eval", tmp_path, settings) == 0
    moved = shutil.copytree(tmp_path / "model", tmp_path / "moved")
    assert run_command("eval", tmp_path, settings, "--resume", f"--model={moved}") == 0
    make_tiny_model(tmp_path / "model", seed=1)
    assert run_command("eval", tmp_path, settings, "--resume") == 2
    assert "another model" in capsys.readouterr().err
    for path in (helper, code):
        path.write_text(path.read_text().replace("1", "2"))
        assert run_command("eval", tmp_path, settings, "--resume", f"--model={moved}") == 2
        assert f"other code in {path.stem}" in capsys.readouterr().err


def test_a_server_that_has_loaded_other_weights_since_is_refused(tiny_model, tmp_path, capsys):
    with ScriptedServer(tiny_model, lambda prompt, seed: "raises" if "2" in prompt else "1") as server:
        settings = {"model": tiny_model, "engine": {"urls": [server.url]}, "env": probe(), "rollout_workers": 0}
        assert run_command("eval", tmp_path, settings) == 0
        server._label = "7"
        assert run_command("eval", tmp_path, settings, "--resume") == 2
    assert "other weights on the servers" in capsys.readouterr().err


def test_another_engine_may_not_hide_other_weights_or_another_dtype(tiny_model, tmp_path, capsys, monkeypatch):
    settings = {"model": tiny_model, "env": probe({"reward": "nan"}), "sampling": {"max_tokens": 1}}
    settings |= {"n_samples_per_prompt": 1, "rollout_workers": 0}
    assert run_command("eval", tmp_path, settings) == run_command("eval", tmp_path, settings, "--resume") == 1
    with ScriptedServer(tiny_model, lambda prompt, seed: "1") as server:
        assert run_command("eval", tmp_path, settings, "--resume", f"--engine.urls={server.url}") == 2
    assert "other weights on the servers" in capsys.readouterr().err
    monkeypatch.setattr(Hardware, "for_torch", lambda args: Hardware("cpu", "bfloat16"))  # As `auto` is on a GPU.
    assert run_command("eval", tmp_path, settings, "--resume") == 2
    assert "another dtype" in capsys.readouterr().err


@pytest.mark.long
def test_a_server_that_has_come_back_quantised_is_refused(tiny_model, tmp_path, capsys, monkeypatch):
    flags = {"quantization": None, "mem_fraction_static": 0.8, "random_seed": 1}
    inspect = Server.inspect

    async def with_flags(server):
        await inspect(server)
        server.info |= flags

    monkeypatch.setattr(Server, "inspect", with_flags)
    with ScriptedServer(tiny_model, lambda prompt, seed: "raises" if "2" in prompt else "1") as server:
        settings = {"model": tiny_model, "engine": {"urls": [server.url]}, "env": probe(), "rollout_workers": 0}
        assert run_command("eval", tmp_path, settings) == 0
        flags |= {"mem_fraction_static": 0.5, "random_seed": 2}
        assert run_command("eval", tmp_path, settings, "--resume") == 0
        flags["quantization"] = "fp8"
        assert run_command("eval", tmp_path, settings, "--resume") == 2
    assert "other flags" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("engine", "named"),
    [
        ({"args": {"quantization": "awq"}}, 'engine.args.quantization = "fp8", which is now "awq"'),
        ({"args": {}}, "engine.args.quantization"),
        ({"type": "embedded"}, "engine.args.quantization"),
        ({"args": {"quantization": "fp8", "kv-cache-dtype": "fp8_e5m2"}}, "engine.args.kv_cache_dtype"),
        ({"args": {"quantization": "fp8", "json_model_override_args": {"sliding_window": 8}}}, "model_override"),
        ({"args": {"quantization": "fp8", "tp_size": 2, "mem_fraction_static": 0.5, "base_gpu_id": 4}}, None),
    ],
)
def test_a_server_may_be_sized_and_placed_anew_but_not_made_to_say_other_things(tiny_model, tmp_path, engine, named):
    begun = {"type": "sglang", "args": {"quantization": "fp8", "port": 30000}}
    before, now = (config(model=tiny_model, engine=each, output_dir=tmp_path) for each in (begun, begun | engine))
    begin_eval(before, tmp_path, {})
    with pytest.raises(UsageError, match=named) if named else nullcontext():
        check_same_eval(now, tmp_path, {})


def test_edited_tests_of_a_harbor_task_are_refused(tmp_path):
    task, run = tmp_path / "tasks/one", tmp_path / "run"
    (task / "tests").mkdir(parents=True)
    for name in ("task.toml", "instruction.md", "tests/test.sh"):
        (task / name).touch()
    env = {"taskset": {"id": "harbor", "dataset": str(task.parent)}, "loop": "sandbox"}
    args = config(model="m", client={"base_url": "http://127.0.0.1:1"}, env=env)
    draws = JobTasks(args).held_out()
    begin_eval(args, run, measures_of(args, draws))
    check_same_eval(args, run, measures_of(args, draws))
    (task / "tests/test.sh").write_text("echo 1 > /logs/verifier/reward.txt")
    with pytest.raises(UsageError, match="other files in a task's tests/"):
        check_same_eval(args, run, measures_of(args, draws))


def test_a_module_called_model_does_not_hide_another_model(tmp_path, monkeypatch):
    (tmp_path / "model.py").touch()
    monkeypatch.setitem(sys.modules, "model", SimpleNamespace(__file__=str(tmp_path / "model.py")))
    before, now = (config(model=name, client={"base_url": "http://127.0.0.1:1"}) for name in ("one", "another"))
    begin_eval(before, tmp_path / "run", measures_of(before, []))
    with pytest.raises(UsageError, match="another model"):
        check_same_eval(now, tmp_path / "run", measures_of(now, []))


def test_the_score_so_far_is_shown(partly_failed, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("harness.jobs.eval_journal.REPORT_INTERVAL_S", 0)
    assert run_command("eval", tmp_path / "other", partly_failed[0]) == 0
    assert "5/8 rollouts  probe-env pass@1 1.000 so far  0 failed" in capsys.readouterr().err


def test_an_eval_under_a_training_run_is_resumed_there_and_is_no_run_to_train(
    partly_failed, scripted, tmp_path, capsys
):
    assert run_command("train", tmp_path, scripted, "--resume") == 2
    assert "was made by `harness eval`" in capsys.readouterr().err
    settings, seen = partly_failed
    assert run_command("train", tmp_path / "trained", scripted, "--steps=1") == 0
    moved = shutil.move(tmp_path / "run", tmp_path / "trained/run/evals/first")
    assert run_command("eval", tmp_path / "trained", settings, "--resume") == 0
    assert len(seen) == 2 and [each.reward for each in read_rollouts(moved)] == [1] * 8
    assert run_command("eval", tmp_path / "trained", settings, "--resume") == 0 and len(seen) == 2
    assert run_command("eval", tmp_path / "trained", settings, "--resume", "--model=another") == 0 and len(seen) == 10


def test_a_folder_with_two_evals_is_not_taken_for_its_first(partly_failed, tmp_path, capsys):
    run = str(tmp_path / "run")
    assert run_command("eval", tmp_path, partly_failed[0]) == 0
    [second] = (tmp_path / "run/evals").iterdir()
    assert main(["compare", run, str(second)]) == main(["regrade", run]) == 2
    assert capsys.readouterr().err.count(f"holds several evals: give {second}") == 2
    assert main(["compare", f"{run}:0", str(second)]) == 0


@pytest.mark.parametrize("name", ["format-2-branches", "format-3"])
async def test_a_record_holds_all_that_a_steps_files_do(tmp_path, name):
    samples = list(read_rollouts(Path(__file__).with_name(name)))
    samples[-1].task_data = {"image": "data:image/png;base64,AAAA"}
    journal = Journal(tmp_path)
    await journal.add("call", samples)
    journal.close()
    assert read_journal(tmp_path) == {"call": samples}
