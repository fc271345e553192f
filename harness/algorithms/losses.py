"""Per-token losses. Every tensor is [trained tokens]; the trainer takes their mean over the whole batch."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    free, bounded = -ratio * advantages, -ratio.clamp(1 - low, 1 + high) * advantages
    return torch.maximum(free, bounded), bounded > free


def clipped(
    new: Tensor, old: Tensor, advantages: Tensor, rows: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's objective with DAPO's separate bounds. Returns the loss, and where the clip acted."""
    return _surrogate(_ratio(new - old), advantages, low, high)


def cispo(new: Tensor, old: Tensor, advantages: Tensor, rows: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """MiniMax-M1: the ratio is a clipped weight, so that every token keeps a gradient."""
    ratio = _ratio(new - old).detach()
    weight = ratio.clamp(1 - low, 1 + high)
    return -weight * advantages * new, weight != ratio


def gspo(new: Tensor, old: Tensor, advantages: Tensor, rows: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """GSPO: one ratio for a whole row, the geometric mean of its tokens' ratios."""
    lengths = torch.bincount(rows)
    sums = new.new_zeros(len(lengths)).index_add(0, rows, new - old)
    return _surrogate(_ratio(sums[rows] / lengths[rows]), advantages, low, high)


def kl(new: Tensor, reference: Tensor) -> Tensor:
    """The estimator in the GRPO paper, which is never negative."""
    return _ratio(reference - new) - (reference - new) - 1


LOSSES = {"clipped": clipped, "cispo": cispo, "gspo": gspo}
