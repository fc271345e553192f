"""The idle shares and the rollouts' times, on scripted runs whose waits are known; and the advice that follows."""

import time

import pytest

from harness.jobs.idle import advice
from harness.trainer.trainer import Trainer
from tests.helpers.caching import CachingServer
from tests.helpers.support import metrics
from tests.helpers.training import train

SETUP_S, REPLY_S, TOOL_S, GRADER_S, TRAIN_S = 0.2, 0.4, 0.6, 0.3, 0.8
SLACK_S = 0.15
"""A busy machine adds to every wait."""


@pytest.mark.long
@pytest.mark.parametrize(("workers", "servers"), [(0, 1), (2, 2)])
def test_the_shares_are_those_of_the_known_waits(scripted, tmp_path, monkeypatch, capsys, workers, servers):
    backward, trained_s = Trainer.backward, []

    def slowly(*args):
        started = time.monotonic()
        time.sleep(TRAIN_S)
        report = backward(*args)
        trained_s.append(time.monotonic() - started)
        return report

    monkeypatch.setattr(Trainer, "backward", slowly)
    taskset = {"id": "waiting-env", "prompt_bytes": [200], "task": {"setup_s": SETUP_S, "grader_s": GRADER_S}}
    first, second = (CachingServer(scripted["model"], lambda _, seed: str(seed), reply_s=REPLY_S) for _ in range(2))
    with first, second:
        settings = {"env": {"taskset": taskset, "turns": (2, 2), "wait_s": TOOL_S}, "rollout_workers": workers}
        settings |= {"engine": {"urls": [first.url, second.url][:servers]}, "rollout_batch_size": 2}
        assert train(tmp_path, scripted | settings) == 0
    lines = metrics(tmp_path / "run")
    wall_s = sum(line["time/wall"] for line in lines)
    trainer, engine = (
        sum(line[f"{side}/idle_share"] * line["time/wall"] for line in lines) / wall_s for side in ("train", "engine")
    )
    assert wall_s > 3 * (SETUP_S + 2 * REPLY_S + TOOL_S + GRADER_S + TRAIN_S)
    assert trainer == pytest.approx(1 - sum(trained_s) / wall_s, abs=0.04)
    assert engine == pytest.approx(1 - (first.busy_s() + second.busy_s()) / (servers * wall_s), abs=0.04)
    known = {"queue": 0, "setup": SETUP_S, "model": 2 * REPLY_S, "tool": TOOL_S, "grader": GRADER_S}
    for kind, seconds in known.items():
        assert seconds - 0.01 <= min(line[f"rollout/time/{kind}"] for line in lines) <= seconds + SLACK_S, kind
    missed = (first.prefilled + second.prefilled) / (first.prompted + second.prompted)
    assert sum(line["engine/cache_hit_rate"] for line in lines) / 3 == pytest.approx(1 - missed, abs=0.01)
    shown = capsys.readouterr().out
    assert f"The trainer waited for {trainer:.0%} of the time, and the engine for {engine:.0%}." in shown
    assert "max_staleness = 1" in shown and f"idle: trainer {lines[0]['train/idle_share']:.0%}" in shown


@pytest.mark.parametrize(
    ("figures", "settings", "said"),
    [
        ({}, {}, "in balance"),
        ({"time/rollout": 6}, {"max_staleness": 0}, "max_staleness = 1"),
        ({"time/rollout": 6}, {}, "raise engine.servers"),
        ({"time/rollout": 6}, {"cluster": {}}, "from cluster.trainer_ranks to cluster.servers"),
        ({"engine/idle_share": 0.6}, {"cluster": {}}, "from cluster.servers to cluster.trainer_ranks"),
        ({"time/rollout": 6, "engine/idle_share": 0.6}, {}, "rollout/time/tool: raise max_staleness"),
        ({"time/rollout": 6, "engine/idle_share": 0.6}, {"max_in_flight": 8}, "raise max_in_flight"),
        ({"time/eval_wait": 3}, {}, "30% went on evals: raise eval.interval"),
        ({"time/eval_wait": 8, "engine/idle_share": 0.6}, {"cluster": {}}, "in balance"),
        ({"time/checkpoint": 3}, {}, "raise checkpoint_interval"),
    ],
)
def test_the_advice_names_the_setting_that_would_move_the_balance(figures, settings, said):
    line = {"time/wall": 10, "train/idle_share": 0.1, "engine/idle_share": 0.1, "rollout/time/tool": 5} | figures
    usual = {"sft": {}, "max_staleness": 1, "max_in_flight": 512, "rollout_batch_size": 8, "n_samples_per_prompt": 8}
    assert said in "\n".join(advice(usual | settings, [line]))
