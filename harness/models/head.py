"""From hidden states to logits, apart from the model's forward pass, so that only some tokens need logits."""

import functools
from typing import Any

import torch
from transformers import PreTrainedModel

from harness.errors import UsageError


def logits_of(model: PreTrainedModel, hidden: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
    """[..., hidden] -> [..., vocabulary], scaled and capped as the model's family does. Compute on them in float32.

    `weights` stand in for the output layer's parameters of those names.
    """
    config = model.config.get_text_config()
    logits = torch.func.functional_call(model.get_output_embeddings(), weights, hidden)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits.float() * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits.float() / cap) * cap
    return logits


class _Float32Product(torch.autograd.Function):
    """`hidden @ weight.T` of bfloat16 matrices, whose sums are not rounded to bfloat16. It is what SGLang computes."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            # Only CUDA has this product, which is as fast as a plain one in bfloat16.
            return torch.mm(hidden, weight.T, torch.float32) if hidden.is_cuda else hidden.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        hidden, weight = ctx.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ hidden if ctx.needs_input_grad[1] else None


def _float32_linear(layer: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else layer.weight.dtype
    rows = hidden.reshape(-1, layer.in_features).to(dtype)
    logits = _Float32Product.apply(rows, layer.weight.to(dtype)).view(*hidden.shape[:-1], -1)
    return logits if layer.bias is None else logits + layer.bias


def use_float32_logits(model: PreTrainedModel) -> None:
    layer = model.get_output_embeddings()
    vars(layer)["forward"] = functools.partial(_float32_linear, layer)


@torch.no_grad()
def check_head(model: PreTrainedModel) -> None:
    """Refuse a family that `logits_of` gets wrong."""
    tokens = torch.arange(5, 9, device=model.device)[None]
    ours = logits_of(model, model.base_model(input_ids=tokens, use_cache=False)[0], {}).float()
    if not torch.allclose(ours, model(input_ids=tokens, use_cache=False).logits, rtol=1e-3, atol=1e-4):
        raise UsageError(f"{type(model).__name__} makes its logits in a way that the trainer cannot repeat")
