"""A model's logprobs for the trained tokens of a tree, with logits made only there, a chunk at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from harness.algorithms.streams import TEMPERATURES
from harness.config.schema import TrainerConfig
from harness.errors import RunError
from harness.models.experts import Routers, use_autocast_experts
from harness.models.head import logits_of
from harness.models.trees import RecurrentLayers, has_only_causal_attention, tree_inputs, use_tree_attention
from harness.models.vision.families import why_no_vision
from harness.models.vision.tower import Tower
from harness.state import ROUTED_EXPERTS, SAMPLING_MASK
from harness.trainer.attention import BLOCK, causal_attention, chunked_attention, flex_tree_attention
from harness.trainer.context_parallel import ContextGroup
from harness.trainer.packing import Packing, Tree
from harness.trainer.softmax import FusedLogprobsAndEntropy, LogprobsAndEntropy

LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**28}
"""More on a GPU, where each chunk also costs one sum of the output layer's whole gradient."""


class Scores(NamedTuple):
    """Each is [trained tokens]."""

    logprobs: Tensor
    """At the sampling temperature, and among the ids that were kept."""
    entropy: Tensor
    """Of the same distribution."""
    untempered: Tensor | None = None
    """The logprobs at temperature 1, among all ids, with no gradient. An end of a turn has that of all the ends."""


class Scorer(torch.nn.Module):
    """A scorer runs one model over a tree."""

    def __init__(
        self,
        model: PreTrainedModel,
        tower: Tower | None,
        device: torch.device,
        packing: Packing,
        config: TrainerConfig,
        context: dist.DeviceMesh | None,
    ) -> None:
        """The ranks of `context` share each pass."""
        super().__init__()
        self.model = model
        self.tower = tower
        self.recompute = False
        """Whether the next pass keeps no activations, and computes them again for its gradient."""
        self.turn_ends: Tensor | None = None
        """In distillation, the ids that count as one end of a turn. Only then has a pass `Scores.untempered`."""
        self.attention = flex_tree_attention if device.type == "cuda" else chunked_attention
        self.padded_to = math.lcm(4 * BLOCK if device.type == "cuda" else 1, context.size() if context else 1)
        """FlexAttention needs whole blocks, and cuDNN plans its kernel anew for each size."""
        self.logits_per_chunk = LOGITS_PER_CHUNK[device.type]
        self.fused_softmax = FusedLogprobsAndEntropy.apply if device.type == "cuda" else None
        """It serves the tokens whose sampling was not cut."""
        self._device = device
        self._packing = packing
        self._context = ContextGroup(context) if context else None
        self._own = self._context.own if self._context else slice(0, None, 1)
        self.chains_need_no_mask = has_only_causal_attention(model)
        self._recurrent = RecurrentLayers(model)
        self._routers = Routers(model) if config.routing_replay else None
        if packing is not Packing.NONE:
            use_tree_attention(model)
        use_autocast_experts(model)
        for block in self.blocks():
            forward = torch.compile(block.forward) if config.compile else block.forward
            vars(block)["forward"] = self._checkpointed(forward)

    def blocks(self) -> list[torch.nn.Module]:
        """A tower's are left out: ranks run those for their own images, so no collective may wait there."""
        kinds = self.model._no_split_modules or ()
        layers = self.model.get_decoder() if self.tower else self.model
        return [module for module in layers.modules() if type(module).__name__ in kinds]

    def _checkpointed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """transformers' own checkpointing needs train mode, which would switch dropout on."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if self.recompute and torch.is_grad_enabled():
                return checkpoint(forward, *args, use_reentrant=False, **kwargs)
            return forward(*args, **kwargs)

        return run

    def forward(self, tree: Tree) -> Scores:
        """Take their gradient before the next pass."""
        rows, ranks = np.divmod(tree.sources, self._own.step)
        own = np.flatnonzero(ranks == self._own.start)
        hidden = self._hidden(tree)[0, self.tensor(rows[own])]  # [own trained tokens, hidden]
        columns = [hidden, self.tensor(tree.targets[own]), self.tensor(tree.streams[TEMPERATURES][own])]
        if SAMPLING_MASK in tree.streams:
            columns.append(self.tensor(tree.streams[SAMPLING_MASK][own]).long())
        # The chunks' gradients are summed in the dtype of what they share, and FSDP hands out bfloat16.
        head = self.model.get_output_embeddings().named_parameters()
        widened = {name: parameter.float() for name, parameter in head if parameter.requires_grad}
        size = max(1, self.logits_per_chunk // self.model.config.get_text_config().vocab_size)
        if self.fused_softmax and SAMPLING_MASK not in tree.streams:
            size *= 2  # It has the room, and each chunk costs a pass over the head's weights and their gradient.
        # The backward pass begins with the last chunk, so only that one's logits are worth keeping. It is a full one.
        full, rest = divmod(len(own), size)
        sizes = [rest] * (rest > 0 or not full) + [size] * full
        *earlier, last = zip(*(column.split(sizes) for column in columns), strict=True)
        scores = [checkpoint(self._score, widened, *chunk, use_reentrant=False) for chunk in earlier]
        found = [torch.cat(chunks) for chunks in zip(*scores, self._score(widened, *last), strict=True)]
        return Scores(*self._context.joined(found, self.tensor(own), len(tree.sources)) if self._context else found)

    def _hidden(self, tree: Tree) -> Tensor:
        """[1, own tokens, hidden]"""
        if self.tower:
            return self.tower.forward(tree.tokens, tree.pictures, self._inputs(tree), self._own)[0]
        if tree.pictures.shown:
            raise RunError(f"a rollout has images, but {why_no_vision(self.model.name_or_path)}")
        return self.model.base_model(**self._inputs(tree))[0]

    def _inputs(self, tree: Tree) -> dict[str, Any]:
        # In float32, CUDA's own causal attention is dense wherever heads share keys.
        is_fused = self._device.type == "cpu" or torch.is_autocast_enabled(self._device.type)
        is_plain = self._packing is Packing.NONE or (tree.is_chain and self.chains_need_no_mask and is_fused)
        size = len(tree.tokens)
        padding = 0 if self._packing is Packing.NONE else -size % self.padded_to
        own = self._own
        tokens = pad(self.tensor(tree.tokens), (0, padding))[own]
        if self._routers:
            routes = self.tensor(np.ascontiguousarray(tree.input_streams[ROUTED_EXPERTS][own]))
            self._routers.routes = pad(routes, (0, 0, 0, 0, 0, len(tokens) - len(routes)))
        if is_plain and not self._context:
            self._recurrent.row_lengths = None
            return {"input_ids": tokens[None], "use_cache": False}
        row_ends = tree.ends[tree.positions == 0]
        self._recurrent.row_lengths = np.diff(np.union1d(row_ends, [0, size + padding])).tolist()
        positions = pad(self.tensor(tree.positions), (0, padding))
        ends = self.tensor(np.append(tree.ends, np.arange(size, size + padding) + 1))  # Padding sees itself alone.
        attention = causal_attention if is_plain else self.attention(ends, positions)
        if self._context:
            attention = self._context.dividing(attention)
        # Left out of a compiled layer, which would be compiled anew for each mask.
        return tree_inputs(tokens, positions[own], torch.compiler.disable(attention))

    def _score(
        self, head: dict[str, Tensor], hidden: Tensor, targets: Tensor, temperatures: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        logits = logits_of(self.model, hidden, head)  # [chunk, vocabulary]
        if self.fused_softmax and kept is None:
            scores = self.fused_softmax(logits, targets, temperatures)
        else:
            logits = logits.float()
            scores = LogprobsAndEntropy.apply(logits, targets, temperatures, kept)
        if self.turn_ends is None:
            return scores
        with torch.no_grad():
            own = logits.gather(1, targets[:, None])[:, 0].float()
            if self.fused_softmax:
                untempered = self.fused_softmax(logits.detach(), targets, torch.ones_like(temperatures))[0]
            else:
                untempered = own - logits.logsumexp(-1)
            is_end = (targets[:, None] == self.turn_ends).any(-1)
            return *scores, untempered + torch.where(is_end, logits[:, self.turn_ends].float().logsumexp(-1) - own, 0)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)
