"""`harness compare`, on evals that were really played, on made-up ones, and on those of earlier releases."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import Status
from harness.cli import main
from harness.rollout.passk import paired_interval
from harness.store import layout, parquet
from harness.store.folder import RunFolder
from tests.helpers.stored_evals import group, made_eval, made_fork
from tests.helpers.stored_runs import MadeRun, failed, rollout
from tests.helpers.support import HARNESS, chat_endpoint, probe, run_command

HERE = Path(__file__).parent


@pytest.fixture
def compare(capsys):
    def run(a, b, *flags, code=0):
        capsys.readouterr()
        assert main(["compare", *(str(getattr(side, "path", side)) for side in (a, b)), *flags]) == code
        return capsys.readouterr()[bool(code)]

    return run


def figures(text):
    """Has each figure's cells: A, B, the difference, its interval, won, lost, tied, and the verdict."""
    return {
        row[0]: row[1:] for row in map(re.compile(" {2,}").split, re.findall(r"^  ((?:pass@|reward).*)", text, re.M))
    }


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Plays a real eval of a model that solves the tasks in `solved`."""
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-key")
    known = []
    with chat_endpoint(lambda body: str(int(body["messages"][-1]["content"] in known))) as (url, _):

        def run(name, solved, prompts):
            known[:] = solved
            settings = {"model": name, "client": {"base_url": url}, "n_samples_per_prompt": 2, "rollout_workers": 0}
            assert run_command("eval", tmp_path / name, settings | {"env": probe(taskset={"prompts": prompts})}) == 0
            return tmp_path / name / "run"

        yield run


def test_two_real_evals_have_the_figures_that_eval_printed_though_their_tasks_moved(evaluate, compare, capsys):
    prompts = list("abcdefghijkl")
    a = evaluate("old", "ab", [*prompts, "a"])
    b = evaluate("new", "bcdefghijk", prompts[::-1])
    printed = re.findall(r"pass@1 +(\S+)", capsys.readouterr().out)
    text = compare(a, b, "--tasks", "2")
    interval = "{:+.3f} to {:+.3f}".format(*paired_interval([-1, 0, 0] + [1] * 9))
    assert figures(text)["pass@1"] == [*printed, "+0.667", interval, "9", "1", "2", "B is better"]
    assert figures(text)["reward"] == figures(text)["pass@2"] == figures(text)["pass@1"]
    assert "12 tasks paired" in text and "model: 'old' in A, 'new' in B" in text and "env.taskset.prompts" in text
    assert re.search(r"B lost 1:\n +\w{12}  pass@1 1.000 to 0.000  reward 1.000 to 0.000  a\n", text)
    assert text.count("0.000 to 1.000  reward") == 2 and "B won 9" in text
    assert figures(compare(b, a))["pass@1"][-1] == "B is worse"


def test_failures_seats_and_repeats_count_as_in_an_eval(tmp_path, compare):
    def tasks(good):
        seats = [rollout(r, agent=seat, episode=e) for e in (0, 1) for seat, r in (("x", 1.0), ("y", good), ("y", 1.0))]
        return [
            group("plain", [good, 0.25]),
            group("plain", [1, 1]),
            group("broken", [1, failed("engine")]),
            group("gave up", [failed("ungradable"), good]),
            group("seats", seats),
        ]

    runs = made_eval(tmp_path / "a", tasks(0.5)), made_eval(tmp_path / "b", tasks(1.0))
    text = compare(*runs)
    for name, logged in {"pass@1": "pass@1", "pass@2": "pass@2", "reward": "reward_mean"}.items():
        assert figures(text)[name][:2] == [f"{run.folder.metrics_of(0)[f'eval/custom/{logged}']:.3f}" for run in runs]
    assert "4 tasks paired" in text and "count as misses: 2 of 14 in A, and 2 of 14 in B" in text


def test_identical_results_are_noise_with_an_interval_and_rounding_wins_nothing(tmp_path, compare):
    a = made_eval(tmp_path / "a", {f"t{i}": [0.3, 0.3] for i in range(20)})
    b = made_eval(tmp_path / "b", {f"t{i}": [0.1 + 0.2] * 2 for i in range(20)})
    text = compare(a, b)
    assert figures(text)["pass@1"][2:] == ["+0.000", "-0.137 to +0.137", "0", "0", "20", "could be noise"]
    assert figures(text)["reward"][4:] == ["0", "0", "20", "could be noise"] and "differ" not in text
    assert "A and B are the same eval" in compare(a, a) and "same eval" not in text


@pytest.mark.parametrize("unit", [1e-6, 1000])
def test_the_verdict_on_a_reward_does_not_depend_on_its_unit(tmp_path, compare, unit):
    a = made_eval(tmp_path / "a", {f"t{i}": [unit * i] for i in range(20)})
    b = made_eval(tmp_path / "b", {f"t{i}": [unit * (i + 1 + i % 2)] for i in range(20)})
    cells = figures(compare(a, b))["reward"]
    assert float(cells[2]) == pytest.approx(1.5 * unit) and cells[-1] == "B is better"


def test_tasks_that_are_not_the_same_on_both_sides_are_left_out_and_counted(tmp_path, compare):
    skipped = rollout(None, status=Status.ABORTED, cause="skipped")
    a = [group(key, [0], task_data={"answer": 1}) for key in ("same", "mended", "skipped", "only a")]
    b = [group(key, [1], task_data={"answer": 1 + (key == "mended")}) for key in ("same", "mended", "b", "b too")]
    a, b = made_eval(tmp_path / "a", a), made_eval(tmp_path / "b", [*b, group("skipped", [skipped])])
    text = compare(a, b)
    assert "1 tasks paired" in text and figures(text)["pass@1"][4:7] == ["1", "0", "0"]
    for note in ("only A has them: 1 of its 4", "only B has them: 2 of its 5", "a side skipped them: 1 of"):
        assert note in text
    assert "same key but other data (answer): 1 of the shared tasks, such as mended" in text


def test_a_change_to_every_task_is_compared_and_one_that_cannot_be_seen_is_mentioned(tmp_path, compare):
    a, b = (
        made_eval(
            tmp_path / name, [group(k, [1], env="e", task_data={"hint": name}) for k in "xy"], env=probe(name="e")
        )
        for name in "ab"
    )
    text = compare(a, b)
    assert "2 tasks paired" in text and "Every task has the same key but other data (hint)" in text
    layout.Part(b.path, 0, "eval").tokens.unlink()
    assert "may have changed under its key" in compare(a, b) and "may have changed" not in text


def test_a_servers_flag_is_listed(tmp_path, compare):
    def served(name, **flags):
        return made_eval(tmp_path / name, [group("0", [1, 0])], engine={"type": "sglang", "args": flags})

    text = compare(served("a"), served("b", quantization="fp8"))
    assert "engine.args.quantization: not set in A, 'fp8' in B" in text


def test_it_ends_quietly_when_its_reader_does(tmp_path):
    made_eval(tmp_path / "a", [group("0", [0, 1])])
    command = [*HARNESS, "compare", tmp_path / "a", tmp_path / "a"]
    assert b"1 tasks paired" in subprocess.check_output(command)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_environments_are_apart_and_only_settings_that_bear_on_an_eval_are_listed(tmp_path, compare):
    def tasks(size, **rewards):
        return [group("0", [reward] * size, env=env) for env, reward in rewards.items()]

    a = made_eval(tmp_path / "a", tasks(2, up=0, down=1, mine=0), sampling={"temperature": 0.5, "max_tokens": 9})
    settings = {"trainer": {"lr": 1.0}, "eval": {"sampling": {"temperature": 0.5}}, "pass_threshold": 0.5}
    text = compare(a, made_eval(tmp_path / "b", tasks(4, down=0, up=0.5), **settings))
    head, up, down, _ = text.split("\n\n")
    assert "Only A has the environment mine" in head and list(figures(up)) == ["pass@1", "pass@2", "reward"]
    assert (figures(up)["pass@1"][2], figures(down)["pass@1"][2]) == ("+1.000", "-1.000")
    assert re.findall(r"    (\S+): (.*) in A, (.*) in B", up) == [
        ("pass_threshold", "1.0", "0.5"),
        ("sampling.max_tokens", "9", "4096"),
        ("eval.n_samples", "2", "4"),
    ]


@pytest.fixture
def trained(tmp_path):
    run = MadeRun(tmp_path / "run", n_samples_per_prompt=1)
    for step in (0, 30, 40):
        run.step(step, evaluated=[group("t", [step])])
    return run


def test_a_step_is_named_in_two_ways_and_a_fork_has_its_parents(trained, compare, tmp_path, monkeypatch):
    def rewards(a, b):
        return list(map(float, figures(compare(a, b))["reward"][:2]))

    assert rewards(f"{trained.path}:0", trained) == [0, 40]
    assert rewards(f"{trained.path}/checkpoints/step-30/", f"{trained.path}:40") == [30, 40]
    fork = made_fork(tmp_path / "fork:7", trained, 30, n_samples_per_prompt=1)
    assert "no eval of its own" in compare(trained, fork, code=2)
    fork.step(35, evaluated=[group("t", [35])])
    assert rewards(f"{fork.path}:30", fork) == [30, 35]
    assert "no eval of step 40" in compare(trained, f"{fork.path}:40", code=2)
    monkeypatch.chdir(trained.path)
    assert rewards("checkpoints/step-30", ".") == [30, 40]


def test_a_resume_with_other_settings_does_not_pass_unseen(trained, compare):
    resumed = MadeRun(trained.path.with_name("new"), n_samples_per_prompt=4, pass_threshold=35)
    shutil.copy(resumed.path / "config.toml", trained.path)
    text = compare(f"{trained.path}:30", trained)
    assert "pass@1" in figures(text) and "A logged a pass@1 of 1.000, under settings that have changed" in text


def test_what_cannot_be_compared_is_refused_with_the_way_on(trained, compare, tmp_path):
    assert "they are 0, 30, 40" in compare(f"{trained.path}:31", trained, code=2)
    assert "is not a run folder" in compare(trained, tmp_path / "none", code=2)
    assert "no task in common" in compare(trained, made_eval(tmp_path / "other", {"u": [1]}), code=2)
    begun = MadeRun(tmp_path / "begun", "eval")
    assert f"--resume --output-dir {begun.path}" in compare(trained, begun, code=2)
    job = RunFolder(begun.args, begun.path)
    assert "still running" in compare(trained, begun, code=2)
    job.close()
    bare = MadeRun(tmp_path / "bare")
    (bare.path / "checkpoints/step-5").mkdir(parents=True)
    assert f"harness eval RECIPE --model {bare.path}/checkpoints/step-5" in compare(trained, bare, code=2)
    (tokens := layout.Part(trained.path, 40, "eval").tokens).write_text("cut")
    assert f"{tokens} is damaged" in compare(trained, trained, code=2)


def test_a_tasks_text_cannot_steer_the_terminal(tmp_path, compare):
    text = compare(*(made_eval(tmp_path / str(r), {"東\x1b[2J\u202e": [r]}) for r in (0, 1)))
    assert text.count("東\\x1b[2J\\u202e") == 2 and "\x1b" not in text


def test_formats_1_and_2_compare_with_each_other_and_with_todays(evaluate, compare, tmp_path):
    text = compare(f"{HERE}/format-1:0", HERE / "format-1")
    assert figures(text)["pass@1"][:3] == ["0.250", "0.750", "+0.500"] and "Task 0" in text and "differ" not in text
    second = shutil.copytree(HERE / "format-2", tmp_path / "format-2")  # Its training step serves as an eval.
    for path in list(second.glob("rollouts/**/*.parquet")):
        path.rename(path.with_name(path.name.replace("train", "eval")))
    mean = sum(sample.reward for sample in parquet.read_summary(layout.Part(second, 1, "eval"))) / 4
    text = compare(HERE / "format-1", second)
    assert figures(text)["pass@1"][:2] == ["0.750", f"{mean:.3f}"]
    assert re.findall(r"    (\S+): .* in A", text) == [
        "sampling.max_tokens",
        "eval.n_tasks",
        "env.followups",
        "env.agent",
    ]
    today = evaluate("today", [], ["Task 0"])
    for old in (HERE / "format-1", second):
        text = compare(old, today)
        assert "1 tasks paired" in text and "other data" not in text and "sandbox" not in text and "Task 0" in text
