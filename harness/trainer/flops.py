"""Counts the FLOPs that a model needs for some tokens: matrix products and attention, forward and backward."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FlopCounter:
    """A counter has one model's costs. With the defaults, it counts tokens."""

    per_token: float = 1
    per_trained_token: float = 0
    per_pair: float = 0
    """This is for a query and a key, in one layer."""
    full_layers: int = 0
    sliding_layers: int = 0
    window: int = 0

    def of(self, start: int, end: int, trained: int) -> float:
        """Counts the tokens at the positions from `start` to `end` of one row, with `trained` logits."""
        pairs = self.full_layers * (_pairs(end, end) - _pairs(start, start))
        pairs += self.sliding_layers * (_pairs(end, self.window) - _pairs(start, self.window))
        return self.per_token * (end - start) + self.per_trained_token * trained + self.per_pair * pairs


def _pairs(tokens: int, window: int) -> int:
    """Counts the keys that a row's first `tokens` see in all."""
    full = min(tokens, window)
    return full * (full + 1) // 2 + (tokens - full) * window
