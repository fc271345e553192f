"""Decides how weights reach a training job's servers, and which flags the servers need for that."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from harness.config.schema import Config
from harness.errors import UsageError
from harness.hardware.devices import takes_turns
from harness.models.files import expert_count, model_config

_ADAPTER_FAMILIES = ("llama", "qwen3", "qwen3_moe", "gemma3_text", "glm4")
"""Those whose adapters the conformance suite has seen SGLang apply. Of others, it may skip layers without a word."""
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
_MLP = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}
_FUSED_WITH = {"q_proj": "v_proj", "k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
"""SGLang applies the adapter of each of these only together with its partner's."""


def weight_transfer(args: Config) -> Literal["disk", "broadcast", "adapter"]:
    asked = args.engine.weight_transfer
    obstacle = _why_no_adapter(args)
    if asked == "adapter" and obstacle:
        raise UsageError(f"engine.weight_transfer = 'adapter' cannot be used, as {obstacle}")
    if asked != "auto":
        return asked
    if args.engine.urls:
        return "disk"
    if not obstacle:
        return "adapter"
    # Only a cluster's own servers are sure to have GPUs apart from the trainer's, as a broadcast needs.
    return "broadcast" if args.cluster and not args.cluster.colocate else "disk"


def _targets(args: Config) -> set[str]:
    return set(args.trainer.lora.target_modules) or _ATTENTION | _MLP


def _why_no_adapter(args: Config) -> str | None:
    if not args.trainer.lora.rank:
        return "trainer.lora.rank is 0"
    config = model_config(args.model)
    if "text_config" in config or config["model_type"] not in _ADAPTER_FAMILIES:
        return "SGLang is not known to apply this family's adapters"
    served = _ATTENTION if expert_count(args.model) else _ATTENTION | _MLP
    targets = _targets(args)
    if not targets <= served:
        return f"trainer.lora.target_modules must be among {', '.join(sorted(served))}"
    for name, partner in _FUSED_WITH.items():
        if name in targets and partner not in targets:
            return f"trainer.lora.target_modules has {name} without {partner}"
    return None


def training_flags(args: Config, device: str) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    if expert_count(args.model):  # Fused, shared experts would stand among the routed ones, in weights and in routes.
        flags["disable_shared_experts_fusion"] = True
    if args.trainer.routing_replay:
        flags["enable_return_routed_experts"] = True
    if weight_transfer(args) == "adapter":
        flags |= {"enable_lora": True, "max_lora_rank": args.trainer.lora.rank}
        flags["lora_target_modules"] = sorted(_targets(args))  # With "all", some families do not start.
        flags["lora_strict_loading"] = True  # Or it skips what it has no place for.
        flags["max_loras_per_batch"] = 2  # Each takes memory, and only the last two versions are ever asked for.
    if device == "cuda" and takes_turns(args):
        flags |= {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
    return flags


def check_flags(args: Config, url: str, info: Mapping[str, Any]) -> None:
    """A server that the harness did not start would answer as if all were well without these flags."""
    for name in (*training_flags(args, info["device"]), *["enable_fp32_lm_head"] * args.float32_logits):
        if name.startswith("enable_") and not info.get(name):
            raise UsageError(f"for this recipe, {url} must be started with --{name.replace('_', '-')}")


def nccl_variables(flags: Mapping[str, Any]) -> dict[str, str]:
    """What a server with `flags` runs NCCL with. Both ends of a broadcast must agree on them before NCCL starts."""
    variables = {name: os.environ.get(name, "0") for name in ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE")}
    if flags.get("enable_symm_mem"):
        variables = dict.fromkeys(variables, "1")
    elif flags.get("enable_nccl_nvls"):
        variables["NCCL_NVLS_ENABLE"] = "1"
    # torch's newer back end meets under other keys than our end of a broadcast does, whatever the shell asks for.
    return variables | {"TORCH_DIST_USE_NCCL2": "0"}
