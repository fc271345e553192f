import asyncio
import errno
import json
import math
import os
import re
import socket
from collections import Counter
from pathlib import Path

import pytest
import torch
from plain_rollouts import sampled

from harness import Branch, RolloutState, read_rollouts
from harness.engines.sglang.engine import SGLangEngine
from harness.errors import EngineError, UsageError
from harness.jobs.health import Health, gap_limit
from harness.models.files import model_folder
from harness.state import FATES
from harness.store import files
from harness.store.folder import RunFolder
from tests.helpers.support import ADMIN_KEY, config, metrics, probe, sample, weights
from tests.helpers.training import saved, train


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_run_leaves_a_whole_folder(scripted, tmp_path, capsys, staleness):
    settings = scripted | {
        "steps": 5,
        "eval": {"interval": 2, "n_tasks": 2, "envs": [{"select": {"skip": 10}}]},
    }
    assert (
        train(tmp_path, settings | {"checkpoint_interval": 2, "max_staleness": staleness, "keep_token_steps": 2}) == 0
    )
    run = tmp_path / "run"
    lines, samples = metrics(run), list(read_rollouts(run))
    assert [(line["step"], "eval/probe-env/pass@8" in line) for line in lines] == list(
        enumerate([True, False, True, False, True, True])
    )
    assert max(line["rollout/staleness_max"] for line in lines[1:]) == staleness
    assert [s.index for s in samples] == list(range((5 + 4) * 16))
    for line in lines[1:]:
        stored = Counter(s.fate for s in samples if s.step == line["step"] and s.fate != "evaluated")
        assert {fate: line[f"fate/{fate}"] for fate in FATES if line[f"fate/{fate}"]} == stored and stored.total() == 16
    assert {s.step for s in samples if s.branches} == {4, 5} and all(s.reward is not None for s in samples)
    assert {v for s in samples if s.step == 4 and s.fate == "evaluated" for v in s.branches[0].versions} == {4}
    assert saved(tmp_path) == ["step-4", "step-5"]
    assert json.loads((run / "run.json").read_text())["format_version"] == 3
    assert not any(ADMIN_KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    said = capsys.readouterr().out
    first, last = (line["eval/probe-env/pass@1"] for line in (lines[0], lines[-1]))
    said, advised = re.subn(r"The trainer waited for .*\n(  .*\n)+", "", said)
    assert advised == 1 and "step 5/5  reward" in said
    assert said.endswith(
        f"\nDone: 5 of 5 steps changed the model.\n"
        f"  eval/probe-env/pass@1  {first:.3f} at step 0 -> {last:.3f} at step 5\n"
        f"Next:\n  harness view {run}\n  harness eval {tmp_path}/recipe.toml --model {run}/checkpoints/step-5\n"
    )


def test_steps_in_which_all_pass_are_no_warning_and_the_end_says_what_came_of_them(scripted, tmp_path, capsys):
    assert train(tmp_path, scripted | {"env": probe({"reward": "constant"}), "steps": 6}) == 0
    said = capsys.readouterr()
    assert "tied" not in said.err and said.out.count("skipped: all passed") == 6
    assert "0 of 6 steps changed the model. In 6, every rollout passed." in said.out and "--model" not in said.out


def test_a_step_that_fails_whole_is_skipped_and_three_end_the_run(scripted, tmp_path, capsys):
    env = probe({"reward": "raises"}, agent={"harness": {"id": "chat"}})
    settings = scripted | {"env": env, "max_replacement_groups": 1}
    assert train(tmp_path / "a", settings | {"steps": 1}) == 0
    assert capsys.readouterr().err.count("warning") == 1
    assert metrics(tmp_path / "a/run")[0]["train/skipped"] == 1
    torch.testing.assert_close(
        weights(tmp_path / "a/run/checkpoints/step-1"), weights(scripted["model"]), atol=0, rtol=0
    )
    assert train(tmp_path / "b", settings | {"steps": 9}) == 1
    assert "most were grader: " in capsys.readouterr().err.splitlines()[-1]
    assert len(metrics(tmp_path / "b/run")) == 3


def test_a_solved_task_is_no_error(scripted, tmp_path, capsys):
    settings = {
        "env": probe({"reward": "constant"}),
        "dynamic_sampling_filter_path": "harness.filters.reward_varies",
        "steps": 4,
    }
    assert train(tmp_path, scripted | settings) == 0
    assert [line["train/skipped"] for line in metrics(tmp_path / "run")] == [1] * 4
    assert capsys.readouterr().err.count("nothing to train on") == 4


def test_a_gradient_that_is_not_finite_publishes_nothing(scripted, tmp_path, hook, capsys):
    versions = []

    def rollout(args, request):
        versions.append(request.engine.version)
        return [[sample(1), sample(0)]]

    def advantages(args, groups):
        for each in groups[0]:
            each.advantage = 1.0 if each.step in (1, 3) else -3e38

    hooks = {"rollout_function_path": hook(rollout), "custom_reward_post_process_path": hook(advantages)}
    assert train(tmp_path, scripted | hooks | {"rollout_batch_size": 1, "steps": 9}) == 1
    assert versions == [0, 1, 1, 2, 2, 2]
    assert [line["train/skipped"] for line in metrics(tmp_path / "run")] == [0, 1, 0, 1, 1, 1]
    assert "not finite in 3 steps in a row" in capsys.readouterr().err


def test_wrong_logprobs_are_told_from_the_first_step(scripted, tmp_path, hook, capsys):
    def rollout(args, request):
        logprobs = enumerate([-0.1, -0.1, math.nan])
        return [[RolloutState(reward=i, branches=[Branch([1, 2], [0, 1], [math.nan, p])]) for i, p in logprobs]]

    assert train(tmp_path, scripted | {"rollout_function_path": hook(rollout), "steps": 1}) == 0
    assert "train/logprob_gap is" in capsys.readouterr().err
    assert [s.cause for s in read_rollouts(tmp_path / "run")][:3] == [None, None, "non_finite_logprob"]


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_gap_of_5_trains_nothing_saves_nothing_and_ends_the_run(scripted, tmp_path, capsys, staleness):
    assert train(tmp_path, scripted | {"trainer": {}, "steps": 9, "max_staleness": staleness}) == 1
    lines, said = metrics(tmp_path / "run"), capsys.readouterr().err
    assert [(round(line["train/logprob_gap"]), line["train/updates"]) for line in lines] == [(5, 0)] * 3
    assert "3 steps in a row were skipped" in said and "trainer.max_logprob_gap = 0.5" in said.splitlines()[-1]
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_only_wrong_steps_in_a_row_end_the_run_and_what_was_trained_is_kept(tiny_model, tmp_path, hook):
    async def rollout(args, request):
        [group] = await sampled(args, request)
        for each in group if request.step not in (1, 4) else ():
            each.branches[0].logprobs[-1] -= 20
        return [group]

    settings = {"model": tiny_model, "device": "cpu", "sampling": {"max_tokens": 4}, "steps": 9}
    assert train(tmp_path, settings | {"rollout_function_path": hook(rollout)}) == 1
    assert [line["train/updates"] for line in metrics(tmp_path / "run")] == [1, 0, 0, 1, 0, 0, 0]
    assert saved(tmp_path) == ["step-7"]


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ({"branches": [Branch([1, 10**6], [0, 1], [0, -1])]}, "outside the model's vocabulary"),
        ({"branches": [Branch([1, 2], [0, 1], [0, -1])], "metadata": {"sampling_temperature": 0}}, "above 0"),
    ],
)
def test_samples_that_cannot_be_trained_are_named(scripted, tmp_path, hook, capsys, made, message):
    def rollout(args, request):
        return [[sample(1), RolloutState(reward=0, **made)]]

    assert train(tmp_path, scripted | {"rollout_function_path": hook(rollout)}) == 1
    assert message in capsys.readouterr().err


def test_an_engine_error_in_a_task_group_fails_only_its_task(scripted, tmp_path, hook):
    async def rollout(args, request):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(request.engine.generate([]))

    assert train(tmp_path, scripted | {"rollout_function_path": hook(rollout), "steps": 1}) == 0
    assert {s.cause for s in read_rollouts(tmp_path / "run")} == {"engine"}


def test_a_failed_update_of_the_engine_keeps_what_was_trained(scripted, tmp_path, monkeypatch):
    publish = SGLangEngine.publish

    async def refuse_the_second(self, weights):
        if weights.version == 2:
            raise EngineError("refused")
        await publish(self, weights)

    monkeypatch.setattr(SGLangEngine, "publish", refuse_the_second)
    assert train(tmp_path, scripted | {"steps": 3}) == 1
    assert saved(tmp_path) == ["step-2"]
    monkeypatch.setattr(SGLangEngine, "publish", publish)
    assert train(tmp_path, scripted | {"steps": 3}, "--resume") == 0
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2, 3]


def test_an_adapter_resumes_only_at_its_own_scale(scripted, tmp_path, capsys):
    assert train(tmp_path, scripted, "--trainer.lora.rank", "2", "--steps", "1") == 0
    assert train(tmp_path, scripted, "--trainer.lora.rank", "2", "--trainer.lora.alpha", "1", "--resume") == 2
    assert "other trainer.lora settings" in capsys.readouterr().err


def test_a_used_folder_is_refused_and_resume_goes_on(scripted, tmp_path, capsys):
    assert train(tmp_path / "whole", scripted, "--resume") == 0
    assert train(tmp_path / "parts", scripted, "--steps", "1") == 0
    assert train(tmp_path / "parts", scripted) == 2
    assert "--resume" in capsys.readouterr().err
    assert train(tmp_path / "parts", scripted, "--resume") == 0
    assert list(read_rollouts(tmp_path / "parts/run")) == list(read_rollouts(tmp_path / "whole/run"))
    torch.testing.assert_close(
        *(weights(tmp_path / name / "run/checkpoints/step-3") for name in ("whole", "parts")),
        atol=1e-6,
        rtol=0,
    )


def test_two_runs_cannot_share_a_folder(scripted, tmp_path, capsys):
    holder = RunFolder(config(), tmp_path / "run")
    assert train(tmp_path, scripted, "--resume") == 2
    assert "another run is using" in capsys.readouterr().err
    holder.close()


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(scripted, tmp_path, monkeypatch, capsys):
    def sync(path):
        if re.search(r"\.partial-step-[23]", str(path)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    with monkeypatch.context() as patch:
        patch.setattr(files, "_sync", sync)
        assert train(tmp_path, scripted | {"checkpoint_interval": 1, "keep_checkpoints": 1}) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert saved(tmp_path) == ["step-1"]
    assert train(tmp_path, scripted, "--resume") == 0
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2, 3]


def test_checkpoints_by_minutes(scripted, tmp_path):
    assert (
        train(tmp_path, scripted | {"checkpoint_interval": 0, "checkpoint_minutes": 1e-6, "keep_checkpoints": 9}) == 0
    )
    assert saved(tmp_path) == ["step-1", "step-2", "step-3"]


def test_a_replay_trains_the_same_with_no_engine_and_no_filter(scripted, tmp_path, hook):
    calls = []

    def flag_first(args, groups):
        calls.append(1)
        groups[0][0].remove_sample = True

    settings = scripted | {"rollout_sample_filter_path": hook(flag_first)}
    assert train(tmp_path / "a", settings, "--sampling.temperature", "0.7") == 0
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings["engine"] = {"urls": [f"http://127.0.0.1:{closed.getsockname()[1]}"]}
        assert (
            train(tmp_path / "b", settings, "--load-debug-rollout-data", str(tmp_path / "a/run"), "--steps", "9") == 0
        )
    assert len(calls) == 3
    torch.testing.assert_close(*(weights(tmp_path / name / "run/checkpoints/step-3") for name in "ab"), atol=0, rtol=0)


@pytest.mark.slow
def test_the_embedded_engine_overlaps_with_training_and_stays_exact(tiny_model, tmp_path):
    settings = {
        "model": tiny_model,
        "rollout_function_path": "plain_rollouts.sampled",
        "sampling": {"max_tokens": 60, "temperature": 0.8},
    }
    assert train(tmp_path, settings | {"steps": 6, "max_staleness": 1, "trainer": {"lr": 1e-2}, "device": "cpu"}) == 0
    lines = metrics(tmp_path / "run")
    assert max(line["rollout/staleness_max"] for line in lines) == 1
    assert max(line["train/logprob_gap"] for line in lines if "train/logprob_gap" in line) < 1e-4


@pytest.mark.slow
def test_trackers_get_the_names_in_metrics_jsonl(scripted, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from wandb.proto.wandb_internal_pb2 import Record

    assert train(tmp_path, scripted | {"tensorboard": True, "wandb": {"project": "test", "offline": True}}) == 0
    expected = [line["rollout/pass@1"] for line in metrics(tmp_path / "run")]
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("rollout/pass@1")
    assert [(event.step, event.value) for event in events] == list(enumerate(expected, 1))
    [log] = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    items = [item for data in leveldb_records(log) for item in Record.FromString(data).history.item]
    assert [
        json.loads(i.value_json) for i in items if (i.key or ".".join(i.nested_key)) == "rollout/pass@1"
    ] == expected


def leveldb_records(path):
    """W&B's log: a 7-byte header, then blocks of 32 KiB that hold whole or split records."""
    raw, at, record = Path(path).read_bytes(), 7, b""
    while (at := at + (-at % 2**15 if -at % 2**15 < 7 else 0)) < len(raw):
        size, kind = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        record, at = record + raw[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield record
            record = b""


def test_a_trackers_failure_never_stops_training(scripted, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").write_text("a file in the folder's place")
    assert train(tmp_path, scripted | {"tensorboard": True}) == 0
    assert "tensorboard failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("train/logprob_gap", 1e-6, 0.02),
        ("rollout/failed_rate", 0, 0.5),
        ("rollout/truncated_rate", 0.1, 0.8),
    ],
)
def test_a_rising_figure_is_warned_of_by_name(name, low, high):
    health = Health()
    assert [w for _ in range(9) for w in health.warnings({name: low})] == []
    warnings = [w for _ in range(30) for w in health.warnings({name: high})]
    assert 1 <= len(warnings) <= 2 and warnings[0].startswith(name)


@pytest.mark.parametrize(("gap", "is_fault"), [(0.05, False), (0.06, False), (0.1, True), (0.3, True)])
def test_the_rounding_of_bfloat16_raises_no_alarm_as_it_grows(gap, is_fault):
    health = Health(gap_limit("bfloat16", "bfloat16"))
    warnings = [w for value in [0.005] * 5 + [gap] * 20 for w in health.warnings({"train/logprob_gap": value})]
    assert bool(warnings) == is_fault


def test_many_tied_steps_are_warned_of_once():
    health = Health()
    assert [w[:9] for _ in range(20) for w in health.warnings({"fate/tied": 16, "fate/trained": 0})] == ["fate/tied"]


def test_the_eval_that_is_suggested_keeps_the_runs_flags(scripted, tmp_path, capsys):
    kept = "--env.select.skip 3 --sampling.max-tokens=9"
    assert train(tmp_path, scripted, *f"--steps 1 {kept} --trainer.lr 0.001 --resume".split()) == 0
    assert capsys.readouterr().out.endswith(f"recipe.toml {kept} --model {tmp_path}/run/checkpoints/step-1\n")
    with pytest.raises(UsageError, match=r"step-10; that run has step-1$"):
        model_folder(f"{tmp_path}/run/checkpoints/step-10")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--stepz 1", "unknown key stepz"),
        ("--model /no/such/folder", "neither a folder nor found on the hub"),
        ("--env.taskset.id nothing-here", "nothing_here"),
        ("--rollout-sample-filter-path nowhere.fn", "rollout_sample_filter_path"),
        ("--load-debug-rollout-data /no/such/run", "not a run folder"),
        ("--output-dir /dev/null/run", "cannot write"),
        ("--sampling.temperature 0", "temperature"),
        ("--engine.urls CLOSED", "engine.urls: http://127.0.0.1"),
        ("--engine.urls [] --engine.type sglang --engine.python /no/python", "engine.python"),
    ],
)
def test_bad_input_is_a_line_or_two_and_loads_no_model(scripted, tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.setattr("harness.trainer.trainer.load_model", None)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert (
            train(
                tmp_path,
                scripted,
                "--env.agent.harness.id=chat",
                *words.replace("CLOSED", f"http://127.0.0.1:{closed.getsockname()[1]}").split(),
            )
            == 2
        )
    said = capsys.readouterr().err.splitlines()
    assert len(said) <= 2 and message in said[-1]
