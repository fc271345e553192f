"""Tasksets that draw from the global generators, in each of the ways that people write them."""

import itertools
import random

import numpy as np
import verifiers.v1 as vf
from probe_env import ProbeTask, ProbeTaskConfig

__all__ = ["DrawnTaskset"]

NUMBERS = list(range(20))
random.shuffle(NUMBERS)


class DrawnConfig(vf.TasksetConfig):
    task: ProbeTaskConfig = ProbeTaskConfig(reward="parity")
    how: str = "python"
    split: str = "train"
    breaks_at: int | None = None
    weights: dict[str, float] = {}  # noqa: RUF012 (pydantic copies defaults)


class DrawnTaskset(vf.Taskset[ProbeTask, DrawnConfig]):
    def __init__(self, config):
        super().__init__(config)
        self.INFINITE = config.how == "endless"

    def numbers(self):
        match self.config.how:
            case "python":
                return random.sample(range(20), 20)
            case "sliced":
                return random.sample(range(20), 20)[slice(12) if self.config.split == "train" else slice(12, 20)]
            case "generated":
                return [random.random() for _ in range(12 if self.config.split == "train" else 8)]
            case "numpy":
                return np.random.permutation(20)
            case "import":
                return NUMBERS
            case "in place":
                random.shuffle(NUMBERS)
                return NUMBERS
        return (random.random() for _ in itertools.count())

    def load(self):
        for position, number in enumerate(self.numbers()):
            if position == self.config.breaks_at:
                raise ConnectionError("the data set is gone")
            yield ProbeTask(vf.TaskData(prompt=f"Task {number}"), self.config.task)
