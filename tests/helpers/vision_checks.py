"""What a model that sees must do on any engine. The CPU and GPU suites share it."""

import asyncio
import copy
from dataclasses import replace

import numpy as np
import torch

from e2e.conformance import open_pair
from harness.adapter.loop import find_loop
from harness.algorithms.algorithm import Algorithm
from harness.algorithms.batch import Batch
from harness.models.loading import load_model
from tests.helpers.passes import share
from tests.helpers.seeing import as_url, noise, part, stock_logprobs, text
from tests.helpers.support import config, weights


def gallery(*prompts, later=(), snapshot="", **env):
    """An env table for `tests/envs/picture_env.py`."""
    taskset = {"id": "picture-env", "prompts": prompts or ["Look"], "task": {"snapshot": snapshot}}
    return {"taskset": taskset, "later": later, **env}


def three_turns(first=(1, 2)):
    """Two tasks that differ only in their first image. Two later images have a size that must be changed."""
    later = [[text("And these?"), *(part(as_url(noise(3, *size))) for size in ((70, 150), (201, 90)))], [part(4)]]
    return gallery(*([part(seed), text("What is it?")] for seed in first), later=later)


async def sample_rows(engine, settings, env=None, n=2):
    args = config(**settings, env=env or three_turns(), sampling={"max_tokens": 6})
    async with find_loop("localhost")(args, engine=engine) as loop:
        groups = await asyncio.gather(*(loop.run(task, n, "train") for task in loop.tasks(2)))
    samples = [sample for group in groups for sample in group]
    assert len(samples) == 2 * n, [sample.error for group in groups for sample in group.dropped]
    for number, sample in enumerate(samples):
        sample.advantage, sample.group_index = number % 2 - 0.5, number // n
        assert len(sample.turns) == 3 and len(sample.branches[-1].pictures) == 4
    return Algorithm(args).convert(samples).rows


def with_first_images_swapped(rows):
    one, other = {row.branch.pictures[0].digest: row.branch.pictures[0] for row in rows}.values()
    swapped = [replace(row, branch=copy.copy(row.branch)) for row in rows]
    for row in swapped:
        first, *rest = row.branch.pictures
        row.branch.pictures = (other if first == one else one, *rest)
    return swapped


def worst_gap(learner, rows):
    """Of any one token, between engine and trainer."""
    scored = learner.rank.trainer._scored(share(learner.rank.trainer, rows))
    return max(float(np.abs(ours.cpu().numpy() - tree.sampled_logprobs).max()) for tree, ours in scored)


def worst_gap_to_stock(model, rows, vision=None):
    """Between the engine and plain transformers."""
    plain = load_model(str(model), torch.float32, vision=vision)
    with torch.no_grad():
        theirs = torch.cat([stock_logprobs(plain, row.branch) for row in rows]).numpy()
    sampled = [np.asarray(row.branch.logprobs)[np.asarray(row.branch.loss_mask) == 1] for row in rows]
    return np.abs(theirs - np.concatenate(sampled)).max()


async def check_training(settings, folder, tolerance):
    """Two steps, after each of which the engine must see as the trainer does."""
    model = settings["model"]
    vision = config(**settings).vision
    async with open_pair(settings, folder) as (engine, learner):
        for step in (1, 2):
            rows = await sample_rows(engine, settings)
            assert worst_gap(learner, rows) < tolerance < worst_gap(learner, with_first_images_swapped(rows))
            assert (await learner.step(Batch(step=step, samples=[], rows=rows))).updated
            await engine.publish(learner)
        rows = await sample_rows(engine, settings)
        assert worst_gap(learner, rows) < tolerance
        await learner.save(folder / "checkpoint")
    assert worst_gap_to_stock(folder / "checkpoint", rows, vision) < tolerance < worst_gap_to_stock(model, rows, vision)
    before, after = weights(model), weights(folder / "checkpoint")
    assert {name: each.shape for name, each in before.items()} == {name: each.shape for name, each in after.items()}
    changed = {name for name in before if not torch.equal(before[name].to(after[name].dtype), after[name])}
    in_tower = {name for name in changed if any(word in name for word in ("visual", "vision_model", "connector"))}
    assert changed - in_tower and bool(in_tower) == vision.train
