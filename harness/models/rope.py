"""Turns `rope_scaling` into changes to a model's config, which transformers and SGLang are both given."""

from typing import Any

from harness.config.schema import Config, RopeScalingConfig
from harness.errors import UsageError
from harness.models.files import model_config

_FAMILIES = ("qwen2", "qwen3", "qwen3_moe")
"""For these, a test has seen SGLang and transformers scale alike."""
_DEFAULT_THETA = 10_000.0


def rope_overrides(args: Config) -> dict[str, Any]:
    """The model may have this scaling already, as a checkpoint that was trained with it has."""
    if not (scaling := args.rope_scaling):
        return {}
    config = model_config(args.model)
    if config.get("model_type") not in _FAMILIES:
        raise UsageError(
            f"rope_scaling is for the families {', '.join(_FAMILIES)}, and {args.model!r} is of another: "
            "write the scaling into its config.json"
        )
    if yarn_of(config) != scaling.model_dump() and (own := _rope_of(config))["rope_type"] != "default":
        raise UsageError(f"rope_scaling is set, but {args.model!r} has a scaling of its own, {own}: remove one")
    return {
        "rope_parameters": _rope_of(config) | scaling.model_dump(),
        "max_position_embeddings": int(scaling.factor * scaling.original_max_position_embeddings),
    }


def with_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Writes `rope_overrides` into a config in its own spelling: transformers 4 passes over `rope_parameters`."""
    if not overrides:
        return config
    rope = overrides["rope_parameters"]
    changed = config | {"max_position_embeddings": overrides["max_position_embeddings"]}
    if yarn_of(config):  # It has this scaling already.
        return changed
    if "rope_parameters" in config:
        changed["rope_parameters"] = rope
    if "rope_parameters" not in config or not config.keys().isdisjoint(("rope_theta", "rope_scaling")):
        changed["rope_theta"] = rope["rope_theta"]
        changed["rope_scaling"] = {key: rope[key] for key in RopeScalingConfig.model_fields}
    return changed


def yarn_of(config: dict[str, Any]) -> dict[str, Any] | None:
    """Returns a config's scaling with the keys of `rope_scaling`, if it is YaRN."""
    own = _rope_of(config)
    if own["rope_type"] != "yarn":
        return None
    defaults = {"factor": 1, "original_max_position_embeddings": config.get("max_position_embeddings", 0)}
    return {key: (defaults | own)[key] for key in RopeScalingConfig.model_fields}


def _rope_of(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 and 5 spell it differently."""
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_type": own.get("type", "default"), "rope_theta": config.get("rope_theta", _DEFAULT_THETA)} | own


def context_limit(args: Config) -> int | None:
    """Returns the limit as far as it is known before an engine has started."""
    config = model_config(args.model) | rope_overrides(args)
    return min(filter(None, (args.engine.context_length, config.get("max_position_embeddings"))), default=None)
