"""A fork goes on from any step of a run, in a new folder, as that run went on."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import harness
from harness import read_rollouts
from harness.cli import main
from harness.errors import UsageError
from harness.jobs.fork import find_fork
from harness.rollout.replay import Replay
from harness.store import layout
from tests.helpers.folders import contents
from tests.helpers.support import metrics, probe, run_command, untimed, weights, write_recipe
from tests.helpers.training import saved, train

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def settings(tiny_model):
    return {
        "model": tiny_model,
        "env": probe({"reward": "parity"}, taskset={"size": 5}),
        "sampling": {"max_tokens": 4},
        "trainer": {"lr": 1e-2, "lr_schedule": "cosine"},
        "n_samples_per_prompt": 4,
        "rollout_workers": 0,
        "steps": 5,
        "checkpoint_interval": 2,
        "keep_checkpoints": 3,
    }


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    """It has checkpoints of steps 2, 4 and 5."""
    folder = tmp_path_factory.mktemp("unbroken")
    assert train(folder, settings) == 0
    assert [line["train/skipped"] for line in metrics(folder / "run")] == [0] * 5
    return folder / "run"


@pytest.fixture
def parent(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "parent")


def assert_same_weights(first, second, step=5):
    """Those of the trainer, with Adam's moments."""
    found = [
        {
            name: each
            for path in run.glob(f"checkpoints/step-{step}/trainer/*.safetensors")
            for name, each in load_file(path).items()
        }
        for run in (first, second)
    ]
    assert found[0]
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize(("point", "step"), [("/checkpoints/step-2", 2), (":3", 3), (":1", 1), (":0", 0)])
def test_a_fork_ends_as_the_unbroken_run_and_leaves_it_untouched(settings, parent, tmp_path, point, step):
    before = contents(parent)
    assert train(tmp_path, settings, "--resume-from", f"{parent}{point}", "--keep-checkpoints=1") == 0
    fork = tmp_path / "run"
    assert_same_weights(fork, parent)
    assert untimed(fork) == untimed(parent)[step:]
    played = [
        [(s.step, s.index, s.task, s.messages) for s in read_rollouts(run) if s.step > step] for run in (fork, parent)
    ]
    assert played[0] == played[1]
    assert layout.parent_of(fork) == layout.Parent(parent.resolve(), step)
    assert contents(parent) == before


def flags_the_first(args, groups):
    groups[0][0].remove_sample = True


def ranks_them(args, groups):
    for group in groups:
        for place, sample in enumerate(group):
            sample.advantage = sample.reward - place / 4


VARIANTS = {
    "LoRA, a KL penalty and two updates": {
        "trainer": {"lr": 1e-2, "lora": {"rank": 2}, "kl_coef": 0.1, "updates_per_batch": 2}
    },
    "a sampler, evals and top-k": {
        "task_sampler_path": "harness.samplers.ByDifficulty",
        "eval": {"interval": 1, "n_tasks": 1, "envs": [{"name": "probe-env"}]},
        "sampling": {"max_tokens": 4, "top_k": 20, "temperature": 0.7},
    },
    "hooks given as objects": {
        "rollout_sample_filter_path": flags_the_first,
        "custom_reward_post_process_path": ranks_them,
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_is_rebuilt_whatever_it_was_trained_with(settings, tmp_path, variant):
    settings = settings | {"steps": 3, "checkpoint_interval": 0} | VARIANTS[variant]
    run = harness.train(output_dir=tmp_path / "run", **settings)
    fork = harness.train(output_dir=tmp_path / "fork", resume_from=f"{run}:2", **settings)
    assert_same_weights(fork, run, 3)
    assert untimed(fork)[-1] == untimed(run)[-1]


def test_a_step_of_an_overlapped_run_is_rebuilt(settings, tmp_path):
    settings = settings | {"steps": 3, "max_staleness": 1, "over_sampling_groups": 1}
    assert train(tmp_path, settings) == 0
    parent = shutil.copytree(tmp_path / "run", tmp_path / "parent", ignore=shutil.ignore_patterns("checkpoints"))
    assert train(tmp_path / "fork", settings, "--resume-from", f"{parent}:2", "--steps=2") == 0
    assert_same_weights(tmp_path / "fork/run", tmp_path / "run", 2)
    positions = [layout.checkpoints(run)[0].position() for run in (tmp_path / "fork/run", tmp_path / "run")]
    assert positions[0] == positions[1]


def test_a_supervised_run_forks(settings, unbroken, tmp_path):
    settings = settings | {"sft": {"data": unbroken, "batch_size": 3}, "steps": 3, "checkpoint_interval": 0}
    assert run_command("sft", tmp_path, settings) == 0
    assert run_command("sft", tmp_path / "fork", settings, "--resume-from", f"{tmp_path}/run:2") == 0
    assert_same_weights(tmp_path / "fork/run", tmp_path / "run", 3)


def test_the_forks_settings_hold_from_its_step_on_and_not_in_the_rebuild(settings, parent, tmp_path):
    """Step 3 is rebuilt at the old rate, and the fork's own steps then change nothing."""
    assert train(tmp_path / "same", settings, "--resume-from", f"{parent}:3", "--steps=3") == 0
    assert train(tmp_path, settings, "--resume-from", f"{parent}:3", "--trainer.lr=0") == 0
    found = weights(tmp_path / "run/checkpoints/step-5")
    torch.testing.assert_close(found, weights(tmp_path / "same/run/checkpoints/step-3"), atol=0, rtol=0)
    assert not torch.equal(found["lm_head.weight"], weights(parent / "checkpoints/step-2")["lm_head.weight"])


def test_a_rebuild_goes_through_a_parent_and_a_resume_that_changed_the_settings(settings, parent, tmp_path):
    assert train(tmp_path, settings, "--resume-from", f"{parent}:1", "--steps=2", "--trainer.betas=[0.5, 0.9]") == 0
    assert train(tmp_path, settings, "--resume", "--steps=4", "--trainer.weight-decay=0.5") == 0
    middle = shutil.copytree(tmp_path / "run", tmp_path / "middle", ignore=shutil.ignore_patterns("checkpoints"))
    assert train(tmp_path / "last", settings, "--resume-from", f"{middle}:4", "--steps=4") == 0
    assert_same_weights(tmp_path / "last/run", tmp_path / "run", 4)


@pytest.mark.parametrize("step", [3, 4], ids=["its last update", "an earlier one"])
def test_a_rebuild_that_comes_out_otherwise_is_not_gone_on_from(settings, parent, tmp_path, capsys, step):
    shutil.rmtree(parent / "checkpoints/step-4")
    config = parent / "config.toml"
    config.write_text(config.read_text().replace("weight_decay = 0.0", "weight_decay = 5.0"))
    assert train(tmp_path, settings, "--resume-from", f"{parent}:{step}") == 1
    said = capsys.readouterr().err
    assert f"step 4 of {parent} does not come out as it was trained" in said and f"{parent}:2" in said
    assert not layout.checkpoints(tmp_path / "run")


def test_a_rebuild_skips_no_step_whose_tokens_a_live_parent_prunes(settings, parent, tmp_path, monkeypatch, capsys):
    def find_then_prune(args, folder):
        point = find_fork(args, folder)
        shutil.rmtree(parent / "rollouts/tokens")
        return point

    monkeypatch.setattr("harness.jobs.job.find_fork", find_then_prune)
    assert train(tmp_path, settings, "--resume-from", f"{parent}:3") == 2
    assert f"step 3 of {parent} no longer has its tokens" in capsys.readouterr().err
    assert not layout.checkpoints(tmp_path / "run")


async def test_a_replay_skips_no_step_whose_tokens_a_live_run_prunes(settings, parent):
    replay = Replay(harness.load_config(settings), parent)
    shutil.rmtree(parent / "rollouts/tokens")
    with pytest.raises(UsageError, match="no longer has its tokens"):
        await replay.collect(1, 0)


@pytest.mark.parametrize(
    ("point", "words", "message"),
    [
        (":3", [], "the tokens of step 3 were pruned (see keep_token_steps). The nearest that can is {}:2"),
        (":9", [], "did not get that far. The nearest that can is {}:5"),
        (":4", ["--steps=3"], "raise steps"),
        ("/nothing", [], "is no run folder and no checkpoint"),
        (":4", ["--trainer.lora.rank=2"], "other trainer.lora settings"),
    ],
)
def test_what_cannot_be_had_is_refused(settings, parent, tmp_path, capsys, point, words, message):
    layout.Part(parent, 3, "train").tokens.unlink()
    assert train(tmp_path, settings, "--resume-from", f"{parent}{point}", *words) == 2
    assert message.format(parent) in capsys.readouterr().err and not layout.is_a_run(tmp_path / "run")


def test_one_script_serves_a_fork_whose_parent_goes_away(settings, parent, unbroken, tmp_path, capsys):
    script = ("--resume-from", f"{parent}/checkpoints/step-2", "--resume")
    assert train(tmp_path, settings, *script, "--steps=2") == 0
    assert train(tmp_path, settings, "--resume-from", f"{parent}:4", "--resume") == 2
    assert "was not started with" in capsys.readouterr().err
    shutil.rmtree(parent)
    assert train(tmp_path, settings, *script) == 0
    assert_same_weights(tmp_path / "run", unbroken)


def test_a_fork_that_was_killed_in_its_rebuild_does_not_resume_from_step_1(settings, parent, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("harness.jobs.rebuild._rows", None)
        assert train(tmp_path, settings, "--resume-from", f"{parent}:3") == 1
    assert train(tmp_path, settings, "--resume") == 0
    assert [line["step"] for line in metrics(tmp_path / "run")] == [4, 5]


def test_a_fork_keeps_its_history_when_its_parent_is_resumed_otherwise_or_replaced(
    settings, parent, unbroken, tmp_path, capsys
):
    assert train(tmp_path, settings, f"--resume-from={parent}:4", "--steps=4") == 0
    for step in (4, 5):
        shutil.rmtree(parent / f"checkpoints/step-{step}")
    assert main(["train", str(parent / "config.toml"), f"--output-dir={parent}", "--resume", "--trainer.lr=0.1"]) == 0
    assert train(tmp_path / "next", settings, f"--resume-from={tmp_path}/run:3") == 0
    assert_same_weights(tmp_path / "next/run", unbroken)
    shutil.rmtree(parent / "replaced")
    assert train(tmp_path / "last", settings, f"--resume-from={tmp_path}/run:2") == 2
    assert f"its parent is no longer at {parent}" in capsys.readouterr().err


def test_a_fork_that_fails_to_start_names_the_original_and_binds_no_later_try(settings, parent, tmp_path, capsys):
    [shard] = parent.glob("checkpoints/step-4/trainer/*.safetensors")
    shard.write_bytes(b"")
    assert train(tmp_path, settings, f"--resume-from={parent}:4") == 2
    said = capsys.readouterr().err.splitlines()[-1]
    assert str(shard) in said and f"--resume-from {parent}:4" in said and f"{tmp_path}/run" not in said
    shutil.move(parent / "checkpoints/step-4", tmp_path)
    assert train(tmp_path, settings, f"--resume-from={parent}:4") == 0
    assert_same_weights(tmp_path / "run", parent)


def test_resume_from_is_never_passed_over(settings, parent, tmp_path, capsys):
    archived = shutil.move(parent / "checkpoints/step-2", tmp_path)
    recipe = str(write_recipe(tmp_path, settings))
    assert main(["train", recipe, f"--output-dir={parent}", "--resume", f"--resume-from={archived}"]) == 2
    assert main(["eval", recipe, f"--resume-from={parent}:4"]) == 2
    said = capsys.readouterr().err
    assert "was not started with" in said and "resume_from is for training" in said
    assert run_command("eval", tmp_path, settings | {"resume_from": archived, "eval": {"n_tasks": 1}}) == 0


def test_the_step_that_a_fork_left_at_may_be_its_best(settings, parent, tmp_path, capsys):
    assert train(tmp_path, settings, f"--resume-from={parent}:2", "--keep-best=train/lr", "--keep-checkpoints=1") == 0
    assert saved(tmp_path) == ["step-2", "step-5"]
    assert main(["export", str(tmp_path / "run")]) == 0 and f"up to 2 are in {parent}" in capsys.readouterr().err


def test_a_replay_and_a_comparison_take_each_steps_own_settings(settings, tmp_path, capsys):
    settings = settings | {"trainer": {"lr": 1e-2}, "eval": {"n_tasks": 2, "envs": [{}]}, "steps": 3}
    assert train(tmp_path, settings, "--steps=2", "--sampling.temperature=0.6") == 0
    assert train(tmp_path, settings, "--resume") == 0
    assert train(tmp_path / "replay", settings, f"--load-debug-rollout-data={tmp_path}/run") == 0
    assert_same_weights(tmp_path / "replay/run", tmp_path / "run", 3)
    capsys.readouterr()
    assert main(["compare", f"{tmp_path}/run:0", f"{tmp_path}/run"]) == 0
    assert "sampling.temperature" in capsys.readouterr().out


def test_the_runs_own_recipe_gets_a_folder_beside_it(settings, parent, tmp_path):
    before = contents(parent)
    recipe = write_recipe(tmp_path, settings | {"output_dir": parent})
    fork = harness.train(recipe, resume_from=f"{parent}:4")
    assert fork.parent == tmp_path and contents(parent) == before
    assert_same_weights(fork, parent)


def test_a_checkpoint_that_was_moved_out_of_its_run_forks(settings, parent, tmp_path, capsys):
    archived = shutil.move(parent / "checkpoints/step-4", tmp_path / "before-the-collapse")
    assert run_command("sft", tmp_path, settings, f"--resume-from={archived}", f"--sft.data={parent}") == 2
    assert "is of `harness train`" in capsys.readouterr().err
    assert train(tmp_path, settings, f"--resume-from={archived}") == 0
    assert_same_weights(tmp_path / "run", parent)


def test_a_fork_may_add_an_environment_which_gets_its_share_and_no_more(settings, parent, tmp_path, capsys):
    settings = settings | {"env": [settings["env"], settings["env"] | {"name": "new"}], "steps": 6}
    assert main(["train", str(write_recipe(tmp_path, settings)), "--resume", f"--output-dir={parent}"]) == 2
    assert "To go on with others, give --resume-from" in capsys.readouterr().err
    assert train(tmp_path, settings, "--resume-from", str(parent)) == 0
    assert sorted(sample.env for sample in read_rollouts(tmp_path / "run")) == ["new"] * 4 + ["probe-env"] * 4


@pytest.mark.parametrize("name", ["two-ranks", "lora"])
@pytest.mark.parametrize("step", [2, 1], ids=["its checkpoint", "a rebuilt step"])
def test_a_run_of_format_1_forks_as_its_release_went_on(tmp_path, monkeypatch, name, step):
    shutil.copytree(HERE / "format-1-resume", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert main(["train", f"{name}.toml", "--output-dir=fork", f"--resume-from={name}:{step}", "--steps=4"]) == 0
    expected = load_file(f"{name}-step-4.safetensors")
    torch.testing.assert_close(weights("fork/checkpoints/step-4"), expected, atol=1e-5, rtol=0)
    assert [sample.index for sample in read_rollouts("fork")] == list(range(step * 8, 4 * 8))


def test_a_run_of_format_2_forks_from_its_checkpoint_and_from_its_rebuilt_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "format-1-resume/model", "model")
    shutil.copytree(HERE / "format-2", "whole")
    shutil.copytree(HERE / "format-2", "bare", ignore=shutil.ignore_patterns("checkpoints"))
    for run in ("whole", "bare"):
        assert (
            main(["train", f"{run}/config.toml", f"--resume-from={run}:1", f"--output-dir={run}-fork", "--steps=2"])
            == 0
        )
    found = [weights(f"{run}-fork/checkpoints/step-2") for run in ("whole", "bare")]
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)
    played = [[(s.index, s.task, s.messages) for s in read_rollouts(f"{run}-fork")] for run in ("whole", "bare")]
    assert played[0] == played[1] != []
