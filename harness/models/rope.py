"""Turns `rope_scaling` into changes to a model's config, which transformers and SGLang are both given."""

from typing import Any

from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.files import model_config

_FAMILIES = ("qwen2", "qwen3", "qwen3_moe")
"""For these, a test has seen SGLang and transformers scale alike."""
_DEFAULT_THETA = 10_000.0


def rope_overrides(args: Config) -> dict[str, Any]:
    """They are empty if the model has this scaling already, as a checkpoint that was trained with it has."""
    if not (scaling := args.rope_scaling):
        return {}
    config = model_config(args.model)
    if config.get("model_type") not in _FAMILIES:
        raise UsageError(
            f"rope_scaling is for the families {', '.join(_FAMILIES)}, and {args.model!r} is of another: "
            "write the scaling into its config.json"
        )
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = own.get("rope_theta", config.get("rope_theta", _DEFAULT_THETA))
    overrides = {
        "rope_parameters": scaling.model_dump() | {"rope_theta": theta},
        "max_position_embeddings": int(scaling.factor * scaling.original_max_position_embeddings),
    }
    if overrides.items() <= config.items():
        return {}
    if own.get("rope_type", own.get("type", "default")) != "default":
        raise UsageError(f"rope_scaling is set, but {args.model!r} has a scaling of its own, {own}: remove one")
    return overrides


def context_limit(args: Config) -> int | None:
    """Returns the limit as far as it is known before an engine has started."""
    config = model_config(args.model) | rope_overrides(args)
    return min(filter(None, (args.engine.context_length, config.get("max_position_embeddings"))), default=None)
