"""FSDP2: spreading a model over the ranks, and gathering its tensors again."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist


def shard(root: torch.nn.Module, blocks: list[torch.nn.Module], mesh: dist.DeviceMesh, dtype: torch.dtype) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh, mp_policy=precision)


def reshard(root: torch.nn.Module) -> None:
    """Call this after a pass with no backward, or the root keeps its gathered weights and misses the next update."""
    if drop_gathered := getattr(root, "reshard", None):
        drop_gathered()


@dataclass(frozen=True)
class RankGroup:
    """The ranks reach each other through this: by default, the process group that they train on."""

    group: dist.ProcessGroup | None = None
    host_mesh: dist.DeviceMesh | None = None
    is_on_host: bool = False

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """A sharded tensor gathered, which every rank must ask for together."""
        from torch.distributed.tensor import DTensor

        tensor = self.on_host(tensor, copy=False) if self.is_on_host else tensor.detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def on_host(self, tensor: torch.Tensor, *, copy: bool) -> torch.Tensor:
        """Returns this rank's shard in the host's memory, as a part of the same whole."""
        from torch.distributed.tensor import DTensor

        tensor = tensor.detach()
        if not isinstance(tensor, DTensor):
            return tensor.to("cpu", copy=copy)
        local = tensor.to_local().to("cpu", copy=copy)
        return DTensor.from_local(local, self.host_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())


MAIN = RankGroup()


class SideGroup:
    """This gloo group is for saving while the ranks train, or while one waits in a collective that will never end."""

    def __init__(self, device: torch.device, ranks: int) -> None:
        self._on_gpu = device.type == "cuda"
        group = cast(dist.ProcessGroup, dist.new_group(backend="gloo")) if ranks > 1 else None
        mesh = None if group is None else dist.DeviceMesh.from_group(group, "cpu")
        self.ranks_group = RankGroup(group, mesh, is_on_host=True)

    @contextmanager
    def open(self) -> Iterator[RankGroup]:
        # On a stream of its own, as copies on the usual one would queue behind the ranks' collectives.
        with torch.cuda.stream(torch.cuda.Stream()) if self._on_gpu else nullcontext():
            yield self.ranks_group
