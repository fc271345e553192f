"""A tree's attention mask. Token i sees token j when j <= i < ends[j]."""

import torch
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128


def dense_mask(ends: torch.Tensor) -> torch.Tensor:
    index = torch.arange(len(ends), device=ends.device)
    return (index[None] <= index[:, None]) & (index[:, None] < ends[None])


def block_mask(ends: torch.Tensor) -> BlockMask:
    """Built a block at a time, so that memory is not quadratic in tokens. Their count is a multiple of BLOCK."""
    blocks = ends.view(-1, BLOCK)
    query = torch.arange(len(blocks), device=ends.device)[:, None]
    key = query.T
    some = (key <= query) & (blocks.amax(1)[None] > query * BLOCK)
    every = (key < query) & (blocks.amin(1)[None] >= (query + 1) * BLOCK)

    def listed(chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        order = chosen.int().argsort(dim=1, descending=True, stable=True)
        return chosen.sum(1).int()[None, None], order.int()[None, None]

    def sees(batch: torch.Tensor, head: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return (j <= i) & (i < ends[j])

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=BLOCK, mask_mod=sees)
