"""Says how a job's ranks divide the work, and refuses a division that the model does not allow. It imports no torch."""

from dataclasses import dataclass
from typing import Self

from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.files import MASKED_LAYERS, expert_count, model_config


@dataclass(frozen=True)
class Degrees:
    """All `ranks` share each weight, by FSDP. Within them, each kind of group is a run of neighbours."""

    ranks: int = 1
    context: int = 1
    """So many ranks share one pass. Each has a part of its tokens, and in attention a part of the heads."""
    expert: int = 1
    """So many ranks have one layer's experts between them, and send their tokens to each other."""

    @classmethod
    def of(cls, args: Config, ranks: int | None = None) -> Self:
        ranks = ranks or (args.cluster.trainer_ranks if args.cluster else 1)
        return cls(ranks, args.trainer.context_parallel, args.trainer.expert_parallel)

    @property
    def data(self) -> int:
        """So many passes are made at once."""
        return self.ranks // self.context


def check_degrees(args: Config, degrees: Degrees) -> None:
    if reason := why_not_divisible(args, degrees):
        raise UsageError(reason)


def why_not_divisible(args: Config, degrees: Degrees) -> str | None:
    """Returns what the config and the model's own config hold against these degrees."""
    kinds = (("context", degrees.context, _why_no_context), ("expert", degrees.expert, _why_no_experts))
    for kind, degree, why_not in kinds:
        if degrees.ranks % degree:
            return f"trainer.{kind}_parallel = {degree} must divide cluster.trainer_ranks, which is {degrees.ranks}"
        if degree > 1 and (reason := why_not(args, degree)):
            return f"trainer.{kind}_parallel = {degree} {reason}"
    return None


def _why_no_context(args: Config, degree: int) -> str | None:
    if not args.trainer.prefix_tree:
        return "needs trainer.prefix_tree, whose attention it divides"
    for model in filter(None, (args.model, args.teacher.model)):
        config = model_config(model)
        if other := set(config.get("layer_types") or ()) - MASKED_LAYERS:
            return f"cannot divide the {', '.join(sorted(other))} layers of {model!r}, which need a row on one rank"
        if (heads := config.get("num_attention_heads", degree)) % degree:
            return f"must divide the {heads} attention heads of {model!r}"
    return None


def _why_no_experts(args: Config, degree: int) -> str | None:
    experts = expert_count(args.model)
    if not experts:
        return f"needs a mixture of experts, and {args.model!r} is dense"
    return f"must divide the {experts} experts of {args.model!r}" if experts % degree else None
