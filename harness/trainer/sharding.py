"""FSDP2: spreading a model over the ranks, and gathering its tensors again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from harness.trainer.degrees import Degrees
from harness.trainer.mesh import Mesh

# Divided experts are gathered along two axes, one after the other, which is as it must be.
logging.getLogger("torch.distributed.tensor._redistribute").addFilter(lambda note: "sequential" not in str(note.msg))


def shard(
    root: torch.nn.Module, blocks: list[torch.nn.Module], experts: list[torch.nn.Module], mesh: Mesh, dtype: torch.dtype
) -> None:
    """`experts` have been divided among the ranks already."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in experts:
        assert mesh.experts
        same_experts = mesh.experts["same_experts"]
        unit = fully_shard(module, mesh=same_experts, mp_policy=precision)
        unit.set_gradient_divide_factor(mesh.loss_scale)  # Their tokens come from all ranks.
        # gloo cannot scale as it sums. With nothing to sum over, this would make FSDP divide twice.
        unit.set_force_sum_reduction_for_comms(same_experts.size() > 1)
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh.weights, mp_policy=precision)


def sharded_like(parameter: Any, loaded: Any) -> torch.Tensor:
    """A model is loaded with every weight sharded over all ranks, which is not how divided experts lie."""
    from torch.distributed.tensor import distribute_tensor

    if parameter.device_mesh == loaded.device_mesh:
        return loaded
    return distribute_tensor(MAIN.whole(loaded), parameter.device_mesh, parameter.placements, src_data_rank=None)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard, on the same memory."""
    from torch.distributed.tensor import DTensor

    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def reshard(root: torch.nn.Module) -> None:
    """Call this after a pass with no backward, or the root keeps its gathered weights and misses the next update."""
    if drop_gathered := getattr(root, "reshard", None):
        drop_gathered()


@dataclass(frozen=True)
class RankGroup:
    """The ranks reach each other through this: by default, the process group that they train on."""

    host: Mesh | None = None
    """With it, they meet in the hosts' memory."""

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self.host.weights.get_group() if self.host and self.host.weights else None

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """A sharded tensor gathered, which every rank must ask for together."""
        from torch.distributed.tensor import DTensor

        tensor = self.on_host(tensor, copy=False) if self.host else tensor.detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def on_host(self, tensor: torch.Tensor, *, copy: bool) -> torch.Tensor:
        """Returns this rank's shard in the host's memory, as a part of the same whole."""
        from torch.distributed.tensor import DTensor

        tensor = tensor.detach()
        if not isinstance(tensor, DTensor):
            return tensor.to("cpu", copy=copy)
        mesh = self.host and (self.host.weights if tensor.device_mesh.ndim == 1 else self.host.experts)
        assert mesh and tensor.device_mesh.mesh_dim_names
        return DTensor.from_local(
            tensor.to_local().to("cpu", copy=copy),
            mesh[tensor.device_mesh.mesh_dim_names],
            tensor.placements,
            shape=tensor.shape,
            stride=tensor.stride(),
        )


MAIN = RankGroup()


class SideGroup:
    """This gloo group is for saving while the ranks train, or while one waits in a collective that will never end."""

    def __init__(self, device: torch.device, degrees: Degrees) -> None:
        self._on_gpu = device.type == "cuda"
        self.ranks_group = RankGroup(Mesh("cpu", replace(degrees, context=1), "gloo"))

    @contextmanager
    def open(self) -> Iterator[RankGroup]:
        # On a stream of its own, as copies on the usual one would queue behind the ranks' collectives.
        with torch.cuda.stream(torch.cuda.Stream()) if self._on_gpu else nullcontext():
            yield self.ranks_group
