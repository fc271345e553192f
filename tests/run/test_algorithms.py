"""Schedules, sampling settings, curves and the check on stale batches, in whole runs."""

import tomllib
from pathlib import Path

import plain_rollouts
import pytest
import torch

from harness import read_rollouts
from harness.engines.embedded.engine import EmbeddedEngine
from harness.testing import ScriptedServer
from tests.helpers.support import ANY_GAP, probe, weights
from tests.helpers.training import curve, train


@pytest.fixture
def embedded(tiny_model):
    env = probe({"reward": "parity"}, followups=["Again."])
    return {"model": tiny_model, "device": "cpu", "env": env, "sampling": {"max_tokens": 6}, "steps": 2}


def test_the_schedule_is_followed_across_a_resume(scripted, tmp_path, hook):
    stops = [4]

    def stop_once(args, groups):
        if groups[0][0].step in stops:
            raise RuntimeError(stops.pop())

    settings = scripted | {"steps": 6, "checkpoint_interval": 1, "rollout_sample_filter_path": hook(stop_once)}
    settings["trainer"] |= {"warmup_steps": 2, "lr_schedule": "linear"}
    assert train(tmp_path, settings) == 1
    assert train(tmp_path, settings, "--resume") == 0
    assert curve(tmp_path, "train/lr") == pytest.approx([5e-4, 1e-3, 7.5e-4, 5e-4, 2.5e-4, 0])
    torch.testing.assert_close(*(weights(tmp_path / f"run/checkpoints/step-{n}") for n in (5, 6)), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dapo", "dr-grpo", "cispo", "distillation"])
def test_a_papers_recipe_trains(name, scripted, tmp_path, capsys):
    """As it is, but for the model, the tasks and the servers."""
    recipe = tomllib.loads(Path(__file__).parents[2].joinpath(f"recipes/{name}.toml").read_text())
    teacher = {"model": scripted["model"]} if "teacher" in recipe else {}
    ours = {key: scripted[key] for key in ("model", "env")} | {"eval": {}, "teacher": teacher, "steps": 1}
    recipe["trainer"] |= ANY_GAP
    assert train(tmp_path, recipe | ours | {"engine": scripted["engine"] | {"context_length": 2000}}) == 0
    assert curve(tmp_path, "train/updates") == [recipe["trainer"].get("updates_per_batch", 1)]
    assert "no effect" not in capsys.readouterr().err


CUT = {"max_tokens": 6, "top_p": 0.9, "top_k": 20, "temperature": 0.7}


@pytest.mark.parametrize("kind", ["embedded", "sglang"])
def test_replayed_sampling_agrees_with_the_engine_and_is_stored(kind, embedded, tmp_path, request, admin_key, capsys):
    urls = [request.getfixturevalue("sglang_url")] if kind == "sglang" else []
    settings = embedded | {"engine": {"urls": urls}, "sampling": CUT, "trainer": {"lr": 1e-3}}
    assert train(tmp_path / "a", settings) == 0
    assert "top_p" not in capsys.readouterr().err and max(curve(tmp_path / "a", "train/logprob_gap")) < 1e-4
    assert train(tmp_path / "b", settings, "--load-debug-rollout-data", str(tmp_path / "a/run")) == 0
    torch.testing.assert_close(*(weights(tmp_path / name / "run/checkpoints/step-2") for name in "ab"), atol=0, rtol=0)


def test_the_one_id_that_was_kept_has_no_gradient(embedded, tmp_path, hook):
    def all_good(args, groups):
        for sample in (sample for group in groups for sample in group):
            sample.advantage = 1

    settings = embedded | {"steps": 1, "custom_reward_post_process_path": hook(all_good)}
    assert train(tmp_path / "a", settings, "--sampling.top-k=1") == 0
    assert train(tmp_path / "b", settings, "--sampling.top-k=2") == 0
    assert curve(tmp_path / "a", "train/grad_norm") == [0] and curve(tmp_path / "b", "train/grad_norm")[0] > 0.1


def test_one_seats_cut_is_replayed_beside_seats_with_none(embedded, tmp_path):
    envs = [{"taskset": {"id": "measured-env"}, "left": {"sampling": {"top_k": 3}}}, embedded["env"]]
    assert train(tmp_path, embedded | {"env": envs, "steps": 1, "rollout_workers": 0}) == 0
    trained = [each for each in read_rollouts(tmp_path / "run") if each.fate == "trained"]
    masked = {(each.agent, "kept_ids" in each.branches[0].streams) for each in trained}
    assert masked == {("left", True), ("right", False), ("agent", False)}
    assert curve(tmp_path, "train/logprob_gap")[0] < 1e-4


def test_a_cut_that_cannot_be_replayed_is_refused_for_one_seat_of_two(scripted, tmp_path, capsys):
    env = {"taskset": {"id": "measured-env"}, "right": {"sampling": {"top_p": 0.9}}}
    assert train(tmp_path, scripted | {"env": env}) == 2
    assert "needs a sampling.top_k" in capsys.readouterr().err


def test_a_run_that_was_stored_without_sampling_replay_goes_on_with_it(embedded, tmp_path):
    settings = embedded | {"trainer": {"sampling_replay": False}, "rollout_workers": 0}
    assert train(tmp_path, settings, "--steps=1") == 0
    assert train(tmp_path, settings, "--resume", "--sampling.top-k=5") == 0
    masked = {(each.step, "kept_ids" in each.branches[0].streams) for each in read_rollouts(tmp_path / "run")}
    assert masked == {(1, False), (2, True)}


def test_each_environment_and_eval_have_their_own_sampling(scripted, admin_key, tmp_path):
    asked = set()

    def note(body):
        asked.add((body["sampling_params"]["temperature"], body["sampling_params"]["max_new_tokens"]))

    envs = [probe(name="plain"), probe(name="cool", agent={"sampling": {"temperature": 0.5, "max_tokens": 7}})]
    settings = {"env": envs, "steps": 1, "sampling": {"max_tokens": 9}}
    settings["eval"] = {"envs": [{"name": "plain"}, {"name": "cool"}], "sampling": {"temperature": 0}}
    with ScriptedServer(scripted["model"], lambda prompt, seed: "1", admin_key=admin_key, fault=note) as server:
        assert train(tmp_path, scripted | settings | {"engine": {"urls": [server.url]}}) == 0
    assert asked == {(1, 9), (0.5, 7), (0, 9), (0, 7)}


@pytest.mark.slow
def test_an_environments_own_figures_reach_the_tracker(scripted, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    envs = [{"taskset": {"id": "measured-env"}}, scripted["env"]]
    settings = {"env": envs, "steps": 1, "eval": {"envs": envs[:1]}, "tensorboard": True}
    assert train(tmp_path, scripted | settings) == 0
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    stored = [each for each in read_rollouts(tmp_path / "run") if each.env == "measured-env" and each.step == 1]
    for scope, is_eval in {"rollout/measured-env": False, "eval/measured-env": True}.items():
        samples = [each for each in stored if (each.fate == "evaluated") == is_eval]
        columns = {
            "reward/odd": [each.rewards["odd"] for each in samples],
            "reward/speaks": [1],
            "metric/letters": [len(each.messages[-1]["content"]) for each in samples],
            "agent/left/reward_mean": [each.reward for each in samples if each.agent == "left"],
            "agent/right/reward_mean": [each.reward for each in samples if each.agent == "right"],
            "turns_mean": [1],
            "fork_rate": [0],
        }
        for name, values in columns.items():
            assert events.Scalars(f"{scope}/{name}")[-1].value == pytest.approx(sum(values) / len(values)), name
    assert events.Scalars("rollout/reward/speaks")[-1].value == 1


def test_a_cause_that_has_stopped_is_drawn_at_0(scripted, tmp_path, hook):
    async def rollout(args, request):
        groups = await plain_rollouts.made_up(args, request)
        groups[0][0].reward = None if request.step == 2 else 1
        return groups

    settings = scripted | {"rollout_function_path": hook(rollout)}
    assert train(tmp_path, settings) == 0 and train(tmp_path, settings, "--resume", "--steps=4") == 0
    assert curve(tmp_path, "rollout/cause/missing_reward") == [None, 2, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "tokens", "weights"])
def test_a_steady_overlapped_run_still_notices(fault, embedded, tmp_path, hook, monkeypatch, capsys):
    """The fault begins when no batch holds a current token any more."""

    async def rollout(args, request):
        groups = await plain_rollouts.sampled(args, request)
        if fault == "tokens" and request.engine.version >= 3:
            for sample in groups[0]:
                sample.branches[0].tokens[2] += 1
        return groups

    load = EmbeddedEngine._load

    async def load_only_the_first(self, source):
        if source.version < 3:
            return await load(self, source)
        self.version = source.version

    if fault == "weights":
        monkeypatch.setattr(EmbeddedEngine, "_load", load_only_the_first)
    settings = {"env": [], "rollout_function_path": hook(rollout), "max_staleness": 2, "steps": 8}
    assert train(tmp_path, embedded | settings | {"trainer": {"lr": 1e-3}, "sampling": {"max_tokens": 2}}) == 0
    gaps = curve(tmp_path, "train/logprob_gap")
    assert curve(tmp_path, "rollout/staleness_max")[3:] == [2] * 5
    assert max(gaps[:3]) < 1e-4 and (max(gaps) > 1e-3) == bool(fault)
    assert ("wrong tokens, temperature or weights" in capsys.readouterr().err) == bool(fault)


@pytest.mark.slow
def test_a_waiting_rollout_that_will_fail_costs_no_other_batch_its_step(embedded, tmp_path, hook):
    async def rollout(args, request):
        groups = await plain_rollouts.sampled(args, request)
        if request.engine.version >= 1:
            groups[0][0].branches[0].logprobs[-1] = float("nan")
        return groups

    settings = {"env": [], "rollout_function_path": hook(rollout), "max_staleness": 2, "steps": 5}
    assert train(tmp_path, embedded | settings | {"trainer": {"lr": 1e-3}, "sampling": {"max_tokens": 2}}) == 0
    assert curve(tmp_path, "train/skipped") == [0] * 5 and any(curve(tmp_path, "fate/failed"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sampling.top-p 0.9", "needs a sampling.top_k from 1 to 1,024"),
        ("--sampling.top-k 1025", "needs a sampling.top_k from 1 to 1,024"),
        ("--sampling.top-k 5 --trainer.sampling-replay false", "remove that key, or the cut"),
        ("--env.agent.sampling.top-p 0.9", "needs a sampling.top_k"),
        ("--trainer.updates-per-batch 3", "above rollout_batch_size"),
        ("--trainer.advantage none", "nothing to learn from"),
        ("--trainer.lr-schedule cosine --trainer.min-lr 1", "min_lr is above lr"),
        ("--trainer.length-penalty.coef 1 --trainer.length-penalty.start 4096", "below its end"),
        ("--eval.sampling.temprature 0", "eval.sampling.temperature"),
        ("--custom-loss-function-path nowhere.fn", "custom_loss_function_path"),
        ("--task-sampler-path harness.samplers.ByMagic", "task_sampler_path"),
        ("--teacher.model /no/such/folder", "neither a folder nor found"),
        ("--teacher.model a --teacher.urls http://127.0.0.1:1", "either model or urls"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_model_loads(
    scripted, tmp_path, capsys, monkeypatch, words, message
):
    monkeypatch.setattr("harness.trainer.trainer.load_model", None)
    assert train(tmp_path, scripted, *words.split()) == 2
    assert message in capsys.readouterr().err
