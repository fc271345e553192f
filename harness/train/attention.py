"""Attention over a tree, in which token i sees token j when j <= i < ends[j]."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from harness.models.loading import TreeAttention

BLOCK = 128
CPU_QUERIES = 192


def chunked_attention(ends: Tensor) -> TreeAttention:
    """For CPUs: each run of queries attends only to the keys that one of them sees."""
    chunks = []
    for queries in torch.arange(len(ends)).split(CPU_QUERIES):
        keys = (ends[: queries[-1] + 1] > queries[0]).nonzero()[:, 0]
        chunks.append((keys, (keys <= queries[:, None]) & (queries[:, None] < ends[keys])))

    def attend(layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs = [
            scaled_dot_product_attention(
                part,
                key.index_select(2, keys),
                value.index_select(2, keys),
                sees,
                scale=scale,
                enable_gqa=True,
            )
            for part, (keys, sees) in zip(query.split(CPU_QUERIES, 2), chunks, strict=True)
        ]
        return torch.cat(outputs, 2)

    return attend


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    return torch.compile(flex_attention)


def flex_tree_attention(ends: Tensor) -> TreeAttention:
    mask = block_mask(ends)

    def attend(layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return _compiled_flex()(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)

    return attend


def block_mask(ends: Tensor) -> BlockMask:
    """The count of tokens is a multiple of BLOCK."""
    blocks = ends.view(-1, BLOCK)
    query = torch.arange(len(blocks), device=ends.device)[:, None]
    key = query.T
    # For each pair of blocks: whether some query sees some key, and whether every query sees every key.
    some = (key <= query) & (blocks.amax(1)[None] > query * BLOCK)
    every = (key < query) & (blocks.amin(1)[None] >= (query + 1) * BLOCK)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = chosen.int().argsort(dim=1, descending=True, stable=True)
        return chosen.sum(1).int()[None, None], order.int()[None, None]

    def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i < ends[j])

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=BLOCK, mask_mod=sees)
