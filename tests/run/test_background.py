"""Evals and checkpoints run beside the training. An eval sees one version, and a checkpoint is whole or absent."""

import contextlib
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from harness import load_config, open_job, read_rollouts
from harness.engines.sglang import fleet
from harness.store import folder as run_folder
from tests.helpers.engines import Server
from tests.helpers.support import metrics, wait_until, weights
from tests.helpers.training import assert_resumes_as_unbroken, curve, saved, train

pytestmark = pytest.mark.slow

HELD_OUT = {"taskset": {"salt": "held out", "prompt_bytes": [300]}, "turns": (4, 4), "wait_s": 0.4}


def is_an_evals(request):
    return len(request["input_ids"]) > 300


@contextlib.contextmanager
def evaluating(scripted, servers, **settings):
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Server(scripted["model"], lambda _, seed: str(seed))) for _ in range(servers)]
        settings |= {"env": {"taskset": {"id": "waiting-env"}}, "engine": {"urls": [each.url for each in started]}}
        settings |= {"eval": {"interval": 3, "n_tasks": 2, "envs": [HELD_OUT]}, "steps": 7, "checkpoint_interval": 0}
        yield scripted | settings, started


def versions_by_step(run, mode):
    found = {}
    for sample in read_rollouts(run):
        if (sample.fate == "evaluated") == (mode == "eval"):
            trained = (v for each in sample.branches for v, m in zip(each.versions, each.loss_mask, strict=True) if m)
            found.setdefault(sample.step, set()).update(trained)
    return found


def evaluated(folder):
    return [line["step"] for line in metrics(folder / "run") if "time/eval" in line]


@pytest.mark.parametrize(
    ("servers", "staleness", "workers"),
    [(1, 0, 1), (2, 2, 1), *(pytest.param(*rarer, marks=pytest.mark.long) for rarer in [(1, 2, 0), (2, 0, 0)])],
)
def test_an_eval_sees_one_version_while_training_goes_on(scripted, tmp_path, servers, staleness, workers):
    with evaluating(scripted, servers, max_staleness=staleness, rollout_workers=workers) as (settings, started):
        if servers > 1 and not staleness:  # Two whole steps must fit into the eval, on a busy machine too.
            settings["eval"]["envs"] = [HELD_OUT | {"wait_s": 2}]
        arrivals = []
        for server in started:
            server._fault = lambda request, server=server: arrivals.append((is_an_evals(request), server._label))
        assert train(tmp_path, settings) == 0
    assert versions_by_step(tmp_path / "run", "eval") == {step: {step} for step in (0, 3, 6, 7)}
    assert evaluated(tmp_path) == [0, 3, 6, 7] and curve(tmp_path, "step") == list(range(8))
    indexes = [sample.index for sample in read_rollouts(tmp_path / "run")]
    assert len(set(indexes)) == len(indexes)
    arrivals = [(is_eval, int(label.rpartition("/")[2])) for is_eval, label in arrivals]
    of_step_3 = [at for at, arrival in enumerate(arrivals) if arrival == (True, 3)]
    beside = {version for is_eval, version in arrivals[of_step_3[0] : of_step_3[-1]] if not is_eval}
    assert max(beside) > 3 if servers > 1 else beside == {3}
    assert saved(tmp_path)[-1] == "step-7" and len(saved(tmp_path)) <= 2


@pytest.mark.long
def test_an_eval_with_its_own_server_leaves_places_for_training(scripted, tmp_path):
    with evaluating(scripted, 2, max_in_flight=16, rollout_workers=0) as (settings, started):
        settings["eval"] |= {"n_tasks": 6, "envs": [HELD_OUT | {"turns": (2, 2), "wait_s": 1}]}
        arrivals = []
        for server in started:
            server._fault = lambda request, server=server: arrivals.append((is_an_evals(request), server._label[-2:]))
        assert train(tmp_path, settings | {"steps": 6}) == 0
    before_step_6 = arrivals[: arrivals.index((False, "/5"))]
    assert before_step_6.count((True, "/3")) < arrivals.count((True, "/3")) / 2
    assert versions_by_step(tmp_path / "run", "eval") == {step: {step} for step in (0, 3, 6)}


@pytest.mark.long
def test_a_real_server_keeps_its_version_through_broadcasts_and_then_rejoins(tiny_model, tmp_path, no_warnings):
    settings = {"model": tiny_model, "device": "cpu", "env": {"taskset": {"id": "waiting-env"}}, "steps": 7}
    settings |= {"engine": {"type": "sglang", "servers": 2, "weight_transfer": "broadcast"}, "max_staleness": 1}
    settings |= {"eval": {"interval": 3, "n_tasks": 1, "envs": [HELD_OUT | {"wait_s": 3}]}}
    assert train(tmp_path, settings | {"sampling": {"max_tokens": 4}, "trainer": {"lr": 1e-3}}) == 0
    assert versions_by_step(tmp_path / "run", "eval") == {step: {step} for step in (0, 3, 6, 7)}
    lines = metrics(tmp_path / "run")
    assert "time/eval_wait" not in lines[4] and max(line["train/logprob_gap"] for line in lines[1:]) < 1e-4


@pytest.mark.long
def test_training_is_the_same_beside_an_eval_as_after_it(scripted, tmp_path, monkeypatch):
    with evaluating(scripted, 2) as (settings, _):
        assert train(tmp_path / "beside", settings) == 0
        monkeypatch.setattr("harness.jobs.job.Job._evaluates_in_the_background", False)
        assert train(tmp_path / "after", settings) == 0
    runs = [tmp_path / name / "run" for name in ("beside", "after")]
    assert list(read_rollouts(runs[0])) == list(read_rollouts(runs[1]))
    torch.testing.assert_close(*(weights(run / "checkpoints/step-7") for run in runs), atol=0, rtol=0)


def lose_at_step_3(server):
    def restart(request):
        if is_an_evals(request) and server._label.endswith("/3"):
            server._label, server._fault = "default", None

    server._fault = restart


def test_an_eval_that_loses_its_server_is_not_logged_and_a_resume_makes_it_up(scripted, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fleet, "HEALTH_INTERVAL_S", 0.05)
    with evaluating(scripted, 2, keep_checkpoints=1) as (settings, (_, reserved)):
        lose_at_step_3(reserved)
        assert train(tmp_path, settings) == 0
        assert evaluated(tmp_path) == [0, 6, 7] and saved(tmp_path) == ["step-3", "step-7"]
        assert "the eval of step 3 lost its server" in caplog.text
        assert train(tmp_path, settings, "--resume") == 0
    assert evaluated(tmp_path) == [0, 3, 6, 7] and saved(tmp_path) == ["step-7"]
    assert versions_by_step(tmp_path / "run", "eval") == {step: {step} for step in (0, 3, 6, 7)}


@pytest.mark.long
def test_a_server_that_is_lost_during_an_update_is_noticed(scripted, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fleet, "HEALTH_INTERVAL_S", 60)  # No check comes before the eval's end.
    with evaluating(scripted, 2, keep_checkpoints=1, max_replacement_groups=0) as (settings, (_, reserved)):
        lose_at_step_3(reserved)
        assert train(tmp_path, settings) == 0
        assert evaluated(tmp_path) == [0, 6, 7] and "the eval of step 3 lost its server" in caplog.text
        reserved._fault = None
        shutil.copytree(tmp_path / "run", tmp_path / "without/run")
        assert train(tmp_path, settings, "--resume", "--eval.n_tasks", "6") == 0
        assert train(tmp_path / "without", settings, "--resume", "--eval.interval", "0") == 0
    samples = list(read_rollouts(tmp_path / "run"))
    assert sum(sample.step == 3 and sample.fate == "evaluated" for sample in samples) == 6 * 8
    assert len({sample.index for sample in samples}) == len(samples) == 8 * len({each.group_index for each in samples})
    assert saved(tmp_path / "without") == ["step-7"]


@pytest.mark.parametrize(
    "eval_wait_s", [0.0, pytest.param(3.0, marks=pytest.mark.long)], ids=["after the eval", "during it"]
)
def test_the_evals_server_takes_over_when_training_loses_its_own(scripted, tmp_path, monkeypatch, eval_wait_s):
    def end_at_version_4(request):
        if training._label.endswith("/4"):
            threading.Thread(target=training.__exit__).start()
            training._fault = lambda request: "hang"
            return "hang"

    monkeypatch.setattr(fleet, "HEALTH_INTERVAL_S", 0.2)
    with evaluating(scripted, 2) as (settings, (training, _)):
        training._fault = end_at_version_4
        settings["eval"] |= {"envs": [HELD_OUT | {"wait_s": eval_wait_s, "turns": (2, 2)}]}
        assert train(tmp_path, settings | {"steps": 5}) == 0
    assert curve(tmp_path, "rollout/failed_rate")[1:] == [0] * 5


@pytest.mark.long
def test_an_eval_that_outlasts_its_interval_gets_more_servers(scripted, tmp_path):
    with evaluating(scripted, 4) as (settings, started):
        served = []
        for server in started:
            server._fault = lambda request, own=server: is_an_evals(request) and served.append((own._label[-2:], own))
        assert train(tmp_path, settings | {"eval": settings["eval"] | {"interval": 1}, "steps": 3}) == 0
    assert [len({server for label, server in served if label == f"/{step}"}) for step in (1, 2)] == [1, 2]


@pytest.mark.long
def test_a_loss_that_draws_random_numbers_has_no_eval_beside_it(scripted, tmp_path, hook):
    def loss(args, tokens):
        asked = len(server.requests)
        time.sleep(0.5)
        beside.append(len(server.requests) - asked)
        return -tokens.logprobs * np.random.rand()

    beside = []
    with evaluating(scripted, 1, rollout_workers=0, custom_loss_function_path=hook(loss)) as (settings, [server]):
        assert train(tmp_path, settings | {"steps": 1}) == 0
    assert set(beside) == {0}


async def test_an_update_that_is_published_late_waits_for_the_eval(scripted, tmp_path):
    with evaluating(scripted, 1, output_dir=tmp_path) as (settings, _):
        async with open_job(load_config(settings | {"steps": 4})) as job:
            async for batch in job.batches():
                await job.record(batch, await job.learner.step(batch))
                await job.engine.publish(job.learner)
    assert versions_by_step(tmp_path, "eval")[3] == {2}


def test_a_checkpoint_holds_its_own_step_though_it_is_written_after_the_next(scripted, tmp_path, monkeypatch):
    from harness.trainer.rank import Rank

    def late(rank, folder):
        if folder.name.endswith("step-1"):
            wait_until(lambda: len(metrics(tmp_path / "late/run")) == 2)
        save_staged(rank, folder)

    settings = scripted | {"checkpoint_interval": 1, "keep_checkpoints": 3}
    save_staged = Rank.save_staged
    monkeypatch.setattr(Rank, "save_staged", late)
    assert train(tmp_path / "late", settings) == 0
    monkeypatch.setattr("harness.trainer.checkpoint.available_memory", lambda: 0)  # So it is written at once.
    assert train(tmp_path / "at-once", settings) == 0
    runs = [tmp_path / name / "run/checkpoints" for name in ("late", "at-once")]
    tensors = [{path.relative_to(run): load_file(path) for path in run.rglob("*.safetensors")} for run in runs]
    torch.testing.assert_close(*tensors, atol=0, rtol=0)
    texts = [{path.relative_to(run): path.read_text() for path in run.rglob("*.json")} for run in runs]
    assert texts[0] == texts[1] and len(saved(tmp_path / "late")) == 3


def test_the_first_eval_of_a_run_that_begins_again_leaves_none_of_its_old_figures(scripted, tmp_path, monkeypatch):
    settings = scripted | {"eval": {"n_tasks": 1, "envs": [{}]}, "steps": 1}
    with monkeypatch.context() as no_checkpoints:
        no_checkpoints.setattr(run_folder, "commit", None)
        assert train(tmp_path, settings) == 1
    assert "eval/probe-env/pass@8" in metrics(tmp_path / "run")[0]
    assert train(tmp_path, settings | {"n_samples_per_prompt": 2}, "--resume") == 0
    assert [name[-6:] for name in metrics(tmp_path / "run")[0] if "pass@" in name] == ["pass@1", "pass@2"]


def test_a_checkpoint_that_fails_ends_the_run_with_its_last_step_saved(scripted, tmp_path, monkeypatch, capsys):
    commit, has_failed = run_folder.commit, threading.Event()

    def failing_once(partial, path):
        if not has_failed.is_set():
            has_failed.set()
            raise OSError(28, "No space left on device")
        commit(partial, path)

    monkeypatch.setattr(run_folder, "commit", failing_once)
    settings = scripted | {"checkpoint_interval": 1}
    assert train(tmp_path, settings) == 1 and "No space left" in capsys.readouterr().err
    assert saved(tmp_path) == ["step-2"]
    assert_resumes_as_unbroken(tmp_path, settings)
