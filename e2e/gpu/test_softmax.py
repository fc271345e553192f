"""The fused kernels that turn logits into logprobs and entropies, against plain autograd in float64."""

import pytest
import torch

from e2e.simulated import is_simulated
from harness.trainer.softmax import FusedLogprobsAndEntropy
from tests.helpers.gpu import error, on_ranks

pytestmark = pytest.mark.gpus(1)

VOCABULARY = 1000 if is_simulated() else 151_936


def kernel_errors(dtype, vocabulary):
    """Returns the worst of the logprobs and entropies, and of the gradients, over three counts of tokens."""
    torch.manual_seed(0)
    values, gradients = [], []
    for tokens in (7, 40, 1):
        logits = (5 * torch.randn(tokens, vocabulary)).to(dtype)
        targets, temperatures = torch.randint(vocabulary, (tokens,)), 0.5 + torch.rand(tokens)
        weights = torch.randn(2, tokens)
        exact, ours = logits.double().requires_grad_(), logits.cuda().requires_grad_()
        sampled = torch.distributions.Categorical(logits=exact / temperatures[:, None])
        expected = torch.stack([sampled.log_prob(targets), sampled.entropy()])
        found = torch.stack(FusedLogprobsAndEntropy.apply(ours, targets.cuda(), temperatures.cuda()))
        expected.backward(weights.double())
        found.backward(weights.cuda())
        values.append(float((found.detach().cpu() - expected.detach()).abs().max()))
        gradients.append(error(ours.grad.cpu(), exact.grad))
    return max(values), max(gradients)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)], ids=str)
def test_the_kernels_are_a_softmax_in_float32(dtype, rounding, record_property):
    [(values, gradients)] = on_ranks(1, kernel_errors, dtype, VOCABULARY)
    record_property("error", [values, gradients])
    assert values < 5e-5 and gradients < rounding
