"""How fast a step was. FLOPs are those that the model needs: recomputation, padding and waiting count as waste."""

import torch
from transformers import PreTrainedModel

from harness.models.experts import is_experts
from harness.trainer.flops import FlopCounter

_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}
"""NVIDIA's figures for dense bfloat16. The first that a card's name contains is its own."""


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for card, tflops in _PEAK_TFLOPS.items() if card in name), None)


def flop_counter(model: PreTrainedModel) -> FlopCounter:
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 0)
    window = getattr(config, "sliding_window", None)
    only_kind = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [only_kind] * config.num_hidden_layers
    return FlopCounter(
        per_token=_per_token(model.get_decoder(), config),
        per_trained_token=_per_token(model.get_output_embeddings(), config),
        per_pair=12 * heads * (getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)),
        full_layers=kinds.count("full_attention"),
        sliding_layers=kinds.count("sliding_attention"),
        window=window or 0,
    )


def _per_token(part: torch.nn.Module, config: object) -> float:
    """A weight costs 2 forward, 2 for its input's gradient, and 2 for its own, if it has one."""
    flops = 0.0
    for module in part.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim < 2 or name.endswith("bias") or isinstance(module, torch.nn.Embedding):
                continue
            used = getattr(config, "num_experts_per_tok", 1) / len(weight) if is_experts(module) else 1
            flops += (6 if weight.requires_grad else 4) * weight.numel() * used
    return flops
