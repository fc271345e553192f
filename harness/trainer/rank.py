"""A trainer rank, and the thread that it works on: the same in the job's process and in a Ray actor."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

import torch
from safetensors import SafetensorError

from harness.config.schema import Config
from harness.errors import RunError
from harness.hardware.devices import Hardware
from harness.runtime.aio import in_thread
from harness.trainer import checkpoint
from harness.trainer.broadcast import Broadcaster
from harness.trainer.export import Exporter
from harness.trainer.planner import Pass, Share
from harness.trainer.proof import Proof
from harness.trainer.sharding import MAIN, SideGroup
from harness.trainer.trainer import Trainer

T = TypeVar("T")


class Rank:
    """A rank is one trainer, with what exports, proves and saves its weights."""

    def __init__(self, args: Config, hardware: Hardware) -> None:
        self.trainer = Trainer(args, hardware)
        self.exporter = Exporter(self.trainer)
        self.proof = Proof(self.trainer, self.exporter)
        self.broadcaster = Broadcaster(self.trainer.device) if self.trainer.mesh.is_first else None
        self.shares: dict[int, Share] = defaultdict(list)
        """These are its rows of the step under way, by the number of their update."""
        self._background, self._spare = (SideGroup(self.trainer.device, self.trainer.mesh.degrees) for _ in range(2))
        self._staged: checkpoint.Contents | None = None

    def do(self, work: Callable[[Self], T]) -> T:
        """`work(self)`, with the errors that a user can mend put in their words."""
        try:
            return work(self)
        except SafetensorError as error:
            raise RunError(f"cannot write or read weights: {error}") from None
        except torch.OutOfMemoryError:
            pass  # Out here its traceback is gone, and with it the activations, which leaves room to save.
        raise RunError(
            "the trainer ran out of GPU memory: lower trainer.micro_batch_tokens, "
            "or set trainer.activation_checkpointing, trainer.offload or trainer.context_parallel"
        )

    def receive(self, update: int, one: Pass) -> None:
        self.shares[update].append(one)

    def broadcast(self, names: list[str], dtype: str) -> None:
        """Sends the tensors as one buffer of bytes, in the order of `names`."""
        tensors = dict(self.exporter.read(names, dtype))
        if self.broadcaster:
            self.broadcaster.send(torch.cat([tensors[name].reshape(-1).view(torch.uint8) for name in names]))

    def free_memory(self) -> None:
        """Give back what torch keeps for the next step, to a server on the same GPU."""
        if self.trainer.device.type == "cuda":
            torch.cuda.empty_cache()

    def save(self, folder: Path, version: int) -> None:
        checkpoint.save(self.trainer, checkpoint.contents_of(self.trainer, self.exporter, version), folder, MAIN)

    def stage(self, version: int) -> bool:
        live = checkpoint.contents_of(self.trainer, self.exporter, version)
        self._staged = checkpoint.staged(self.trainer, live, self._background.ranks_group)
        return self._staged is not None

    def save_staged(self, folder: Path) -> None:
        contents, self._staged = self._staged, None
        assert contents
        with self._background.open() as ranks_group:
            checkpoint.save(self.trainer, contents, folder, ranks_group)

    def rescue(self, folder: Path, version: int) -> None:
        """Saves with no help from other work that is stuck, on this rank or another."""
        with self._spare.open() as ranks_group:
            contents = checkpoint.contents_of(self.trainer, self.exporter, version)
            checkpoint.save(self.trainer, contents, folder, ranks_group)

    def load(self, folder: Path) -> int:
        return checkpoint.load(self.trainer, folder)


class LocalRank:
    """This runs a single rank, on a thread of this process."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._thread = ThreadPoolExecutor(1, "trainer")

    @classmethod
    async def start(cls, args: Config, hardware: Hardware) -> Self:
        return cls(await in_thread(Rank, args, hardware))

    async def run(self, work: Callable[[Rank], T], *, beside: bool = False) -> T:
        if beside:
            return await in_thread(self._rank.do, work)
        return await asyncio.wrap_future(self._thread.submit(self._rank.do, work))

    async def send(self, number: int, update: int, one: Pass) -> None:
        self._rank.receive(update, one)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
