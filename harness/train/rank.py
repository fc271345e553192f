"""A trainer rank behind one method, so that a thread and a Ray actor are driven alike."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

from harness.aio import in_thread
from harness.algorithms.batch import Row
from harness.config.schema import Config
from harness.errors import RunError
from harness.train import checkpoint
from harness.train.export import Exporter
from harness.train.trainer import Trainer


class Rank(Exporter):
    def __init__(self, args: Config) -> None:
        super().__init__(Trainer(args))

    def call(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self, method)(*args)
        except SafetensorError as error:
            raise RunError(f"cannot write or read weights: {error}") from None
        except torch.OutOfMemoryError:
            raise RunError(
                "the trainer ran out of GPU memory: lower trainer.micro_batch_tokens, "
                "or set trainer.activation_checkpointing"
            ) from None

    def dtype(self) -> str:
        return str(self._trainer.dtype).removeprefix("torch.")

    def step(self, rows: list[Row]) -> dict[str, float]:
        return self._trainer.step(rows)

    def measure(self, rows: list[Row]) -> dict[str, float]:
        """A step's figures, with no update."""
        report = self._trainer.backward(rows)
        self._trainer.optimizer.zero_grad()
        return report

    def save(self, folder: Path) -> None:
        checkpoint.save(self._trainer, self, folder)

    def load(self, folder: Path) -> None:
        checkpoint.load(self._trainer, folder)


class LocalTrainer:
    """One rank, on a thread of this process."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._thread = rank, ThreadPoolExecutor(1, "trainer")

    @classmethod
    async def start(cls, args: Config) -> Self:
        return cls(await in_thread(Rank, args))

    async def call(self, method: str, *args: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(self._rank.call, method, *args))

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
