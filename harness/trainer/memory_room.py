"""Says how much of a GPU and its host the trainer and a server may have, and what they lack. Sizes are in bytes."""

import math
from dataclasses import dataclass

from harness.config.rules import evaluates_while_training
from harness.config.schema import Config
from harness.hardware.devices import SHARE_BESIDE_TRAINER, takes_turns
from harness.hardware.gpus import Host
from harness.trainer.degrees import Degrees

HEADROOM = 0.05
"""The share of a card for what torch does not allocate: CUDA's context, and NCCL's buffers."""
_CACHED_SHARE = 2 / 3
"""torch's allocator reserves blocks beyond those in use: this share of what a pass takes."""
_HEADROOM_BETWEEN_STEPS = 0.1
"""While a server has the card, the trainer also keeps each block that is partly in use."""
_SERVER_OVERHEAD = 0.05
"""Of the card, for a server's activations and graphs, which its `mem_fraction_static` leaves out."""
_RELEASED_SERVER = 3e9
_LARGEST_SHARE = 0.8


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """This is what one rank holds, apart from a pass."""

    weights: int
    gradients: int
    moments: int
    served_model: int
    """The whole model takes this much in the dtype that engines get."""


@dataclass(frozen=True)
class Room:
    """A job with this footprint, on this host. With no host, there is room for anything."""

    args: Config
    footprint: Footprint
    host: Host | None

    @property
    def between_steps(self) -> int:
        return self.footprint.weights + self.footprint.moments * (not self.args.trainer.offload)

    @property
    def state(self) -> int:
        return self.between_steps + self.footprint.gradients

    def reserved(self, activations: int) -> float:
        return self.state + (1 + _CACHED_SHARE) * activations

    @property
    def for_a_step(self) -> float:
        if not self.host:
            return math.inf
        args, gpu = self.args, self.host.gpu
        if takes_turns(args):
            return (gpu.total if args.engine.urls else gpu.free) - HEADROOM * gpu.total - _RELEASED_SERVER
        room = gpu.free - HEADROOM * gpu.total
        if self._shares_with_a_server:
            return room - (self.server_share + _SERVER_OVERHEAD) * gpu.free
        return room - self.footprint.served_model if args.engine.type == "embedded" and _has_an_engine(args) else room

    @property
    def server_share(self) -> float:
        """This is the `mem_fraction_static` of a server on the trainer's GPU."""
        if not (self.host and self._shares_with_a_server):
            return SHARE_BESIDE_TRAINER
        most = math.floor(100 * min(self._largest_share(self.host), _LARGEST_SHARE)) / 100
        default = most if takes_turns(self.args) else SHARE_BESIDE_TRAINER
        return self.args.engine.args.get("mem_fraction_static", default)

    @property
    def on_the_host(self) -> int:
        """The fullest host has offloaded moments, servers' weights during a step, and the model that a save gathers."""
        args = self.args
        ranks = Degrees.of(args).ranks
        ranks = min(ranks, self.host.gpus) if self.host else ranks
        servers = ranks / args.cluster.gpus_per_server if args.cluster and args.cluster.gpus_per_server else 1
        copies = 1 + servers * (takes_turns(args) and self._shares_with_a_server)
        return int(ranks * self.footprint.moments * args.trainer.offload + copies * self.footprint.served_model)

    def lack_on_the_gpu(self, activations: int) -> str | None:
        if not self.host or self.reserved(activations) <= self.for_a_step:
            return None
        return (
            f"training {self.args.model} needs at least {gb(self.reserved(activations))} on each GPU, "
            f"and the trainer has {gb(self.for_a_step)} of the {self.host.gpu.name}"
        )

    def lack_beside_it(self) -> str | None:
        """Returns what a server on the same GPU lacks, or the host."""
        if not (host := self.host):
            return None
        if self._shares_with_a_server:
            if self.server_share > (most := self._largest_share(host)):
                return f"engine.args.mem_fraction_static must be below {most:.2f}, to leave the trainer's weights room"
            size, weights = self.server_share * host.gpu.free, self.footprint.served_model / self._server_gpus
            if size <= weights:
                return (
                    f"SGLang would have {gb(size)} of each {host.gpu.name} that it shares with the trainer, "
                    f"and its weights take {gb(weights)} there"
                )
        if self.on_the_host > host.memory:
            return f"the job needs {gb(self.on_the_host)} of a host's memory, and {gb(host.memory)} are free"
        return None

    def _largest_share(self, host: Host) -> float:
        return 1 - _SERVER_OVERHEAD - (self.between_steps + _HEADROOM_BETWEEN_STEPS * host.gpu.total) / host.gpu.free

    @property
    def _server_gpus(self) -> int:
        flags = self.args.engine.args
        placed = self.args.cluster.gpus_per_server if self.args.cluster else 1
        return int(flags.get("tp_size", flags.get("tensor_parallel_size", placed or 1)))

    @property
    def _shares_with_a_server(self) -> bool:
        """Only one that is yet to start counts. What runs already is not among the free memory."""
        args = self.args
        is_apart = args.engine.urls or (args.cluster and not args.cluster.colocate)
        return args.engine.type == "sglang" and not is_apart and _has_an_engine(args)


def _has_an_engine(args: Config) -> bool:
    if args.sft.data:
        return evaluates_while_training(args)
    return not args.load_debug_rollout_data


def gb(size: float) -> str:
    return f"{max(size, 0) / 1e9:.1f} GB"
