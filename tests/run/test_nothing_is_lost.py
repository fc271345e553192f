"""A resume sets aside what it replaces, goes on rightly after a change or refuses it, and names a damaged file."""

import asyncio
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from harness import read_rollouts
from harness.cli import main
from harness.errors import UsageError
from harness.store import files, layout
from harness.store.folder import RunFolder
from tests.helpers.folders import contents
from tests.helpers.support import config, metrics, probe, sample, task_source
from tests.helpers.training import saved, train


@pytest.fixture(scope="module")
def settings(tiny_model):
    return {
        "model": tiny_model,
        "env": probe({"reward": "parity"}, taskset={"size": 6}),
        "sampling": {"max_tokens": 4},
        "trainer": {"lr": 1e-2},
        "n_samples_per_prompt": 4,
        "rollout_workers": 0,
        "steps": 3,
        "checkpoint_interval": 1,
    }


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    """It has checkpoints of steps 2 and 3."""
    folder = tmp_path_factory.mktemp("finished")
    assert train(folder, settings) == 0
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path, capsys):
    capsys.readouterr()
    return shutil.copytree(finished, tmp_path / "run")


def test_a_run_whose_checkpoints_were_moved_away_is_left_as_it_is(settings, run, tmp_path, capsys):
    shutil.move(run / "checkpoints", tmp_path / "archive")
    before = contents(run)
    assert train(tmp_path, settings, "--resume") == 2
    assert f"its checkpoints are gone. Put the last back into {run}/checkpoints" in capsys.readouterr().err
    assert contents(run) == before


def test_the_steps_after_the_checkpoint_are_set_aside_as_a_run_that_opens(settings, run, finished, tmp_path):
    shutil.rmtree(run / "checkpoints/step-3")
    assert train(tmp_path, settings, "--resume", "--seed=1") == 0
    [aside] = (run / "replaced").iterdir()
    old = [each for each in read_rollouts(finished) if each.step == 3]
    assert list(read_rollouts(aside)) == old != [each for each in read_rollouts(run) if each.step == 3]
    assert metrics(aside) == metrics(finished)[2:] and metrics(run)[:2] == metrics(finished)[:2]
    assert layout.parent_of(aside) == layout.Parent(run.resolve(), 2) and layout.read_config(aside)["seed"] == 0
    assert [layout.read_config(run, step)["seed"] for step in (1, 2, 3)] == [0, 0, 1]
    assert train(tmp_path, settings, "--resume", "--seed=1", "--steps=4") == 0
    assert list((run / "replaced").iterdir()) == [aside]


def test_a_run_that_never_saved_begins_again_and_keeps_what_it_had(tmp_path):
    first = RunFolder(config(), tmp_path)
    first.begin(0)
    for step, mode in ((0, "eval"), (1, "train")):
        asyncio.run(first.write_rollouts(step, mode, [sample(step)]))
        first.write_metrics(step, {"a": step})
    first.begin(0)
    [aside] = (tmp_path / "replaced").iterdir()
    assert [each.reward for each in read_rollouts(aside)] == [0, 1] and len(metrics(aside)) == 2
    assert not list(read_rollouts(tmp_path)) and not metrics(tmp_path)


def test_an_earlier_checkpoint_as_the_model_is_refused_with_the_way_back(settings, run, tmp_path, capsys):
    assert train(tmp_path, settings, "--resume", "--steps=4", "--model", str(run / "checkpoints/step-2")) == 2
    said = capsys.readouterr().err
    assert "resume_from" in said and f"--resume-from {run}/checkpoints/step-2" in said


def test_a_script_whose_model_is_a_checkpoint_of_the_run_outlasts_rotation(settings, run, tmp_path):
    script = ("--resume", "--model", str(run / "checkpoints/step-3"), "--keep-checkpoints=1")
    assert train(tmp_path, settings, *script, "--steps=5") == 0
    assert train(tmp_path, settings, *script, "--steps=6") == 0
    assert saved(tmp_path) == ["step-3", "step-6"]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def empty(path):
    for each in path.iterdir():
        files.remove(each)


def with_nuls(path):
    first, _, third = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + b"\0" * 300 + third)


@pytest.mark.parametrize(
    ("name", "damage", "way_on"),
    [
        ("metrics.jsonl", with_nuls, "line 2 is no step's figures"),
        ("checkpoints/step-3", empty, "move step-3 out of its folder"),
        ("checkpoints/step-3/run_state.json", cut, "--resume-from"),
        ("checkpoints/step-3/trainer/state.json", cut, "--resume-from"),
        ("checkpoints/step-3/trainer/shard-00001-model-00001-of-00001.safetensors", cut, "--resume-from"),
        ("checkpoints/step-3/run_state.json", lambda path: path.write_text("{}"), "--resume-from"),
        ("config.toml", lambda path: path.write_text(""), "copy in"),
        ("tokenizer.json", cut, "copy in"),
        ("run.json", cut, "format_version"),
    ],
)
def test_a_resume_names_a_damaged_file_and_changes_nothing(settings, run, tmp_path, capsys, name, damage, way_on):
    damage(run / name)
    before = contents(run)
    assert train(tmp_path, settings, "--resume", "--steps=4") == 2
    said = capsys.readouterr().err
    assert str(run / name) in said and way_on in said and "Traceback" not in said
    assert contents(run) == before


def test_an_emptied_checkpoint_is_rebuilt_as_its_error_says(settings, run, tmp_path):
    empty(run / "checkpoints/step-3")
    assert train(tmp_path / "fork", settings, f"--resume-from={run}:3", "--steps=4") == 0


@pytest.mark.parametrize("folder", ["rollouts", "rollouts/tokens"])
def test_every_reader_names_a_cut_parquet_file(settings, run, tmp_path, capsys, folder):
    cut(path := run / folder / "step-000001-train.parquet")
    with pytest.raises(UsageError, match="move it away"):
        list(read_rollouts(run))
    assert main(["export", str(run)]) == 2
    assert train(tmp_path / "fork", settings, f"--resume-from={run}:1") == 2
    assert train(tmp_path / "replay", settings, f"--load-debug-rollout-data={run}") == 2
    said = capsys.readouterr().err
    assert said.count(f"{path} is damaged") == 3 and "Traceback" not in said
    path.unlink()
    assert main(["export", str(run)]) == 0


def draw(source, count):
    draws = [source.draw() for _ in range(count)]
    for each in draws:
        source.settle(each)
    return Counter(each.env for each in draws)


def mixed(first, second):
    return task_source(config(env=[probe(name="first", weight=first), probe(name="second", weight=second)]))


def test_new_weights_hold_from_the_resume_on_and_owe_nothing_to_the_past():
    draw(before := mixed(1, 1), 1000)
    (after := mixed(3, 1)).restore(json.loads(json.dumps(before.state())))
    assert draw(after, 8) == {"first": 6, "second": 2}
    (again := mixed(3, 1)).restore(after.state())
    assert again.state() == after.state() and draw(again, 40) == {"first": 30, "second": 10}


@pytest.mark.parametrize("has_digests", [True, False], ids=["format 3", "format 2"])
def test_a_sampler_starts_anew_on_a_taskset_that_shrank(has_digests, caplog):
    def source(size):
        return task_source(config(env=probe(taskset={"size": size}), task_sampler_path="harness.samplers.ByDifficulty"))

    before = source(12)
    assert max(before.draw().picked for _ in range(8)) >= 3
    state = before.state()
    if not has_digests:
        del state["digests"]
    (after := source(3)).restore(state)
    assert sorted(after.draw().picked for _ in range(3)) == [0, 1, 2] and "starts anew" in caplog.text


def test_a_sampler_does_not_apply_what_it_learned_to_other_tasks_in_the_same_places():
    def source(prompt):
        return task_source(
            config(env=probe(taskset={"prompt": prompt}), task_sampler_path="harness.samplers.ByDifficulty")
        )

    draw(before := source("Old"), 2)
    for prompt, is_kept in (("Old", True), ("New", False)):
        (after := source(prompt)).restore(before.state())
        assert (after.state()["sampler"] == before.state()["sampler"]) == is_kept


async def test_a_late_step_touches_as_many_files_and_lines_as_an_early_one(tmp_path, monkeypatch):
    folder = RunFolder(config(keep_token_steps=3), tmp_path)
    folder.begin(0)
    touched = Counter()

    def counting(function):
        def counted(*args, **kwargs):
            touched[step] += 1
            return function(*args, **kwargs)

        return counted

    for owner, name in ((Path, "unlink"), (Path, "glob"), (json, "loads")):
        monkeypatch.setattr(owner, name, counting(getattr(owner, name)))
    for step in range(1, 41):
        await folder.write_rollouts(step, "train", [sample(1)])
        folder.write_position(step, {})
        folder.write_metrics(step, {"a": 1})
        await folder.write_rollouts(step - 1, "eval", [sample(1)])
        folder.add_eval_metrics(step - 1, {"eval/b": step - 1})
    assert touched[40] == touched[10]
    assert {path.stem[:11] for path in tmp_path.glob("rollouts/*/*")} == {f"step-0000{n}" for n in (38, 39, 40)}
    assert [(line["step"], line.get("eval/b")) for line in metrics(tmp_path)] == [
        *zip(range(40), range(40), strict=True),
        (40, None),
    ]


def peaks_at_step_3(args, request):
    rewards = (
        [1.0, float(request.step == 3), 0.0, 0.0]
        if request.mode == "eval"
        else [1.0, 0.0, 0.0, float(request.step == 2)]
    )
    return [[sample(reward, seed) for seed, reward in enumerate(rewards)]]


@pytest.mark.parametrize(("metric", "interval", "best"), [("eval/custom/pass@1", 0, 3), ("rollout/reward_mean", 1, 2)])
def test_the_best_checkpoint_stays_through_rotation_and_a_resume(
    settings, tmp_path, hook, capsys, metric, interval, best
):
    settings = settings | {"env": [], "rollout_function_path": hook(peaks_at_step_3), "keep_best": metric}
    settings |= {"eval": {"n_tasks": 1, "interval": 1}, "checkpoint_interval": interval, "keep_checkpoints": 1}
    settings["trainer"] = {"max_logprob_gap": 100}
    assert train(tmp_path, settings, "--steps=4") == 0
    assert train(tmp_path, settings, "--steps=6", "--resume") == 0
    assert saved(tmp_path) == [f"step-{best}", "step-6"]
    assert f"best checkpoint: step {best}" in capsys.readouterr().out
    assert train(tmp_path, settings, "--steps=7", "--resume", f"--keep-best={metric}s") == 2
    assert saved(tmp_path) == [f"step-{best}", "step-7"]


def test_a_keep_best_that_names_no_metric_ends_the_run_at_once(settings, tmp_path, capsys):
    assert train(tmp_path, settings, "--keep-best=eval/probe-env/pass@1") == 2
    assert "this run has no evals" in capsys.readouterr().err
    assert train(tmp_path, settings, "--keep-best=rollout/reward_maen") == 2
    assert "the nearest are rollout/reward_mean" in capsys.readouterr().err and saved(tmp_path) == ["step-1"]
