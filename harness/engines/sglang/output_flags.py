"""Tells the flags of SGLang that change what a model outputs from those that size, place or speed up a server."""

import re
from collections.abc import Mapping
from typing import Any

_KINDS = {
    "the weights": r"model|model_(path|impl|config_parser|loader_extra_config)|revision|load_format|.*lora_paths?",
    "their precision": r".*(dtype|quant|precision).*|enable_.*(fp32|tf32|fp4|int8).*|kt_(weight_path|method)",
    "the architecture": r"json_model_override_args|training_free_loop|.*_loop_.*|dllm_algorithm.*|forward_hooks",
    "the input": r"context_length|allow_auto_truncate|mm_process_config|enable_hisparse|hisparse_config",
    "sampling": r"sampling_defaults|preferred_sampling_params|speculative_accept_threshold.*|enable_watermark",
    "any of those, from a file": r"config",
}
_CHANGES_THE_OUTPUT = re.compile("|".join(_KINDS.values()))


def output_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags` are those asked for, or those that a server reports. A choice of kernel counts as rounding."""
    given = (name for name in sorted(flags) if flags[name] is not None and flags[name] is not False)
    return {name: flags[name] for name in given if _CHANGES_THE_OUTPUT.fullmatch(name)}
