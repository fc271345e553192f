"""Turns one chunk's logits into logprobs and entropies, both with a gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.trainer.attention import MAX_GRAPHS

_LEAST_LOGPROB = -200.0
"""Its probability is 0 in float32, and unlike -inf it gives 0 when multiplied by that."""


class LogprobsAndEntropy(torch.autograd.Function):
    """Both come from one node, whose backward pass always runs and so frees what it saved.

    With a node of its own, an entropy that the loss leaves out would hold on to every chunk's [chunk, vocabulary].
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, temperatures: Tensor, kept: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`logits` are [chunk, vocabulary], and `kept` is [chunk, width], as `SAMPLING_MASK` has it."""
        logprobs = _as_sampled(logits, targets, temperatures, kept).log_softmax(-1)
        chosen = logprobs.gather(1, targets[:, None])[:, 0]
        logprobs.clamp_(min=_LEAST_LOGPROB)
        entropy = -logprobs.exp().mul_(logprobs).sum(-1)
        ctx.save_for_backward(logprobs, entropy, targets, temperatures)
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_chosen: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor, None, None, None]:
        """By the tempered logits, a logprob's gradient is one_hot - p, and the entropy's is -p (log p + entropy)."""
        logprobs, entropy, targets, temperatures = ctx.saved_tensors
        of_chosen = (torch.zeros_like(entropy) if of_chosen is None else of_chosen / temperatures)[:, None]
        factor = -of_chosen
        if of_entropy is not None:
            factor = (logprobs + entropy[:, None]).mul_(-(of_entropy / temperatures)[:, None]).add_(factor)
        return logprobs.exp().mul_(factor).scatter_add_(1, targets[:, None], of_chosen), None, None, None


def _as_sampled(logits: Tensor, targets: Tensor, temperatures: Tensor, kept: Tensor | None) -> Tensor:
    """Returns the logits of the distribution that each target was drawn from."""
    tempered = logits / temperatures[:, None]
    if kept is None:
        return tempered
    ids = torch.where(kept > 0, kept - 1, targets[:, None])
    kept_logits = tempered.gather(1, ids)
    return tempered.masked_fill_(kept[:, :1] > 0, -torch.inf).scatter_(1, ids, kept_logits)


def _fused_forward(logits: Tensor, targets: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logprobs, the entropies, and what turns a row's tempered logits into logprobs."""
    normalizer = (logits / temperatures[:, None]).logsumexp(-1)
    logprobs = logits / temperatures[:, None] - normalizer[:, None]
    chosen = logits.gather(1, targets[:, None])[:, 0] / temperatures - normalizer
    return chosen, -(logprobs.exp() * logprobs).sum(-1), normalizer


def _fused_backward(logits: Tensor, *columns: Tensor) -> Tensor:
    targets, temperatures, entropy, normalizer, of_chosen, of_entropy = (each[:, None] for each in columns)
    logprobs = logits / temperatures - normalizer
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = is_target * of_chosen - logprobs.exp() * (of_chosen + of_entropy * (logprobs + entropy))
    return (gradient / temperatures).to(logits.dtype)


_compiled = functools.cache(functools.partial(torch.compile, fullgraph=True, dynamic=False))


def _run_compiled(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """One graph serves every count of tokens, with or without autocast."""
    tensors = tuple(tensor.detach().contiguous() for tensor in tensors)
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS), torch.autocast("cuda", enabled=False):
        return _compiled(function)(*tensors)


class FusedLogprobsAndEntropy(torch.autograd.Function):
    """On CUDA, one kernel reads the logits and one writes their gradient, with no float32 copy of either."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        chosen, entropy, normalizer = _run_compiled(_fused_forward, logits, targets, temperatures)
        ctx.save_for_backward(logits, targets, temperatures, entropy, normalizer)
        return chosen, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_chosen: Tensor, of_entropy: Tensor) -> tuple[Tensor, None, None]:
        return _run_compiled(_fused_backward, *ctx.saved_tensors, of_chosen, of_entropy), None, None
