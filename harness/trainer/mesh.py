"""Says what a rank shares with which others, as torch's device meshes."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

from harness.trainer.degrees import Degrees

T = TypeVar("T")


class Mesh:
    """A mesh is one rank's view of the `Degrees`. All ranks make theirs together; a lone rank's has no groups."""

    def __init__(self, device: str, degrees: Degrees, backend: str | None = None) -> None:
        """With a `backend`, it shares no process group with any other mesh."""

        def grid(**sizes: int) -> dist.DeviceMesh:
            backends: Any = dict.fromkeys(sizes, backend) if backend else None
            shape = tuple(sizes.values())
            return dist.init_device_mesh(device, shape, mesh_dim_names=tuple(sizes), backend_override=backends)

        ranks, context, expert = degrees.ranks, degrees.context, degrees.expert
        self.degrees = degrees
        self.rank = dist.get_rank() if ranks > 1 else 0
        self.weights = grid(weights=ranks) if ranks > 1 else None
        """Each weight but the experts' is sharded over this. No rank holds a value that another holds."""
        self.context = grid(data=degrees.data, context=context)["context"] if context > 1 else None
        """These ranks share this rank's passes."""
        self.experts = grid(same_experts=ranks // expert, experts=expert, alone=1) if expert > 1 else None
        """Ranks along `experts` exchange tokens, and those along `same_experts` shard the same experts' weights.

        `alone` is the mesh of tensor parallelism, which transformers asks for.
        """

    @property
    def is_first(self) -> bool:
        """The first rank writes, hashes and sends what all have gathered."""
        return self.rank == 0

    @property
    def loss_scale(self) -> int:
        """FSDP divides each gradient by this, though every token adds to it on one rank only."""
        return self.degrees.ranks

    def of_each_rank(self, value: T) -> list[T]:
        values = [value] * self.degrees.ranks
        if self.weights:
            dist.all_gather_object(values, value, self.weights.get_group())
        return values

    def of_each_pass(self, value: T) -> list[T]:
        """Ranks that share a pass have the same figures of it, which must count once."""
        return self.of_each_rank(value)[:: self.degrees.context]

    def norm(self, shards: list[torch.Tensor]) -> torch.Tensor:
        """Returns the norm of all ranks' shards together."""
        norm = torch.nn.utils.get_total_norm(shards)
        if not self.weights:
            return norm
        dist.all_reduce(norm.square_(), group=self.weights.get_group())
        return norm.sqrt_()
