"""Expert parallelism, by transformers' plan for the family: a rank has some experts, and tokens travel to them."""

import functools
import re
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from harness.errors import UsageError
from harness.models.experts import is_experts
from harness.trainer.lora import Adapter, plain_name

_DISPATCHED = "ep_dispatch_experts"


def divide_experts(
    model: PreTrainedModel, mesh: dist.DeviceMesh, adapter: Adapter | None, dtype: torch.dtype
) -> list[torch.nn.Module]:
    """Returns the modules that hold them, one for each layer. `mesh` is `Mesh.experts`. Tokens travel in `dtype`."""
    layers = {name: module for name, module in model.named_modules() if is_experts(module)}
    names = [name for owner, module in layers.items() for name in (*dict(module.named_parameters(owner)), owner)]
    styles = getattr(model, "ep_plan", None) or {}
    plan = {name: style for name in names if (style := styles.get(re.sub(r"\.\d+\.", ".*.", plain_name(name))))}
    if not layers or len(plan) < len(names) or any(plan[owner] != _DISPATCHED for owner in layers):
        raise UsageError(
            f"trainer.expert_parallel: transformers {transformers.__version__} has no plan "
            f"that sends tokens to the experts of {type(model).__name__}"
        )
    from transformers.distributed.expert_parallel import apply_expert_parallelism  # Older ones have no such plan.

    if adapter:
        adapter.adapt_own_experts(mesh["experts"])
    for module in layers.values():
        # A rank that gets no token runs its experts on a sum of none, which CUDA's autocast widens. It would then
        # wait for twice the bytes that its peers send.
        vars(module)["forward"] = functools.partial(_in_dtype, module.forward, dtype)
    apply_expert_parallelism(model, mesh["experts"], mesh["alone"], plan, "all_to_all")
    for module in layers.values():  # It is not compiled, as each pass brings it another count of tokens.
        vars(module)["forward"] = torch.compiler.disable(functools.partial(_in_dtype, module.forward, dtype))
    return list(layers.values())


def _in_dtype(forward: Callable[..., Tensor], dtype: torch.dtype, tokens: Tensor, *routes: Tensor) -> Tensor:
    return forward(tokens.to(dtype), *routes)
