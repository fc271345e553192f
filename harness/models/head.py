"""From hidden states to logits, apart from the model's forward pass, so that only some tokens need logits."""

import torch
from transformers import PreTrainedModel

from harness.errors import UsageError


def logits_of(model: PreTrainedModel, hidden: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
    """[..., hidden] -> [..., vocabulary], in float32, scaled and capped as the model's family does.

    `weights` stand in for the output layer's parameters of those names.
    """
    config = model.config.get_text_config()
    logits = torch.func.functional_call(model.get_output_embeddings(), weights, hidden).float()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


@torch.no_grad()
def check_head(model: PreTrainedModel) -> None:
    """Refuse a family that `logits_of` gets wrong."""
    tokens = torch.arange(5, 9, device=model.device)[None]
    ours = logits_of(model, model.base_model(input_ids=tokens, use_cache=False)[0], {})
    if not torch.allclose(ours, model(input_ids=tokens, use_cache=False).logits, rtol=1e-3, atol=1e-4):
        raise UsageError(f"{type(model).__name__} makes its logits in a way that the trainer cannot repeat")
