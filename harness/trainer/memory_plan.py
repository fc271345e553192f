"""Fits a training job to its GPU, or refuses it, before anything loads. All sizes are in bytes, for one GPU."""

import math
from dataclasses import dataclass

from harness.config.rules import evaluates_while_training
from harness.config.schema import Config
from harness.errors import UsageError
from harness.hardware.devices import SHARE_BESIDE_TRAINER, Hardware, takes_turns
from harness.hardware.gpus import Gpu
from harness.models.files import context_limit
from harness.trainer.checkpoint import staging_bytes
from harness.trainer.memory_trace import tracing
from harness.trainer.trainer import MICRO_BATCH_TOKENS

SMALLEST_MICRO_BATCH = 1024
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
class MemoryPlan:
    micro_batch_tokens: int
    activation_checkpointing: bool
    is_fitted: bool
    """Whether those two differ from what was asked for. They change a step's speed, and not its result."""
    state: int
    """Weights, gradients and Adam's moments."""
    peak: int
    """What is in use at once, with a full micro-batch."""
    reserved: float
    """The peak, with the free blocks that torch's allocator keeps."""
    longest_row: int
    reserved_for_longest_row: float
    gpu: Gpu | None
    room: float
    server_share: float
    staging: int
    """What all ranks' hosts need together, to write a checkpoint while training goes on."""

    def trainer_args(self, args: Config) -> Config:
        fitted = {
            "micro_batch_tokens": self.micro_batch_tokens,
            "activation_checkpointing": self.activation_checkpointing,
        }
        return args.model_copy(update={"trainer": args.trainer.model_copy(update=fitted)})

    @property
    def risk(self) -> str | None:
        """No reason to refuse the job, as its rows may all be shorter."""
        if self.reserved_for_longest_row <= self.room:
            return None
        return (
            f"a row of {self.longest_row:,} tokens would need {_gb(self.reserved_for_longest_row)} of the GPU, "
            f"and the trainer has {_gb(self.room)}; lower engine.context_length"
        )

    def __str__(self) -> str:
        passes = f"{self.micro_batch_tokens:,} tokens a pass{' and checkpointing' * self.activation_checkpointing}"
        text = f"a rank peaks at {_gb(self.peak)} and reserves {_gb(self.reserved)} with {passes}"
        text += ", to fit" * self.is_fitted
        text += f"; weights, gradients and Adam take {_gb(self.state)}"
        if self.reserved_for_longest_row > self.reserved:
            text += f"; a row of {self.longest_row:,} tokens reserves {_gb(self.reserved_for_longest_row)}"
        text += f"; it has {_gb(self.room)} of the {self.gpu.name}" if self.gpu else ""
        return f"{text}; a checkpoint in the background takes {_gb(self.staging)} of the hosts' memory"


def plan_memory(args: Config, hardware: Hardware, gpu: Gpu | None) -> MemoryPlan:
    """With no `gpu`, it only traces."""
    asked = (
        args.trainer.micro_batch_tokens or MICRO_BATCH_TOKENS[hardware.device],
        args.trainer.activation_checkpointing,
    )
    context = context_limit(args) or asked[0]
    with tracing(args, hardware, args.cluster.trainer_ranks if args.cluster else 1) as tracer:
        engine_weights = tracer.parameters * (2 if hardware.dtype == "bfloat16" else 4)
        room = _room(args, gpu, engine_weights) if gpu else math.inf

        def reserved(peak: int) -> float:
            return peak + _CACHED_SHARE * (peak - tracer.with_gradients)

        tokens, recompute = asked
        while True:
            peak = tracer.peak(tokens if tracer.packs_rows else min(tokens, context), recompute=recompute)
            if reserved(peak) <= room:
                break
            is_hopeless = tracer.with_gradients > room
            if gpu and (is_hopeless or (recompute and tokens <= SMALLEST_MICRO_BATCH)):
                needed = tracer.with_gradients if is_hopeless else reserved(peak)
                raise UsageError(
                    f"training {args.model} needs at least {_gb(needed)} "
                    f"on each GPU, and the trainer has {_gb(room)} of the {gpu.name}; "
                    "set trainer.lora.rank, or use more cluster.trainer_ranks"
                )
            tokens = tokens // 2 if recompute else tokens
            recompute = True
        return MemoryPlan(
            micro_batch_tokens=tokens,
            activation_checkpointing=recompute,
            is_fitted=(tokens, recompute) != asked,
            state=tracer.with_gradients,
            peak=peak,
            longest_row=context,
            reserved=reserved(peak),
            reserved_for_longest_row=reserved(tracer.peak(context, recompute=True) if context > tokens else peak),
            gpu=gpu,
            room=room,
            server_share=_server_share(args, gpu, tracer.between_steps, engine_weights),
            staging=staging_bytes(tracer.trained_parameters, 1) + engine_weights,
        )


def _has_an_engine(args: Config) -> bool:
    if args.sft.data:
        return evaluates_while_training(args)
    return not args.load_debug_rollout_data


def _shares_with_a_server(args: Config) -> bool:
    """With one that is yet to start. What runs already is not among the free memory."""
    return args.engine.type == "sglang" and not (args.cluster or args.engine.urls) and _has_an_engine(args)


def _room(args: Config, gpu: Gpu, engine_weights: int) -> float:
    """What the trainer has during a step."""
    if takes_turns(args):
        return (gpu.total if args.engine.urls else gpu.free) - HEADROOM * gpu.total - _RELEASED_SERVER
    room = gpu.free - HEADROOM * gpu.total
    if _shares_with_a_server(args):
        share = args.engine.args.get("mem_fraction_static", SHARE_BESIDE_TRAINER)
        return room - (share + _SERVER_OVERHEAD) * gpu.free
    return room - engine_weights if args.engine.type == "embedded" and _has_an_engine(args) else room


def _server_share(args: Config, gpu: Gpu | None, between_steps: int, engine_weights: int) -> float:
    """The `mem_fraction_static` of the server on the trainer's GPU."""
    if not gpu or not _shares_with_a_server(args):
        return SHARE_BESIDE_TRAINER
    most = 1 - _SERVER_OVERHEAD - (between_steps + _HEADROOM_BETWEEN_STEPS * gpu.total) / gpu.free
    default = math.floor(100 * min(most, _LARGEST_SHARE)) / 100 if takes_turns(args) else SHARE_BESIDE_TRAINER
    share = args.engine.args.get("mem_fraction_static", default)
    if share > most:
        raise UsageError(
            f"engine.args.mem_fraction_static must be below {most:.2f}, to leave the trainer's weights room"
        )
    tensor_parallel = int(args.engine.args.get("tp_size", args.engine.args.get("tensor_parallel_size", 1)))
    if share * gpu.free <= engine_weights / tensor_parallel:
        raise UsageError(
            f"SGLang would have {_gb(share * gpu.free)} of the {gpu.name} that it shares with the trainer, "
            f"and its weights take {_gb(engine_weights)}; give each its own GPUs with [cluster]"
        )
    return share


def _gb(size: float) -> str:
    return f"{max(size, 0) / 1e9:.1f} GB"
