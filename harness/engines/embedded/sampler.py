"""Draws one token, with SGLang's logprob convention."""

import torch

from harness.engines.protocol import Sampling


def sample(logits: torch.Tensor, sampling: Sampling, uniform: float) -> tuple[int, float]:
    """`uniform` is the request's own next random number, so batch neighbours change nothing."""
    logprobs = torch.log_softmax(logits.float() / (sampling.temperature or 1.0), dim=-1)
    if sampling.temperature == 0:
        token = logprobs.argmax()
        return int(token), float(logprobs[token])
    weights = logprobs.exp()
    order = None
    if sampling.top_p < 1 or sampling.top_k > 0:
        weights, order = weights.topk(min(sampling.top_k, len(weights)) if sampling.top_k > 0 else len(weights))
        weights = weights * (weights.cumsum(0) - weights <= sampling.top_p)
    totals = weights.cumsum(0, dtype=torch.float64)
    if not totals[-1] > 0:
        raise ValueError("the model's logits are not finite")
    token = torch.searchsorted(totals, totals[-1] * uniform, right=True)
    token = token if order is None else order[token]
    return int(token), float(logprobs[token])
