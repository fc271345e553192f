"""Divides an update's rows into passes, and the passes among the ranks. It runs once, in the job's process.

Ranks make each pass together and wait for the slowest, so the passes that they make at once should cost alike.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.algorithms.batch import Row
from harness.state.compact import detached, trained_count
from harness.state.prefixes import PrefixTree
from harness.trainer.degrees import Degrees
from harness.trainer.flops import FlopCounter
from harness.trainer.packing import MicroBatch, Packing, filler, inputs_of, length_of, shared_tokens

PASS_COST = 1 / 16
"""What one more pass is taken to cost whatever it holds, as a share of a full one."""
PEAK_COST = 1 / 16
"""The largest pass counts this much more, as it sets how much memory is taken."""


@dataclass(frozen=True)
class Pass:
    """A pass is one micro-batch, with the weight of each row's tokens in the loss."""

    rows: MicroBatch
    weights: list[float]
    flops: float = 0
    is_filler: bool = False
    """A rank with no rows left takes part with a filler, as each pass is a collective."""
    recompute: bool = False
    """Whether it must keep no activations, whatever the config says."""

    def __reduce__(self) -> tuple[object, ...]:
        """A compact row refers to its sample's whole history, of which only its own part should travel."""
        parts = detached([(row.branch, row.streams) for row in self.rows])
        rows = [replace(row, branch=branch, streams=own) for row, (branch, own) in zip(self.rows, parts, strict=True)]
        return Pass, (rows, self.weights, self.flops, self.is_filler, self.recompute)


Share = list[Pass]
"""These are one rank's passes. Every rank has as many."""


@dataclass(frozen=True)
class Planner:
    """A planner knows what a pass may hold and what it costs."""

    budget: int
    """A pass may hold so many tokens, on all its ranks together."""
    degrees: Degrees = field(default_factory=Degrees)
    packing: Packing = Packing.TREES
    flops: FlopCounter = field(default_factory=FlopCounter)

    def shares(self, rows: list[Row], weights: Mapping[int, float] | None = None) -> list[Share]:
        """Returns each rank's. `weights` are by `Row.sequence`. No path is cut: a row beyond the budget goes alone."""
        at_once = self.degrees.data
        passes = [
            Pass(
                batch,
                [weights[row.sequence] for row in batch] if weights else [],
                flops,
                recompute=length_of(batch[0]) > self.budget,
            )
            for batch, flops in self._micro_batches(rows)
        ]
        passes.sort(key=lambda each: -each.flops)
        if missing := -len(passes) % at_once:
            passes += [Pass(filler(rows[0]), [], is_filler=True)] * missing
        if self.degrees.expert > 1:  # A layer that is computed again exchanges its tokens again, which takes all ranks.
            turns = {number // at_once for number, each in enumerate(passes) if each.recompute}
            passes = [replace(each, recompute=number // at_once in turns) for number, each in enumerate(passes)]
        return [passes[rank // self.degrees.context :: at_once] for rank in range(self.degrees.ranks)]

    def _micro_batches(self, rows: list[Row]) -> list[tuple[MicroBatch, float]]:
        prefixes = PrefixTree()
        for row in rows:
            prefixes.add(inputs_of(row))
        ordered = [rows[number] for number in prefixes.depth_first()]
        lengths = list(map(length_of, ordered))
        shared = [0, *(shared_tokens(row, earlier, self.packing) for earlier, row in itertools.pairwise(ordered))]
        unshared = [length - common for length, common in zip(lengths, shared, strict=True)]
        trained = [trained_count(row.branch) for row in ordered]
        as_first = list(map(self.flops.of, itertools.repeat(0), lengths, trained))
        as_later = list(map(self.flops.of, shared, lengths, trained))
        at_once = self.degrees.data
        # Or one rank would get all of a small batch.
        budget = min(self.budget, -(-sum(unshared) // at_once)) if at_once > 1 else self.budget

        def flops_at(cuts: Sequence[int]) -> list[float]:
            return [as_first[start] + sum(as_later[start + 1 : end]) for start, end in itertools.pairwise(cuts)]

        def cost(cuts: Sequence[int]) -> float:
            overhead = self.flops.per_token * budget * PASS_COST
            slowest = sorted(flops_at(cuts), reverse=True)[::at_once]
            return sum(slowest) + overhead * len(slowest) + PEAK_COST * slowest[0]

        cuts: Sequence[int] = range(len(rows) + 1)
        if self.packing is not Packing.NONE:
            ways = (_fullest_cuts, _thriftiest_cuts, _evenest_cuts)
            cuts = min((way(lengths, unshared, budget) for way in ways), key=cost)
        return list(zip((ordered[start:end] for start, end in itertools.pairwise(cuts)), flops_at(cuts), strict=True))


def _fullest_cuts(lengths: list[int], unshared: list[int], budget: int) -> list[int]:
    """Where each micro-batch begins, and where the last ends. Each takes rows while they fit."""
    cuts = []
    size = math.inf
    for number, (length, own) in enumerate(zip(lengths, unshared, strict=True)):
        size += own
        if size > budget:
            cuts.append(number)
            size = length
    return [*cuts, len(lengths)]


def _evenest_cuts(lengths: list[int], unshared: list[int], budget: int) -> list[int]:
    """Makes as few micro-batches as the fullest cuts do, with the smallest budget that allows it."""
    count = len(_fullest_cuts(lengths, unshared, budget))
    least = bisect_left(range(budget), True, key=lambda each: len(_fullest_cuts(lengths, unshared, each)) <= count)
    return _fullest_cuts(lengths, unshared, least)


def _thriftiest_cuts(lengths: list[int], unshared: list[int], budget: int) -> list[int]:
    """Finds the cuts with the least work in all.

    A micro-batch's first row computes anew what it shares with the row before. Between two rollouts that is a prompt,
    and within one a whole history, so it can pay to leave a micro-batch less than full.
    """
    totals = [0, *itertools.accumulate(unshared)]
    waste = np.zeros(len(lengths))  # The least for the rows before each, with a cut there.
    starts = []  # Of the last micro-batch, in the best plan that ends with each row.
    earliest = 0
    least = 0.0
    for last, (length, own) in enumerate(zip(lengths, unshared, strict=True)):
        waste[last] = least + length - own + budget * PASS_COST
        while earliest < last and lengths[earliest] + totals[last + 1] - totals[earliest + 1] > budget:
            earliest += 1
        starts.append(earliest + int(waste[earliest : last + 1].argmin()))
        least = waste[starts[-1]]
    cuts = [len(lengths)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1] - 1])
    return cuts[::-1]
