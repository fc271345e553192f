"""How the recipes' batches are divided among the trainer's ranks: how evenly, and how many bytes that sends."""

import pickle
import tempfile
import time
from pathlib import Path

import numpy as np

from harness import Branch, RolloutState, to_train_batch
from harness.adapter.token_log import TokenLog
from harness.algorithms.updates import token_weights
from harness.engines.protocol import Generation
from harness.models.loading import empty_model
from harness.state import ROUTED_EXPERTS
from harness.trainer.degrees import Degrees
from harness.trainer.planner import Planner
from harness.trainer.speed import flop_counter
from tests.helpers.shapes import RECIPES, recipe_with_shapes

PROMPT, MEDIAN = 1500, 10_000
VOCABULARY = 150_000
TURNS, THOUGHT, SAID, RESULT = 40, 250, 100, 650
ROLLOUTS = 48
"""`rows` has so many of the recipe's 512."""


def planned_as(name, folder):
    """Returns the recipe's config, and the planner that its ranks would have."""
    args = recipe_with_shapes(next(path for path in RECIPES if path.stem == name), Path(folder))
    flops = flop_counter(empty_model(args.model, args.vision))
    return args, Planner(args.trainer.micro_batch_tokens, Degrees.of(args), flops=flops)


def rows_of(args, samples):
    for number, sample in enumerate(samples):
        sample.group_index, sample.reward, sample.advantage = number // args.n_samples_per_prompt, 1.0, 1.0
    return to_train_batch(args, samples).rows


def log_normal_samples(args, rng, groups):
    """Lengths vary between groups, and as much again within one."""
    for _ in range(groups):
        prompt, median = rng.integers(0, VOCABULARY, PROMPT), MEDIAN * rng.lognormal(0, 0.5)
        for _ in range(args.n_samples_per_prompt):
            length = int(np.clip(median * rng.lognormal(0, 0.5), 2000, args.engine.context_length))
            tokens = np.concatenate([prompt, rng.integers(0, VOCABULARY, length - PROMPT)])
            yield RolloutState(branches=[Branch(tokens, np.arange(length) >= PROMPT, np.zeros(length))])


def share_at_work(name, seeds, groups=None):
    with tempfile.TemporaryDirectory() as folder:
        args, planner = planned_as(name, folder)
        args = args.model_copy(update={"trainer": args.trainer.model_copy(update={"routing_replay": False})})
        found = []
        for seed in range(seeds):
            samples = list(log_normal_samples(args, np.random.default_rng(seed), groups or args.rollout_batch_size))
            flops = np.array([[each.flops for each in share] for share in planner.shares(rows_of(args, samples))])
            found.append(flops.mean(axis=0).sum() / flops.max(axis=0).sum())  # Each pass waits for its slowest rank.
    return {"worst": min(found), "mean": sum(found) / seeds}


def balance(tiny):
    if tiny:
        return {"ours": share_at_work("8xh200", 1, groups=1)}
    shares = {name: share_at_work(name, seeds=5) for name in ("8xh200", "8xh200-moe")}
    return {"ratio": min(each["worst"] for each in shares.values()), "ours": shares}


def with_dropped_reasoning(rng, prompt, prompt_routes, turns):
    """Each turn is a branch, whose history lacks the earlier thoughts. A server routes what it is sent alike."""
    log = TokenLog()
    history, routes = prompt, prompt_routes

    def routes_for(count):
        return rng.integers(1, 129, (count, *routes.shape[1:]), np.uint8)

    for _ in range(turns):
        reply = rng.integers(0, VOCABULARY, THOUGHT + SAID).tolist()
        streams = {ROUTED_EXPERTS: np.concatenate([routes, routes_for(len(reply))])}
        log.record(history, Generation(reply, [-1.0] * len(reply), [0] * len(reply), streams=streams))
        history = history + reply[THOUGHT:] + rng.integers(0, VOCABULARY, RESULT).tolist()
        routes = np.concatenate([routes, routes_for(SAID + RESULT)])
    return RolloutState(branches=log.branches)


def rows(tiny):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        args, planner = planned_as("8xh200-moe", folder)
        samples = []
        for _ in range(1 if tiny else ROLLOUTS // args.n_samples_per_prompt):
            prompt = rng.integers(0, VOCABULARY, PROMPT).tolist(), rng.integers(1, 129, (PROMPT, 48, 8), np.uint8)
            samples += [with_dropped_reasoning(rng, *prompt, 2 if tiny else TURNS) for _ in range(8)]
        batch = rows_of(args, samples)
    started = time.thread_time()
    shares = planner.shares(batch, token_weights(args, batch))
    planned = time.thread_time()
    sizes = [len(pickle.dumps(each, pickle.HIGHEST_PROTOCOL)) for share in shares for each in share]
    ours = {
        "mb_to_all_ranks": sum(sizes) / 1e6,
        "mb_of_the_largest_pass": max(sizes) / 1e6,
        "planning_cpu_s": planned - started,
        "packing_cpu_s": time.thread_time() - planned,
    }
    own = len(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
    return {"ratio": sum(sizes) / own, "ours": ours, "mb_of_the_batch": own / 1e6, "ranks": planner.degrees.ranks}
