"""Attention over a tree, in which token i sees token j when j <= i < ends[j], and j is within the layer's window."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from harness.models.trees import Layer, TreeAttention, masked_attention

BLOCK = 128
CPU_QUERIES = 192
MAX_GRAPHS = 256
"""Each shape of heads needs a graph with gradients and one without, and Dynamo's own limit is 8."""


def causal_attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """This serves a tree with no fork, in a layer with no window and no sinks."""
    return scaled_dot_product_attention(query, key, value, is_causal=True, scale=layer.scale, enable_gqa=True)


def chunked_attention(ends: Tensor, positions: Tensor) -> TreeAttention:
    """On a CPU, each run of queries attends only to the keys that one of them sees."""

    @functools.cache
    def chunks(window: int | None) -> list[tuple[Tensor, Tensor]]:
        found = []
        for queries in torch.arange(len(ends)).split(CPU_QUERIES):
            keys = (ends[: queries[-1] + 1] > queries[0]).nonzero()[:, 0]
            sees = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
            if window:
                sees &= positions[queries, None] - positions[keys] < window
            seen = sees.any(0)
            found.append((keys[seen], sees[:, seen]))
        return found

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = [
            masked_attention(layer, part, key.index_select(2, keys), value.index_select(2, keys), sees)
            for part, (keys, sees) in zip(query.split(CPU_QUERIES, 2), chunks(layer.window), strict=True)
        ]
        return torch.cat(outputs, 2)

    return attend


class TreeBlocks(NamedTuple):
    """A tree's mask, as FlexAttention reads it. The count of tokens is a multiple of BLOCK."""

    ends: Tensor
    positions: Tensor
    reach: Tensor
    """For each key, the first position from which it is out of the window."""
    listed: tuple[Tensor, ...]
    """`BlockMask`'s lists of blocks, in its order."""

    @classmethod
    def of(cls, ends: Tensor, positions: Tensor, window: int | None) -> Self:
        reach = positions + (window or len(ends))
        blocks = ends.view(-1, BLOCK)
        query = torch.arange(len(blocks), device=ends.device)[:, None]
        key = query.T
        first, last = positions.view(-1, BLOCK).aminmax(dim=1)
        nearest, farthest = reach.view(-1, BLOCK).aminmax(dim=1)
        # For each pair of blocks: whether some query may see some key, and whether every query sees every key.
        some = (key <= query) & (blocks.amax(1)[None] > query * BLOCK) & (first[:, None] < farthest)
        every = (key < query) & (blocks.amin(1)[None] >= (query + 1) * BLOCK) & (last[:, None] < nearest)
        listed = []
        for chosen in (some & ~every, every, (some & ~every).T, every.T):
            order = chosen.int().argsort(dim=1, descending=True, stable=True)
            listed += [chosen.sum(1).int()[None, None], order.int().contiguous()[None, None]]
        return cls(ends, positions, reach, tuple(listed))

    def block_mask(self) -> BlockMask:
        ends, positions, reach, listed = self

        def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (j <= i) & (i < ends[j]) & (positions[i] < reach[j])

        arguments: Any = ((len(ends), len(ends)), *listed, (BLOCK, BLOCK), sees)
        return BlockMask(*arguments)


def _flex(
    query: Tensor, key: Tensor, value: Tensor, blocks: TreeBlocks, scale: float | None, sinks: Tensor | None
) -> Tensor:
    options: Any = {"IS_DIVISIBLE": True}  # Inductor cannot see this in a dynamic size, and would check bounds.
    output, extras = flex_attention(
        query,
        key,
        value,
        block_mask=blocks.block_mask(),
        scale=scale,
        enable_gqa=True,
        kernel_options=options,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is None or extras.lse is None:
        return output
    kept = torch.sigmoid(extras.lse - sinks[:, None])  # [1, heads, tokens]: what the sink leaves to the keys
    return output * kept[..., None].to(output.dtype)


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    """Where it cannot compile, it raises: FlexAttention would otherwise run dense, in memory that no card has."""
    return torch.compile(_flex, fullgraph=True, dynamic=False)


def flex_tree_attention(ends: Tensor, positions: Tensor) -> TreeAttention:
    """On CUDA, one compiled kernel serves every size and window."""

    @functools.cache
    def blocks(window: int | None) -> TreeBlocks:
        made = TreeBlocks.of(ends, positions, window)
        for tensor in made[:3]:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        for tensor in made.listed:
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(2, tensor.ndim)))
        return made

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for tensor in (query, key, value):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
            return _compiled_flex()(query, key, value, blocks(layer.window), layer.scale, layer.sinks)

    return attend
