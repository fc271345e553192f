"""Sums a step's figures over micro-batches, ranks and updates."""

from collections import defaultdict
from typing import Self

import torch

from harness.state import Metrics
from harness.trainer.mesh import Mesh


class Tally:
    """Sums may be tensors until `over_ranks`, so that no pass waits for the GPU."""

    def __init__(self) -> None:
        self._sums: dict[str, list[torch.Tensor | float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, name: str, total: torch.Tensor | float, count: torch.Tensor | float) -> None:
        old_total, old_count = self._sums[name]
        self._sums[name] = [old_total + total, old_count + count]

    def add_each(self, name: str, values: torch.Tensor) -> None:
        self.add(name, values.detach().double().sum(), len(values))

    def add_all(self, other: Self) -> None:
        for name, (total, count) in other._sums.items():
            self.add(name, total, count)

    def over_ranks(self, mesh: Mesh) -> "Tally":
        """A collective. Ranks need not have the same names: one may have had no rows."""
        mine = {name: list(map(float, pair)) for name, pair in self._sums.items()}
        whole = Tally()
        for sums in mesh.of_each_pass(mine):
            for name, (total, count) in sums.items():
                whole.add(name, total, count)
        return whole

    def total(self, name: str) -> float:
        return float(self._sums[name][0])

    def means(self) -> Metrics:
        """Leaves out the figures that counted nothing."""
        return {f"train/{name}": float(total / count) for name, (total, count) in self._sums.items() if count}
