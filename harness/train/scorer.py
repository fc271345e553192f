"""A model's logprobs for the trained tokens of a tree, with logits made only there, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from harness.errors import UsageError
from harness.models.loading import tree_inputs
from harness.train.attention import BLOCK, chunked_attention, flex_tree_attention
from harness.train.packing import Tree

LOGITS_PER_CHUNK = 2**25


class Scorer(torch.nn.Module):
    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.recompute, self.uses_flex = False, device.type == "cuda"
        self._device = device
        for block in self.blocks():
            vars(block)["forward"] = self._checkpointed(block.forward)
        self._check_head()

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

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        config = self.model.config.get_text_config()
        logits = self.model.get_output_embeddings()(hidden).float()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        logits = logits if scale == 1 else logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits

    @torch.no_grad()
    def _check_head(self) -> None:
        tokens = torch.arange(5, 9, device=self.model.device)[None]
        ours = self._logits(self.model.base_model(input_ids=tokens, use_cache=False)[0])
        if not torch.allclose(ours, self.model(input_ids=tokens, use_cache=False).logits, rtol=1e-3, atol=1e-4):
            raise UsageError(f"{type(self.model).__name__} makes its logits in a way that the trainer cannot repeat")

    def forward(self, tree: Tree) -> tuple[torch.Tensor, torch.Tensor]:
        """Logprobs and entropies, each [trained tokens]."""
        device = self._device
        tokens, positions, ends, sources, targets, temperatures = (
            torch.from_numpy(values).to(device)
            for values in (
                tree.tokens,
                tree.positions,
                tree.ends,
                tree.sources,
                tree.targets,
                tree.temperatures,
            )
        )
        if tree.is_chain:
            inputs = {"input_ids": tokens[None], "use_cache": False}
        elif self.uses_flex:
            # Padding tokens see themselves alone. Coarse sizes keep recompilation rare.
            extra = -len(tokens) % (4 * BLOCK)
            ends = torch.cat([ends, torch.arange(len(ends) + 1, len(ends) + extra + 1, device=device)])
            attention = flex_tree_attention(ends)
            inputs = tree_inputs(pad(tokens, (0, extra)), pad(positions, (0, extra)), attention)
        else:
            inputs = tree_inputs(tokens, positions, chunked_attention(ends))
        hidden = self.model.base_model(**inputs)[0][0, sources]
        size = max(1, LOGITS_PER_CHUNK // self.model.config.get_text_config().vocab_size)
        chunks = list(zip(hidden.split(size), targets.split(size), temperatures.split(size), strict=True))
        scores = [checkpoint(self._score, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        logprobs, entropies = zip(*scores, self._score(*chunks[-1]), strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _score(self, hidden: torch.Tensor, targets: torch.Tensor, temperatures: torch.Tensor) -> Any:
        logprobs = torch.log_softmax(self._logits(hidden) / temperatures[:, None], dim=-1)
        with torch.no_grad():
            entropies = -(logprobs.exp() * logprobs).nansum(-1)
        return logprobs.gather(1, targets[:, None])[:, 0], entropies
