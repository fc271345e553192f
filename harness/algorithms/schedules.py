"""The learning rate of a step. It depends on the step's number alone, so a resume has no state to restore."""

import math

from harness.config.schema import TrainerConfig


def learning_rate(config: TrainerConfig, step: int, steps: int) -> float:
    """`step` counts from 1 to `steps`."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.lr_schedule == "constant":
        return config.lr
    left = (steps - step) / (steps - config.warmup_steps)
    height = left if config.lr_schedule == "linear" else (1 - math.cos(math.pi * left)) / 2
    return config.min_lr + (config.lr - config.min_lr) * height
