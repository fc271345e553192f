"""Fits a training job to its GPU, or refuses it, before anything loads. All sizes are in bytes, for one GPU."""

from contextlib import suppress
from dataclasses import dataclass, replace

from harness.config.schema import Config
from harness.errors import UsageError
from harness.hardware.devices import Hardware
from harness.hardware.gpus import Gpu, Host
from harness.models.rope import context_limit
from harness.trainer.checkpoint import staging_bytes
from harness.trainer.degrees import Degrees, check_degrees
from harness.trainer.memory_changes import changed, least_change
from harness.trainer.memory_room import Footprint, Room, gb
from harness.trainer.memory_trace import tracing
from harness.trainer.trainer import MICRO_BATCH_TOKENS

SMALLEST_MICRO_BATCH = 1024


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """A plan says what one rank's passes will hold, and what they take."""

    micro_batch_tokens: int
    activation_checkpointing: bool
    is_fitted: bool
    """Whether those two differ from what was asked for. They change a step's speed, and not its result."""
    state: int
    """Weights and gradients, and Adam's moments unless they are offloaded."""
    peak: int
    """What is in use at once, with a full micro-batch."""
    reserved: float
    """The peak, with the free blocks that torch's allocator keeps."""
    longest_row: int
    reserved_for_longest_row: float
    risk: str | None = None
    """Why such a row would not fit. That is no reason to refuse the job, as its rows may all be shorter."""
    gpu: Gpu | None
    room: float
    server_share: float
    on_the_host: int
    """The fullest host must have this much."""
    staging: int
    """What all ranks' hosts need together, to write a checkpoint while training goes on."""

    def trainer_args(self, args: Config) -> Config:
        fitted = ("micro_batch_tokens", "activation_checkpointing")
        return changed(args, {f"trainer.{key}": getattr(self, key) for key in fitted})

    def __str__(self) -> str:
        passes = f"{self.micro_batch_tokens:,} tokens a pass{' and checkpointing' * self.activation_checkpointing}"
        text = f"a rank peaks at {gb(self.peak)} and reserves {gb(self.reserved)} with {passes}"
        text += ", to fit" * self.is_fitted
        text += f"; weights, gradients and any of Adam's state on the GPU take {gb(self.state)}"
        if self.reserved_for_longest_row > self.reserved:
            text += f"; a row of {self.longest_row:,} tokens reserves {gb(self.reserved_for_longest_row)}"
        text += f"; it has {gb(self.room)} of the {self.gpu.name}" if self.gpu else ""
        text += f"; a host needs {gb(self.on_the_host)}"
        return f"{text}; a checkpoint in the background takes {gb(self.staging)} of the hosts' memory"


def plan_memory(args: Config, hardware: Hardware, host: Host | None) -> MemoryPlan:
    """With no `host`, it only traces."""
    degrees = Degrees.of(args)
    check_degrees(args, degrees)
    asked = (
        args.trainer.micro_batch_tokens or MICRO_BATCH_TOKENS[hardware.device],
        args.trainer.activation_checkpointing,
    )
    context = context_limit(args) or asked[0]
    with tracing(args, hardware, degrees.ranks) as tracer:
        room = Room(args, tracer.footprint, host)
        tokens, recompute = asked
        lack = room.lack_on_the_gpu(0) or room.lack_beside_it()
        while not lack:
            in_a_pass = tokens * degrees.context if tracer.packs_rows else min(tokens, context)
            activations = tracer.activations(in_a_pass, recompute=recompute)
            lack = room.lack_on_the_gpu(activations)
            if not lack or (recompute and tokens <= SMALLEST_MICRO_BATCH):
                break
            tokens, recompute, lack = tokens // 2 if recompute else tokens, True, None
        if not lack:
            is_longer = context > tokens * degrees.context
            of_longest_row = tracer.activations(context, recompute=True) if is_longer else activations
    if lack:
        # A context that the job has asked for is one that it means to fill.
        change = args.engine.context_length and _Trial(room, hardware, context).least_change(may_add_gpus=True)
        rows = "" if change else ", if its rows are short enough"
        change = change or _Trial(room, hardware, 0).least_change(may_add_gpus=True)
        raise UsageError(f"{lack}; it would fit with {change}{rows}" if change else lack)
    plan = MemoryPlan(
        micro_batch_tokens=tokens,
        activation_checkpointing=recompute,
        is_fitted=(tokens, recompute) != asked,
        state=room.state,
        peak=room.state + activations,
        reserved=room.reserved(activations),
        longest_row=context,
        reserved_for_longest_row=room.reserved(of_longest_row),
        gpu=host.gpu if host else None,
        room=room.for_a_step,
        server_share=room.server_share,
        on_the_host=room.on_the_host,
        staging=staging_bytes(tracer.trained_parameters, 1) + room.footprint.served_model,
    )
    if not room.lack_on_the_gpu(of_longest_row):
        return plan
    trial = _Trial(room, hardware, context)
    trial.note(args, room.footprint, of_longest_row)
    change = trial.least_change(may_add_gpus=False)
    return replace(
        plan,
        risk=f"a row of {context:,} tokens would need {gb(plan.reserved_for_longest_row)} of the GPU, and the trainer "
        f"has {gb(plan.room)}; {f'it would fit with {change}, or ' if change else ''}lower engine.context_length",
    )


class _Trial:
    """Says whether the job would fit with other settings: a row of `tokens`, and the smallest micro-batch."""

    def __init__(self, room: Room, hardware: Hardware, tokens: int) -> None:
        self._room = room
        self._hardware = hardware
        self._tokens = tokens
        self._traced: dict[tuple[Degrees, int], tuple[Footprint, int] | None] = {}

    def note(self, args: Config, footprint: Footprint, activations: int) -> None:
        self._traced[Degrees.of(args), args.trainer.lora.rank] = (footprint, activations)

    def least_change(self, *, may_add_gpus: bool) -> str | None:
        assert self._room.host
        return least_change(self._room.args, self._would_fit, self._room.host.gpus, may_add_gpus=may_add_gpus)

    def _would_fit(self, args: Config) -> bool:
        degrees = Degrees.of(args)
        key = (degrees, args.trainer.lora.rank)
        if key not in self._traced:
            if key[1] == self._room.args.trainer.lora.rank and not self._fits(args, *self._estimate(degrees, key[1])):
                return False
            self._traced[key] = None  # It stays so if these settings cannot be traced, which must not hide the lack.
            with suppress(Exception), tracing(args, self._hardware, degrees.ranks) as tracer:
                tokens = max(self._tokens, SMALLEST_MICRO_BATCH * degrees.context)
                self.note(args, tracer.footprint, tracer.activations(tokens, recompute=True))
        traced = self._traced[key]
        return traced is not None and self._fits(args, *traced)

    def _fits(self, args: Config, footprint: Footprint, activations: int) -> bool:
        room = Room(args, footprint, self._room.host)
        return not (room.lack_on_the_gpu(activations) or room.lack_beside_it())

    def _estimate(self, degrees: Degrees, lora: int) -> tuple[Footprint, int]:
        """More ranks divide the state, and leave a pass as it was. That rules many settings out with no trace."""
        known = self._room.footprint
        share = Degrees.of(self._room.args).ranks / degrees.ranks
        divided = {key: int(share * getattr(known, key)) for key in ("weights", "gradients", "moments")}
        halved = self._traced.get((replace(degrees, ranks=degrees.ranks // 2), lora))
        return replace(known, **divided), halved[1] if halved and degrees.ranks > 2 and degrees.expert == 1 else 0
