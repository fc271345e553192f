"""Chooses how a model's rows may be packed, by trying a small copy, so that no rank need hold the whole model."""

import functools
import logging

import torch
from transformers import PreTrainedModel

from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.head import check_head
from harness.models.loading import empty_model, replace_parameters
from harness.models.trees import RecurrentLayers, enable_trees
from harness.trainer.packing import Packing

log = logging.getLogger(__name__)

_LAYERS = 8
"""Enough to meet each kind of layer."""
_WINDOW = 3
"""Shorter than the branches that `enable_trees` tries."""


def choose_packing(args: Config, device: torch.device) -> Packing:
    """The densest that is exact, for the teacher too. Refuses a model whose logits the trainer cannot repeat."""
    allowed = [_densest(args, name, device) for name in (args.model, args.teacher.model) if name]
    return max(allowed, key=list(Packing).index)


def _densest(args: Config, name: str, device: torch.device) -> Packing:
    model = _stand_in(empty_model(name, args.vision), device)
    check_head(model)
    if not args.trainer.prefix_tree:
        return Packing.NONE
    recurrent = RecurrentLayers(model)
    reason = enable_trees(model, recurrent)
    check_divisible(args, name, reason or ("it has recurrent layers" if recurrent else None))
    if reason:
        log.warning("training row by row, without a prefix tree, as %s", reason)
        return Packing.NONE
    return Packing.ROWS if recurrent else Packing.TREES


def check_divisible(args: Config, name: str, why_no_trees: str | None) -> None:
    if args.trainer.context_parallel > 1 and why_no_trees:
        raise UsageError(f"trainer.context_parallel cannot divide the rows of {name!r}, as {why_no_trees}")


def _stand_in(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """The model's first layers, in which all parameters of one shape share one random tensor."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or []
    if getattr(config, "num_hidden_layers", 0) > _LAYERS and set(kinds) == set(kinds[:_LAYERS]):
        config.num_hidden_layers = _LAYERS
    for holder in (config, *model.get_decoder().modules()):
        if getattr(holder, "sliding_window", None):
            holder.sliding_window = _WINDOW
    generator = torch.Generator(device).manual_seed(0)

    @functools.cache
    def random(shape: torch.Size) -> torch.Tensor:
        values = torch.empty(shape, device=device)
        if len(shape) < 2:
            return values.uniform_(0.25, 0.75, generator=generator)
        return values.normal_(std=shape[-1] ** -0.5, generator=generator)

    replace_parameters(model, lambda parameter: random(parameter.shape))
    return model.to(device)
