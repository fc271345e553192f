"""Attention over a tree, in which token i sees token j when j <= i < ends[j], and j is within the layer's window."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from harness.models.trees import Layer, TreeAttention, masked_attention

BLOCK = 128
CPU_QUERIES = 192


def chunked_attention(ends: Tensor, positions: Tensor) -> TreeAttention:
    """For CPUs: each run of queries attends only to the keys that one of them sees."""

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


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def flex_tree_attention(ends: Tensor, positions: Tensor) -> TreeAttention:
    masks = functools.cache(functools.partial(block_mask, ends, positions))

    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options = {"block_mask": masks(layer.window), "scale": layer.scale, "enable_gqa": True}
        if layer.sinks is None:
            return _compiled_flex()(query, key, value, **options)
        output, sums = _compiled_flex()(query, key, value, **options, return_aux=AuxRequest(lse=True))
        kept = torch.sigmoid(sums.lse - layer.sinks[:, None])  # [1, heads, tokens]: what the sink leaves to the keys
        return output * kept[..., None].to(output.dtype)

    return attend


def block_mask(ends: Tensor, positions: Tensor, window: int | None) -> BlockMask:
    """The count of tokens is a multiple of BLOCK."""
    blocks = ends.view(-1, BLOCK)
    query = torch.arange(len(blocks), device=ends.device)[:, None]
    key = query.T
    # For each pair of blocks: whether some query may see some key, and whether every query sees every key.
    some = (key <= query) & (blocks.amax(1)[None] > query * BLOCK)
    every = (key < query) & (blocks.amin(1)[None] >= (query + 1) * BLOCK)
    if window:
        first, last = positions.view(-1, BLOCK).aminmax(dim=1)
        some &= first[:, None] - last < window
        every &= last[:, None] - first < window

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = chosen.int().argsort(dim=1, descending=True, stable=True)
        return chosen.sum(1).int()[None, None], order.int()[None, None]

    def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        is_ancestor = (j <= i) & (i < ends[j])
        return is_ancestor & (positions[i] - positions[j] < window) if window else is_ancestor

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=BLOCK, mask_mod=sees)
