"""The entropy's gradient against plain autograd, and what it costs in memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from harness.hardware.devices import Hardware
from harness.models.loading import load_model
from harness.state import SAMPLING_MASK
from harness.trainer import memory_trace
from harness.trainer.trainer import Trainer
from tests.helpers.support import config, make_tiny_model, open_learner, weights
from tests.helpers.trainer import ROWS, gradient, row, step

TOKENS = [1, 2, 3, 4, 5, 6, 7, 8]
KEPT = [[], [2, 90], [], [4], [5, 6, 7], [9, 6], [], [8, 100, 200]]


def entropy_alone(args, tokens):
    return -10 * tokens.entropy


def with_logprobs(args, tokens):
    return tokens.logprobs * tokens.entropy


@pytest.mark.parametrize("loss", [entropy_alone, with_logprobs])
@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize(("cap", "float32_logits"), [(None, False), (0.7, True)])
def test_the_gradient_is_plain_autograds(tmp_path, hook, loss, is_cut, cap, float32_logits):
    model = make_tiny_model(tmp_path, "gemma3_text", final_logit_softcapping=cap)
    args = config(model=model, custom_loss_function_path=hook(loss), float32_logits=float32_logits)
    trainer = Trainer(args, Hardware("cpu", "float32"))
    trainer.scorer.logits_per_chunk = 3 * 265
    each = row(TOKENS, temperature=0.6)
    if is_cut:
        mask = np.array([[token + 1 for token in ids] + [0] * (3 - len(ids)) for ids in KEPT], np.int32)
        each = replace(each, streams={**each.streams, SAMPLING_MASK: mask})

    plain = load_model(model, torch.float32)
    losses = []
    for logits, token, kept in zip(plain(torch.tensor([TOKENS])).logits[0], TOKENS[1:], KEPT[1:], strict=False):
        ids = kept if is_cut and kept else list(range(265))
        sampled = torch.distributions.Categorical(logits=logits[ids].double() / 0.6)
        logprob = sampled.logits[ids.index(token)]
        losses.append(-10 * sampled.entropy() if loss is entropy_alone else logprob * sampled.entropy())
    expected = torch.stack(losses).mean()
    expected_gradient = torch.cat([part.flatten() for part in torch.autograd.grad(expected, list(plain.parameters()))])

    figures, found = gradient(trainer, [each])
    assert figures["train/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert expected_gradient.norm() > 1 and (found - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


@pytest.mark.parametrize("way", ["custom loss", "entropy_coef"])
async def test_a_bonus_alone_moves_the_weights_towards_more_entropy(tiny_model, hook, way):
    own = {"custom_loss_function_path": hook(entropy_alone)} if way == "custom loss" else {}
    trainer = {"lr": 1e-3, "entropy_coef": 0 if own else 0.01}
    rows = [row(list(each.branch.tokens), advantage=0) for each in ROWS]
    async with open_learner(tiny_model, trainer=trainer, **own) as learner:
        before, after = [(await step(learner, rows))["train/entropy"] for _ in range(2)]
    assert after > before + 0.01
    assert not torch.equal(learner.rank.trainer.trainable["lm_head.weight"], weights(tiny_model)["lm_head.weight"])


@pytest.mark.parametrize("coef", [0, 0.01])
def test_only_a_few_chunks_of_logits_are_alive_at_once(tmp_path, coef):
    vocabulary, tokens = 2**17, 2**14
    model = make_tiny_model(tmp_path, vocab_size=vocabulary, hidden_size=8, num_hidden_layers=1)
    args = config(model=model, trainer={"entropy_coef": coef})
    with memory_trace.tracing(args, Hardware("cuda", "bfloat16"), 1) as tracer:
        chunks = tracer.activations(tokens, recompute=False) / (4 * 2**28)
    assert vocabulary * tokens == 8 * 2**28 and chunks < 3.6
