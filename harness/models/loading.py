"""Loads a causal LM whose attention can follow a token tree. The trainer and the embedded engine share it."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from harness.errors import UsageError, describe

_LOADING = threading.Lock()  # from_pretrained changes torch's default dtype for the whole process.

TreeAttention = Callable[[torch.nn.Module, torch.Tensor, torch.Tensor, torch.Tensor, float | None], torch.Tensor]
"""(layer, query, key, value, scale) -> output. It brings its own mask. Tensors are [1, heads, tokens, dim]."""


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, queries, dim]
    key: torch.Tensor,  # [1, kv_heads, keys, dim]
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree_attention: TreeAttention | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if tree_attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    output = tree_attention(module, query.to(value.dtype), key.to(value.dtype), value, kwargs.get("scaling"))
    return output.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register("token_tree", _attend)
transformers.AttentionMaskInterface.register("token_tree", sdpa_mask)


def tree_inputs(tokens: torch.Tensor, positions: torch.Tensor, attention: TreeAttention) -> dict[str, Any]:
    """A forward pass's arguments. `tokens` and `positions` are [tokens]."""
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Any 4-D mask stops transformers from building one. `attention` brings its own.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=tokens.device),
        "tree_attention": attention,
        "use_cache": False,
    }


def load_model(name: str, dtype: torch.dtype) -> PreTrainedModel:
    """In eval mode for good: dropout would make the trainer's logprobs differ from the engine's."""
    transformers.logging.disable_progress_bar()
    try:
        with _LOADING:
            model, info = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
    except Exception as error:
        raise UsageError(f"cannot load the model {name!r}: {describe(error)[:300]}") from None
    if info["missing_keys"]:
        raise UsageError(f"the model {name!r} lacks weights, such as {min(info['missing_keys'])}")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA would leave the cap out.
    return model.eval()


def enable_trees(model: PreTrainedModel) -> str | None:
    """Switch `model` to tree attention, or say why a mask is not enough for it."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := kinds - {"full_attention"}:
        return f"it has {', '.join(sorted(other))} layers"
    if not kinds and getattr(config, "sliding_window", None):
        return "it has sliding-window attention"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the sequence's length"
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return "its attention takes no custom mask"
    model.set_attn_implementation("token_tree")
    if _a_fork_changes_nothing(model):
        return None
    model.set_attn_implementation("sdpa")
    return "a packed branch does not give the logits that it gives alone"


@torch.no_grad()
def _a_fork_changes_nothing(model: PreTrainedModel) -> bool:
    """Whatever the config says, the second of two branches must come out as it does alone."""
    tokens = torch.tensor([5, 6, 7, 8, 9, 10, 11], device=model.device)
    path = torch.tensor([0, 1, 5, 6], device=model.device)
    mask = torch.ones(7, 7, dtype=torch.bool, device=model.device).tril()
    mask[5:, 2:5] = False
    positions = torch.tensor([0, 1, 2, 3, 4, 2, 3], device=model.device)

    def attend(
        layer: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)

    alone = model(input_ids=tokens[path][None], use_cache=False).logits[0].float()
    packed = model(**tree_inputs(tokens, positions, attend)).logits[0, path].float()
    tolerance = 1e-4 if model.dtype == torch.float32 else 5e-2
    return bool((packed - alone).norm() <= tolerance * alone.norm())
