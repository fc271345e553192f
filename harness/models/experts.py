"""Mixtures of experts: computing them in the autocast dtype, and making them use the experts that an engine chose."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from harness.errors import RunError, UsageError


class _Cast:
    """A module whose weights are read in another dtype."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        self._module = module
        self._dtype = dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if not isinstance(value, Tensor):
            return value
        # A bias's gradient is summed token by token in its own dtype, and bfloat16 stops counting after a few hundred.
        return value.float() if name.endswith("_bias") else value.to(self._dtype)


def _autocast_experts(experts: torch.nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Autocast does not know grouped matmuls, which in float32 have no fast kernel."""
    device = hidden_states.device.type
    cast = _Cast(experts, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else experts
    return grouped_mm_experts_forward(cast, hidden_states, *args, **kwargs)


ExpertsInterface.register("autocast", _autocast_experts)


def use_autocast_experts(model: PreTrainedModel) -> None:
    if model._can_set_experts_implementation():
        model.set_experts_implementation("autocast")


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it holds all of one layer's experts, as transformers fuses them."""
    return type(module).__name__.endswith("Experts")


class _GivenTopK(TorchFunctionMode):
    """Answers a router's choice among all experts. The router weighs them as it would weigh its own choice."""

    def __init__(self, routes: Tensor, experts: int) -> None:
        super().__init__()
        self.calls = 0
        self._routes = routes  # [tokens, top_k]
        self._shape = (len(routes), experts)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or args[0].shape != self._shape:
            return result
        if result.indices.shape != self._routes.shape:
            return result
        self.calls += 1
        chosen = torch.where(self._routes > 0, self._routes - 1, result.indices)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))


class Routers:
    """A model's routers, made to replay `routes`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.routes: Tensor | None = None
        """[tokens, layers, top_k] of the pass that is under way: each expert's number plus 1, or 0 to choose freely."""
        found = [
            (number, module)
            for number, layer in enumerate(getattr(model.get_decoder(), "layers", ()))
            for module in layer.modules()
            if type(module).__name__.lower().endswith("topkrouter")
        ]
        if not found:
            raise UsageError(f"trainer.routing_replay: {type(model).__name__} has no top-k router")
        for number, router in found:
            vars(router)["forward"] = functools.partial(self._replay, router.forward, number, len(router.weight))

    @torch.compiler.disable
    def _replay(self, forward: Callable[..., Any], layer: int, experts: int, *args: Any, **kwargs: Any) -> Any:
        if self.routes is None:
            return forward(*args, **kwargs)
        with _GivenTopK(self.routes[:, layer].long(), experts) as given:
            result = forward(*args, **kwargs)
        if given.calls != 1:
            raise RunError("trainer.routing_replay: this model's routers do not choose by one top-k")
        return result
