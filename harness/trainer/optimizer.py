"""AdamW on a rank's own shards, whichever mesh they belong to and wherever their moments are kept."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from harness.config.schema import TrainerConfig
from harness.trainer.sharding import local

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Offloaded moments visit the device one parameter at a time, so the same kernel gives the same weights."""

    def __init__(self, parameters: dict[str, torch.nn.Parameter], config: TrainerConfig) -> None:
        self.lr = config.lr
        self._parameters = parameters
        self._config = config
        # Made by the first update, they would lie in a pass's freed blocks, which a server could then never have.
        self.moments = {
            name: [torch.zeros_like(each, device="cpu" if config.offload else None) for _ in ADAM_MOMENTS]
            for name, each in parameters.items()
        }
        self.steps = {name: torch.zeros((), device=each.device) for name, each in parameters.items()}

    def gradients(self) -> dict[str, Tensor]:
        """Returns this rank's shard of each that there is."""
        return {name: local(each.grad) for name, each in self._parameters.items() if each.grad is not None}

    @torch.no_grad()
    def step(self) -> None:
        config = self._config
        for name, gradient in self.gradients().items():
            kept = list(map(local, self.moments[name]))
            first, second = (moment.to(gradient.device) for moment in kept)
            adamw(
                [local(self._parameters[name])],
                [gradient],
                [first],
                [second],
                [],
                [self.steps[name]],
                fused=True,
                amsgrad=False,
                beta1=config.betas[0],
                beta2=config.betas[1],
                lr=self.lr,
                weight_decay=config.weight_decay,
                eps=config.eps,
                maximize=False,
            )
            if config.offload:
                kept[0].copy_(first)
                kept[1].copy_(second)

    def zero_grad(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None
