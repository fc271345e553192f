"""Rows, trainers and plain reference results for the tests of the trainer."""

import numpy as np
import torch
from hypothesis import strategies as st

from harness import Branch
from harness.algorithms.batch import Batch, Row
from harness.hardware.devices import Hardware
from harness.trainer.trainer import Trainer
from tests.helpers.passes import share
from tests.helpers.support import config, open_learner


def row(tokens, mask=None, advantage=1.0, logprob=-5.5, temperature=1.0):
    mask = mask or [0] + [1] * (len(tokens) - 1)
    streams = {"advantages": np.array(advantage, np.float32), "temperatures": np.array(temperature, np.float32)}
    return Row(Branch(tokens, mask, [logprob] * len(tokens), [0] * len(tokens)), streams)


ROWS = [row([1, 2, 3, 4, 5]), row([1, 2, 3, 9], advantage=-0.5), row([7, 8, 9], advantage=0.3)]


@st.composite
def forests(draw):
    """Rows that branch from each other anywhere, with repeats, prefixes and any mask."""
    rows = []
    for _ in range(draw(st.integers(1, 6))):
        stem = list(draw(st.sampled_from(rows)).branch.tokens)[: draw(st.integers(0, 30))] if rows else []
        tokens = stem + draw(st.lists(st.sampled_from([3, 4, 256, 260]), min_size=max(0, 2 - len(stem)), max_size=12))
        mask = [0, *(draw(st.integers(0, 1)) for _ in tokens[1:])]
        mask[draw(st.integers(1, len(tokens) - 1))] = 1
        rows.append(
            row(
                tokens,
                mask,
                draw(st.sampled_from([-1.0, 0.5, 2.0])),
                temperature=draw(st.sampled_from([0.7, 1.0])),
            )
        )
    return rows


def make_trainer(model, **settings):
    return Trainer(config(model=model, trainer=settings), Hardware("cpu", "float32"))


async def step(learner, rows):
    return (await learner.step(Batch(step=1, samples=[], rows=rows))).metrics


def gradient(trainer, rows):
    report = trainer.backward(share(trainer, rows), 0)
    flat = torch.cat([p.grad.flatten() for p in trainer.trainable.values() if p.grad is not None])
    trainer.optimizer.zero_grad()
    return report, flat


def plain_logprobs(model, each):
    tokens, trained = torch.tensor(each.branch.tokens), torch.tensor(each.branch.loss_mask[1:]).bool()
    logprobs = torch.log_softmax(model(tokens[None]).logits[0, :-1] / float(each.streams["temperatures"]), -1)
    return logprobs.gather(1, tokens[1:, None])[:, 0][trained]


async def trained_and_saved(model, folder, **settings):
    """The trainer, after one step and a checkpoint in `folder`."""
    async with open_learner(model, **settings) as learner:
        await step(learner, ROWS)
        await learner.save(folder)
    return learner.rank.trainer
