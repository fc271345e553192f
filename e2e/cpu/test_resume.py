import json
import os
import pty
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch

from harness import read_rollouts
from harness.testing import ScriptedServer
from harness.testing.server import _checksums
from tests.helpers.forking import finished, start_harness
from tests.helpers.kills import check_kills_lose_nothing
from tests.helpers.support import (
    make_tiny_model,
    metrics,
    probe,
    run_command,
    untimed,
    wait_until,
    weights,
    write_recipe,
)


def training(recipe, run, **options):
    return start_harness("train", recipe, "--output-dir", run, "--resume", **options)


def test_a_run_killed_at_several_moments_ends_as_an_unbroken_one(scripted, admin_key, tmp_path):
    served, run = [], tmp_path / "broken"
    server = ScriptedServer(
        scripted["model"],
        lambda prompt, seed: str(
            hash((seed, *map(int, max(server._sums.values()).encode()))) % 1000
        ),  # Depends on the weights.
        admin_key=admin_key,
        seconds_per_token=0.02,
        fault=lambda request: served.append((server._label.rpartition("/")[2], server._sums)),
    )
    with server:
        settings = scripted | {
            "engine": {"urls": [server.url]},
            "steps": 10,
            "checkpoint_interval": 1,
            "keep_checkpoints": 10,
        }
        settings |= {
            "dynamic_sampling_filter_path": "harness.filters.reward_varies",
            "n_samples_per_prompt": 3,
        }
        settings |= {"eval": {"interval": 3, "n_tasks": 1, "envs": [{}]}}
        assert run_command("train", tmp_path, settings) == 0
        moments = {
            "before the first checkpoint": lambda: metrics(run),
            "while saving step 4": lambda: (run / "checkpoints/.partial-step-4").exists(),
            "among the rollouts of step 6": lambda: served and served[-1][0] == "5",
            "between a step's rollouts and its metrics": lambda: (run / "rollouts/step-000009-train.parquet").exists(),
        }
        for moment, has_come in moments.items():
            served.clear()
            with training(tmp_path / "recipe.toml", run):
                wait_until(has_come)
            if moment == "among the rollouts of step 6":
                assert served[0] == ("3", _checksums(run / "checkpoints/step-3"))
        finished(training(tmp_path / "recipe.toml", run))

    assert list(read_rollouts(run)) == list(read_rollouts(tmp_path / "run"))
    assert untimed(run) == untimed(tmp_path / "run") and len(untimed(run)) == 11
    torch.testing.assert_close(
        *(weights(f / "checkpoints/step-10") for f in (run, tmp_path / "run")), atol=1e-6, rtol=0
    )
    assert not list(run.rglob(".partial-*"))


@pytest.mark.long
@pytest.mark.parametrize("servers", [1, 2])
def test_kills_during_an_eval_or_a_checkpoint_in_the_background_lose_nothing(tiny_model, admin_key, tmp_path, servers):
    check_kills_lose_nothing({"model": tiny_model, "device": "cpu"}, tmp_path, servers)


def test_a_killed_run_with_every_option_on_ends_as_an_unbroken_one(tiny_model, tmp_path):
    trainer = {"lr": 1e-3, "lr_schedule": "cosine", "warmup_steps": 2, "updates_per_batch": 2, "kl_coef": 0.1}
    trainer |= {"importance_weight": "masked", "loss_aggregation": "sequence", "sampling_replay": True}
    trainer |= {"length_penalty": {"coef": 0.1}}
    settings = {"model": tiny_model, "device": "cpu", "trainer": trainer, "steps": 10, "checkpoint_interval": 2}
    settings |= {"env": probe({"reward": "parity"}, taskset={"size": 6}), "n_samples_per_prompt": 2}
    settings |= {"sampling": {"max_tokens": 8, "top_k": 20, "top_p": 0.9}, "rollout_batch_size": 3}
    settings |= {"teacher": {"model": make_tiny_model(tmp_path / "teacher", seed=1)}}
    settings |= {"task_sampler_path": "harness.samplers.ByDifficulty"}
    settings |= {"custom_loss_function_path": "tests.helpers.papers.own_loss"}
    whole, broken = tmp_path / "run", tmp_path / "broken"
    assert run_command("train", tmp_path, settings) == 0
    with training(tmp_path / "recipe.toml", broken):
        wait_until(lambda: len(metrics(broken)) >= 3)
    assert len(metrics(broken)) < 8
    finished(training(tmp_path / "recipe.toml", broken))

    def played(run):
        return [(sample.task, sample.reward, sample.branches[0].tokens) for sample in read_rollouts(run)]

    assert played(broken) == played(whole)
    assert len(set(Counter(task for task, _, _ in played(whole)).values())) > 1  # It was no plain round.
    torch.testing.assert_close(*(weights(run / "checkpoints/step-10") for run in (whole, broken)), atol=1e-6, rtol=0)


def test_each_signal_saves_and_exits_75(scripted, tmp_path):
    settings = {
        "env": [],
        "rollout_function_path": "plain_rollouts.made_up",
        "steps": 10**6,
        "checkpoint_interval": 0,
    }
    recipe, run = write_recipe(tmp_path, scripted | settings), tmp_path / "run"
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        done = len(metrics(run))
        with training(recipe, run) as process:
            wait_until(lambda: len(metrics(run)) > done + 1)  # noqa: B023
            process.send_signal(number)
            assert process.wait(60) == 75 and "Traceback" not in process.stderr
        assert (run / f"checkpoints/step-{len(metrics(run))}").is_dir()
    assert [line["step"] for line in metrics(run)] == list(range(1, len(metrics(run)) + 1))


def test_a_run_that_cannot_save_in_time_keeps_its_checkpoint_and_shows_progress_on_a_terminal(scripted, tmp_path):
    settings = {
        "env": [],
        "rollout_function_path": "plain_rollouts.freezes_at_step_4",
        "steps": 9,
        "checkpoint_interval": 2,
        "grace_period_s": 1,
    }
    screen, terminal = pty.openpty()
    shown_on = {"stdout": os.ttyname(terminal), "TERM": "xterm", "COLUMNS": "160"}
    with training(write_recipe(tmp_path, scripted | settings), tmp_path / "run", **shown_on) as process:
        shown = b""
        while b"step 3/9  rollout  waiting for rollout function: 1" not in shown:
            assert process.wait(0) is None
            shown += os.read(screen, 65536)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 75
    assert b"pass@1" in shown and b"tokens/s" in shown
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-2"]


@pytest.mark.long
def test_memory_and_descriptors_are_flat_over_500_steps(scripted, tmp_path):
    settings = {
        "steps": 500,
        "max_staleness": 1,
        "checkpoint_interval": 25,
        "custom": {"log": tmp_path / "usage"},
    }
    recipe = write_recipe(
        tmp_path, scripted | settings | {"rollout_all_samples_process_path": "plain_rollouts.log_usage"}
    )
    finished(training(recipe, tmp_path / "run"))
    usage = map(json.loads, Path(tmp_path, "usage").read_text().splitlines())
    memory, descriptors, connections = zip(*usage, strict=True)
    print(f"MB: {memory[49] >> 20} to {memory[-1] >> 20}; descriptors: {descriptors[49]} to {descriptors[-1]}")
    assert len(memory) == 500 and memory[-1] <= 1.1 * memory[49]
    assert max(descriptors[-100:]) <= max(descriptors[:100]) + 4  # A few files come and go.
    # The pool keeps what its widest burst needed: at most two steps of 16 rollouts, and two control calls.
    assert max(connections) <= 2 * 16 + 2
