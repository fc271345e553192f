"""Lets one forward pass hold many sequences. The trainer and the embedded engine share it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from harness.models.files import MASKED_LAYERS
from harness.runtime.error_text import describe

_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba"}


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    module: torch.nn.Module
    scale: float | None
    window: int | None
    """A query sees this many positions, its own among them."""
    sinks: Tensor | None
    """[heads]. One more logit in each softmax, for a key that adds nothing."""


TreeAttention = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]
"""(layer, query, key, value) -> output. It brings its own mask. Tensors are [1, heads, tokens, dim]."""


def _attend(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, queries, dim]
    key: Tensor,  # [1, kv_heads, keys, dim]
    value: Tensor,
    attention_mask: Tensor | None,
    tree_attention: TreeAttention | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module, kwargs.get("scaling"), kwargs.get("sliding_window"), kwargs.get("s_aux"))
    if tree_attention is None:
        assert layer.sinks is None, "SDPA would leave the sinks out"
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    output = tree_attention(layer, query.to(value.dtype), key.to(value.dtype), value)
    return output.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register("token_tree", _attend)
transformers.AttentionMaskInterface.register("token_tree", sdpa_mask)


def use_tree_attention(model: PreTrainedModel) -> None:
    model.set_attn_implementation("token_tree")


def tree_inputs(tokens: Tensor, positions: Tensor, attention: TreeAttention) -> dict[str, Any]:
    """A forward pass's arguments. `tokens` and `positions` are [tokens]."""
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Any 4-D mask stops transformers from building one. `attention` brings its own.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=tokens.device),
        "tree_attention": attention,
        "use_cache": False,
    }


def masked_attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, sees: Tensor) -> Tensor:
    """`sees` is [queries, keys], with the layer's window applied."""
    mask = sees
    if layer.sinks is not None:
        key = pad(key, (0, 0, 0, 1))
        value = pad(value, (0, 0, 0, 1))
        scores = torch.where(mask, 0.0, -torch.inf).expand(len(layer.sinks), -1, -1)
        sinks = layer.sinks[:, None, None].expand(-1, len(mask), 1)
        mask = torch.cat([scores, sinks], dim=2).to(query.dtype)[None]
    return scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, enable_gqa=True)


class RecurrentLayers:
    """A model's convolutions and linear attention, which no mask reaches. They are run on one row at a time.

    transformers can keep packed rows apart only inside optional CUDA kernels, and mixes them silently without those.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.row_lengths: list[int] | None = None
        """Of the pass that is under way."""
        self._modules = [
            module
            for module in model.get_decoder().modules()
            if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        ]
        for module in self._modules:
            vars(module)["forward"] = functools.partial(self._row_by_row, module.forward)

    def __bool__(self) -> bool:
        return bool(self._modules)

    @torch.compiler.disable
    def _row_by_row(self, forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.row_lengths is None:
            return forward(hidden_states, *args, **kwargs)
        kwargs.pop("tree_attention", None)
        kwargs["attention_mask"] = None
        return torch.cat([forward(row, *args, **kwargs) for row in hidden_states.split(self.row_lengths, 1)], 1)


def has_only_causal_attention(model: PreTrainedModel) -> bool:
    """Whether it has no window, no sinks and no recurrent layer."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    is_full = kinds == {"full_attention"} or not (kinds or getattr(config, "sliding_window", None))
    return is_full and model._supports_sdpa


def why_no_mask(model: PreTrainedModel, *, recurrent: bool) -> str | None:
    """What its config holds against tree attention. `recurrent` layers are allowed if rows will share nothing."""
    config = model.config.get_text_config()
    known = MASKED_LAYERS | _RECURRENT_LAYERS if recurrent else MASKED_LAYERS
    if other := set(getattr(config, "layer_types", None) or ()) - known:
        return f"it has {', '.join(sorted(other))} layers"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the sequence's length"
    if getattr(config, "attn_logit_softcapping", None) or not model._can_set_attn_implementation():
        return "its attention takes no custom mask"
    return None


def enable_trees(model: PreTrainedModel, recurrent: RecurrentLayers | None = None) -> str | None:
    """Switch `model` to tree attention, or say why that is not enough."""
    if reason := why_no_mask(model, recurrent=bool(recurrent)):
        return reason
    own_attention = model.config._attn_implementation
    try:
        if _packing_changes_nothing(model, recurrent):
            return None
        reason = "a packed branch does not give the logits that it gives alone"
    except (TypeError, ValueError, RuntimeError) as error:  # It may be any architecture.
        reason = f"a packed pass fails: {describe(error)[:100]}"
    model.set_attn_implementation(own_attention)
    return reason


@torch.no_grad()
def _packing_changes_nothing(model: PreTrainedModel, recurrent: RecurrentLayers | None) -> bool:
    """Whatever the config says, the second of two branches must come out as it does alone."""
    shared = 0 if recurrent else 2
    tokens = torch.arange(5, 15, device=model.device)
    path = torch.tensor([*range(shared), *range(5, 10)], device=model.device)
    positions = torch.tensor([*range(5), *range(shared, shared + 5)], device=model.device)
    sees = torch.ones(10, 10, dtype=torch.bool, device=model.device).tril()
    sees[5:, shared:5] = False

    def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        is_near = positions[:, None] - positions < (layer.window or len(tokens))
        return masked_attention(layer, query, key, value, sees & is_near)

    alone = model(input_ids=tokens[path][None], use_cache=False).logits[0].float()
    use_tree_attention(model)
    if recurrent:
        recurrent.row_lengths = [5, 5]
    packed = model(**tree_inputs(tokens, positions, attention)).logits[0, path].float()
    tolerance = 1e-4 if model.dtype == torch.float32 else 5e-2
    return bool((packed - alone).norm() <= tolerance * alone.norm())
