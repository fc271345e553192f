"""A low-rank adapter on the trainer's model."""

import copy
import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import PreTrainedModel

from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.experts import is_experts
from harness.runtime.error_text import describe
from harness.trainer.sharding import MAIN, RankGroup


def hash_of_base(model: PreTrainedModel) -> str:
    """Checkpoints store it, so that a resume can refuse to put their adapter on another model."""
    heads = torch.cat([MAIN.whole(parameter).flatten()[:4096].to("cpu", copy=True) for parameter in model.parameters()])
    return hashlib.sha256(heads.numpy().data).hexdigest()


def _names_of(weight: str) -> set[str]:
    """The words of `target_modules` that choose a weight. Experts hold their gate and up projections as one."""
    *path, leaf = weight.removesuffix(".weight").split(".")
    is_fused = leaf == "gate_up_proj" and not weight.endswith(".weight")
    words = [[*path, each] for each in ([leaf, "gate_proj", "up_proj"] if is_fused else [leaf])]
    return {".".join(whole[start:]) for whole in words for start in range(len(whole))}


def _chosen_experts(model: PreTrainedModel, targets: list[str]) -> list[str]:
    """The routed experts' weights that `targets` ask for. peft finds them by itself only in some families."""
    weights = [
        f"{owner}.{name}"
        for owner, module in model.named_modules()
        if is_experts(module)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    ]
    return [weight for weight in weights if not targets or _names_of(weight) & set(targets)]


def _with_own_change(forward: Callable[..., Any], layer: Any, ranks: dist.DeviceMesh, *inputs: torch.Tensor) -> Any:
    """Runs this rank's experts, with the one weight that peft's `layer` adapts changed meanwhile."""
    if layer.disable_adapters:
        return forward(*inputs)
    *factors, scale = layer.get_delta_factors("default")
    left, right = (factor.chunk(ranks.size())[ranks.get_local_rank()] for factor in factors)
    attributes = vars(layer.get_base_layer())
    attributes[layer.parameter_name] = torch.baddbmm(layer.get_param(), left, right, alpha=scale)
    try:
        return forward(*inputs)
    finally:
        del attributes[layer.parameter_name]


class Adapter:
    def __init__(self, model: PreTrainedModel, args: Config, tower: list[torch.nn.Module]) -> None:
        """Changes `model` in place. `tower` are its modules for images."""
        import peft

        lora = args.trainer.lora
        torch.manual_seed(args.seed)  # Every rank must start from the same adapter.
        in_tower = "|".join(rf"{re.escape(name)}\..*" for name, module in model.named_modules() if module in tower)
        experts = _chosen_experts(model, lora.target_modules)
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=lora.target_modules or "all-linear",
            target_parameters=experts or None,
            exclude_modules=None if args.vision.train else in_tower or None,
            task_type="CAUSAL_LM",
        )
        is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        try:
            self._config = peft.get_peft_model(model, config).eval().peft_config["default"]
        except ValueError as error:
            raise UsageError(f"trainer.lora: {describe(error)}") from None
        self._layers = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
        if is_tied and {model.get_input_embeddings(), model.get_output_embeddings()} & set(self._layers.values()):
            raise UsageError("trainer.lora.target_modules names a tied embedding, whose adapter could not be merged")
        if args.vision.train and not any(re.fullmatch(in_tower, name) for name in self._layers):
            raise UsageError("vision.train is set, but trainer.lora.target_modules names no layer of the vision tower")
        self._layers_of: dict[str, list[str]] = defaultdict(list)
        for name, layer in self._layers.items():
            self._layers_of[f"{plain_name(name)}.{getattr(layer, 'parameter_name', 'weight')}"].append(name)
        self._check_reach(lora.target_modules, experts)
        self.expert_factors = {
            f"{owner}.lora_{side}.default.weight"
            for each in experts
            for owner in self._layers_of[each]
            for side in "AB"
        }

    def _check_reach(self, targets: list[str], experts: list[str]) -> None:
        """peft is content if one target matches. Its config has the targets as it has translated them."""
        reached = {name for weight in self._layers_of for name in _names_of(weight)}
        asked = {*self._config.target_modules, *(self._config.target_parameters or ())} if targets else ()
        if idle := sorted(name for name in asked if name.removesuffix(".weight") not in reached):
            raise UsageError(f"trainer.lora.target_modules: the model has no layer to adapt called {', '.join(idle)}")
        if missed := [weight for weight in experts if weight not in self._layers_of]:
            raise UsageError(f"trainer.lora: peft cannot adapt the experts' {missed[0]}; name other target_modules")

    def adapt_own_experts(self, ranks: dist.DeviceMesh) -> None:
        """peft would add all experts' changes to this rank's few. Every rank keeps all factors, and uses its own."""
        for layer in self._layers.values():
            if is_experts(experts := layer.get_base_layer()):
                vars(layer)["forward"] = layer.base_layer.__call__
                vars(experts)["forward"] = functools.partial(_with_own_change, experts.forward, layer, ranks)

    def merged(
        self, name: str, state: dict[str, torch.Tensor], weight: torch.Tensor, ranks_group: RankGroup
    ) -> torch.Tensor:
        """The base model's `weight`, which it calls `name`, with the change that the adapter in `state` makes."""
        for owner in self._layers_of.get(name, ()):
            # peft knows each kind of layer's formula, but not our shards, so it gets a layer with whole factors.
            layer = copy.copy(self._layers[owner])
            # Not the live weight: during a pass it may be narrower, and reading it takes part in that pass.
            vars(layer)["get_param"] = functools.partial(torch.detach, weight)
            for side in "AB":
                if (factor := state.get(f"{owner}.lora_{side}.default.weight")) is not None:
                    vars(layer)[f"lora_{side}"] = {"default": SimpleNamespace(weight=ranks_group.whole(factor))}
                else:
                    factor = state[f"{owner}.lora_embedding_{side}.default"]
                    vars(layer)[f"lora_embedding_{side}"] = {"default": ranks_group.whole(factor)}
            weight = weight + layer.get_delta_weight("default").to(weight.device)
        return weight

    def save(self, folder: Path, factors: dict[str, torch.Tensor]) -> None:
        """Saves it as peft does."""
        self._config.save_pretrained(folder)
        named = {"base_model.model." + name.replace(".default", ""): tensor for name, tensor in factors.items()}
        save_file(named, folder / "adapter_model.safetensors")

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Uses the layers' own switch, as peft's context manager also changes which weights need gradients."""
        for layer in self._layers.values():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer._disable_adapters = False


def plain_name(name: str) -> str:
    """What a model without an adapter calls it."""
    return name.replace(".base_layer", "")
