"""Context parallelism, after DeepSpeed-Ulysses: ranks share the tokens of a pass, and in attention its heads.

Tokens are dealt in turn and not in runs, so that each rank gets as many trained ones. Every rank ends with the scores
of all tokens and computes the same loss, whose gradient goes back through its own. So no loss knows of the division.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.models.trees import Layer, TreeAttention


class _AllToAll(torch.autograd.Function):
    """Part i of the first axis goes to rank i, and what rank i sends takes its place."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class ContextGroup:
    """These are the ranks that share a pass. The count of its tokens is a multiple of theirs."""

    def __init__(self, mesh: dist.DeviceMesh) -> None:
        self._group = mesh.get_group()
        self._size = mesh.size()
        self._place = mesh.get_local_rank()
        self.own = slice(self._place, None, self._size)
        """This selects the rank's own tokens."""

    def dividing(self, attention: TreeAttention) -> TreeAttention:
        """Returns the attention for this rank's tokens, from one for the whole pass."""

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if (copies := self._size // math.gcd(self._size, key.shape[1])) > 1:  # Ranks that need one head of keys.
                key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
            if layer.sinks is not None:
                layer = replace(layer, sinks=layer.sinks.chunk(self._size)[self._place])
            return self._to_tokens(attention(layer, *map(self._to_heads, (query, key, value))))

        return attend

    def _to_heads(self, values: Tensor) -> Tensor:
        """[1, heads, own tokens, dim] -> [1, own heads, tokens, dim]"""
        received = _AllToAll.apply(values[0].unflatten(0, (self._size, -1)), self._group)
        return received.permute(2, 0, 1, 3).flatten(0, 1).contiguous().transpose(0, 1)[None]

    def _to_tokens(self, values: Tensor) -> Tensor:
        """[1, own heads, tokens, dim] -> [1, heads, own tokens, dim]"""
        parts = values[0].unflatten(1, (-1, self._size)).permute(2, 0, 1, 3)
        return _AllToAll.apply(parts, self._group).flatten(0, 1)[None]

    def joined(self, columns: list[Tensor], places: Tensor, count: int) -> list[Tensor]:
        """Returns columns of `count` values, of which this rank has those at `places`, and the others the rest."""
        whole = columns[0].new_zeros(len(columns), count).index_copy_(1, places, torch.stack(columns).detach())
        dist.all_reduce(whole, group=self._group)
        return [theirs.index_copy(0, places, own) for theirs, own in zip(whole, columns, strict=True)]
