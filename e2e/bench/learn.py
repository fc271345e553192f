"""The time to a held-out score on a task of reasoning-gym's, against TRL's GRPOTrainer.

Each side is a process, whose clock runs from its start. It pauses every few steps and hands over its weights, which
one grader scores for both. Saving and scoring are on no side's clock.
"""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import reasoning_gym

import harness
from e2e.bench.common import ROOT
from e2e.bench.learn_chart import UNITS, draw
from harness.models.files import weight_files
from tests.envs.sums_env import NUMBER
from tests.helpers.support import SMOL, make_tiny_model
from tests.helpers.venvs import trl_python

TASK = {"name": "chain_sum", "max_terms": 2, "min_digits": 2, "max_digits": 2}
SCORE = 0.3
"""This is the score to reach: the share of held-out problems whose greedy reply is right."""
WORK = {"steps": 30, "scored_every": 2, "groups": 4, "group_size": 8, "max_tokens": 32, "held_out": 128}
TINY = {"steps": 1, "scored_every": 1, "groups": 1, "max_tokens": 2, "held_out": 2}

SEARCHED_RATES = (3e-6, 1e-5, 3e-5)
SEARCH = {"seed": 100, "steps": 20, "scored_every": 4}
HELD_OUT_SEED = 101
RATES = {"ours": 1e-5, "baseline": 1e-5}
"""These are what `--search` chose."""


def problems(seed, count, without=()):
    """Returns the answers to `count` different questions."""
    entries = reasoning_gym.create_dataset(**TASK, seed=seed * 10**6, size=4 * count)  # An entry adds its index.
    answers = {entry["question"]: entry["answer"] for entry in entries if entry["question"] not in without}
    return dict(list(answers.items())[:count])


def score(model, work):
    with tempfile.TemporaryDirectory() as folder:
        held_out = f"{folder}/held-out.json"
        Path(held_out).write_text(json.dumps(problems(HELD_OUT_SEED, work["held_out"])))
        run = harness.evaluate(
            model=model,
            device="cpu",
            env={"taskset": {"id": "sums-env", "path": held_out}},
            sampling={"max_tokens": work["max_tokens"], "temperature": 0},
            eval={"n_tasks": work["held_out"], "n_samples": 1},
            rollout_workers=0,
            output_dir=f"{folder}/run",
        )
        return statistics.fmean(sample.reward for sample in harness.read_rollouts(run))


def curve(side, work):
    """Trains one side, and returns the seconds, rollouts and score at each pause."""
    held_out = problems(HELD_OUT_SEED, work["held_out"])
    trained = problems(work["seed"], work["steps"] * work["groups"], without=held_out)
    asked = [question for question in trained for _ in range(work["group_size"])]
    command = [sys.executable, "-m", "e2e.bench.learn_ours"]
    if side == "baseline":
        command = [trl_python(), "-I", Path(__file__).with_name("learn_trl.py")]
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory() as folder, open(reading) as pauses:
        files = {"work": work | {"pipe": writing, "number": NUMBER}, "trained": trained}
        for name, content in files.items():
            Path(folder, f"{name}.json").write_text(json.dumps(content))
        points = [{"seconds": 0.0, "rollouts": 0, "score": work["first_score"]}]
        options = {"stdin": subprocess.PIPE, "stdout": sys.stderr, "pass_fds": [writing], "bufsize": 0, "cwd": ROOT}
        resumed_at = time.time()
        with subprocess.Popen([*command, folder], **options) as process:
            os.close(writing)
            for pause in map(json.loads, pauses):
                rollouts = pause["step"] * work["groups"] * work["group_size"]
                assert sorted(pause["questions"]) == sorted(asked[:rollouts]), "not the same work"
                seconds = points[-1]["seconds"] + pause["at"] - resumed_at
                reached = score(pause["model"], work)
                points.append({"seconds": seconds, "rollouts": rollouts, "score": reached})
                shutil.rmtree(pause["model"])
                print(f"{side}, seed {work['seed']}, rate {work['lr']}: {points[-1]}", file=sys.stderr)
                resumed_at = time.time()
                process.stdin.write(b"\n")
    assert process.returncode == 0 and len(points) == 1 + work["steps"] // work["scored_every"], f"{side} failed"
    return points


def to_the_score(points, unit):
    assert points[0]["score"] < SCORE, "there is nothing to learn"
    return next((point[unit] for point in points if point["score"] >= SCORE), math.inf)


def final_score(points):
    """Takes the last three, as one score alone moves by a tenth from step to step."""
    return statistics.fmean(point["score"] for point in points[-3:])


def summary(curves):
    """Gives medians over the seeds. A time or a count is None if the median run never reached the score."""
    needed = {unit: statistics.median(to_the_score(points, unit) for points in curves) for unit in UNITS}
    return {unit: None if math.isinf(amount) else amount for unit, amount in needed.items()} | {
        "final_score": statistics.median(map(final_score, curves)),
        "seconds_in_all": statistics.median(points[-1]["seconds"] for points in curves),
        "curves": curves,
    }


def starting_from(model, work):
    return work | {"model": model, "first_score": score(model, work)}


def warm_up():
    """Neither side should download, or wait for a cold disk, on its clock. Returns the model's folder."""
    subprocess.run([trl_python(), "-I", "-c", "from trl import GRPOTrainer"], check=True)
    return str(weight_files(SMOL)[0].parent)


def search_rates(work):
    """Tries each rate on a seed that is not reported. The best has the highest mean score over its whole curve."""
    found = {}
    for side in RATES:
        tried = {lr: summary([curve(side, work | SEARCH | {"lr": lr})]) for lr in SEARCHED_RATES}
        means = {lr: statistics.fmean(point["score"] for point in each["curves"][0]) for lr, each in tried.items()}
        found[side] = {"rate": max(means, key=means.get), "mean_scores": means, "tried": tried}
    return found


def compare(tiny, seeds=1, search=False, chart="runs/learn.png"):
    if tiny:
        with tempfile.TemporaryDirectory() as folder:
            work = starting_from(make_tiny_model(folder), WORK | TINY)
            ours = summary([curve("ours", work | {"seed": 0, "lr": 1e-3})])
            draw({"ours": ours["curves"]}, SCORE, Path(folder, "learn.png"))
        return {"ours": ours["curves"]}
    work = starting_from(warm_up(), WORK)
    if search:
        return search_rates(work)
    curves = {side: [] for side in RATES}
    for seed in range(seeds):  # The sides take turns, as the machine's speed drifts.
        for side, lr in RATES.items():
            curves[side].append(curve(side, work | {"seed": seed, "lr": lr}))
    draw(curves, SCORE, Path(chart))
    ours, baseline = map(summary, curves.values())
    ratio = baseline["seconds"] / ours["seconds"] if baseline["seconds"] and ours["seconds"] else None
    return {"ratio": ratio, "chart": chart, "ours": ours, "baseline": baseline}
