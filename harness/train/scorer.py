"""A model's logprobs for the trained tokens of a tree, with logits made only there, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from harness.algorithms.streams import TEMPERATURES
from harness.models.head import check_head, logits_of
from harness.models.loading import tree_inputs
from harness.train.attention import BLOCK, chunked_attention, flex_tree_attention
from harness.train.packing import Tree

LOGITS_PER_CHUNK = 2**25


class Scorer(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.recompute = False
        """Whether the next pass keeps no activations, and computes them again for its gradient."""
        self.uses_flex = device.type == "cuda"
        self._device = device
        for block in self.blocks():
            vars(block)["forward"] = self._checkpointed(block.forward)
        check_head(model)

    def blocks(self) -> list[torch.nn.Module]:
        kinds = self.model._no_split_modules or ()
        return [module for module in self.model.modules() if type(module).__name__ in kinds]

    def _checkpointed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """transformers' own checkpointing needs train mode, which would switch dropout on."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if self.recompute and torch.is_grad_enabled():
                return checkpoint(forward, *args, use_reentrant=False, **kwargs)
            return forward(*args, **kwargs)

        return run

    def forward(self, tree: Tree) -> tuple[torch.Tensor, torch.Tensor]:
        """Logprobs and entropies, each [trained tokens]."""
        hidden = self.model.base_model(**self._inputs(tree))[0]  # [1, tokens, hidden]
        hidden = hidden[0, self._tensor(tree.sources)]  # [trained tokens, hidden]
        targets = self._tensor(tree.targets)
        temperatures = self._tensor(tree.streams[TEMPERATURES])
        size = max(1, LOGITS_PER_CHUNK // self.model.config.get_text_config().vocab_size)
        *earlier, last = zip(hidden.split(size), targets.split(size), temperatures.split(size), strict=True)
        # The backward pass begins with the last chunk, so only that one's logits are worth keeping.
        scores = [checkpoint(self._score, *chunk, use_reentrant=False) for chunk in earlier]
        logprobs, entropies = zip(*scores, self._score(*last), strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _inputs(self, tree: Tree) -> dict[str, Any]:
        tokens = self._tensor(tree.tokens)
        if tree.is_chain:
            return {"input_ids": tokens[None], "use_cache": False}
        positions = self._tensor(tree.positions)
        ends = self._tensor(tree.ends)
        if not self.uses_flex:
            return tree_inputs(tokens, positions, chunked_attention(ends))
        # Padding tokens see themselves alone. Coarse sizes keep recompilation rare.
        padding = -len(tokens) % (4 * BLOCK)
        ends = torch.cat([ends, torch.arange(len(ends) + 1, len(ends) + padding + 1, device=self._device)])
        return tree_inputs(pad(tokens, (0, padding)), pad(positions, (0, padding)), flex_tree_attention(ends))

    def _score(
        self, hidden: torch.Tensor, targets: torch.Tensor, temperatures: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = torch.log_softmax(logits_of(self.model, hidden) / temperatures[:, None], dim=-1)  # [chunk, vocab]
        with torch.no_grad():
            entropies = -(logprobs.exp() * logprobs).nansum(-1)
        return logprobs.gather(1, targets[:, None])[:, 0], entropies

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device)
