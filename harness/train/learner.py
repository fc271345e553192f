"""The trainer as the rest of a job sees it, whether it is one process or many. It counts the versions.

It imports no torch, and hands the ranks functions to run. Those may be sent to other processes, so none of them
may refer to the `Learner` itself.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from harness.aio import uninterrupted
from harness.algorithms.batch import Batch, Row
from harness.errors import RunError
from harness.models.cuda_report import CudaReport, cuda_report
from harness.models.wire import Checksums, TensorSpec
from harness.state import Metrics

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from harness.train.rank import Rank

T = TypeVar("T")


class Ranks(Protocol):
    """Where the trainer's ranks are."""

    async def run(self, work: Callable[[Rank], T], *, beside: bool = False) -> T:
        """Run `work` on every rank, for rank 0's result. It waits for earlier work, unless it runs `beside` that."""


@dataclass(frozen=True, kw_only=True)
class Report:
    step: int
    metrics: Metrics
    updated: bool
    """False if the batch had no rows, or if its loss or gradient was not finite."""


class Learner:
    """Also the `WeightSource` that engines are given."""

    def __init__(self, ranks: Ranks, dtype: str) -> None:
        self.dtype = dtype
        self.last_report: Report | None = None
        self.room: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
        """Entered for each step, so that an engine on the same GPU can stand aside."""
        self._ranks = ranks
        self._version = 0
        self._turn = asyncio.Lock()  # Ranks must meet in the same collectives, so they get one call at a time.
        self._ranks_are_idle = True
        self._step_is_unfinished = False
        self._is_half_updated = False

    @property
    def version(self) -> int:
        """How many updates the weights have had."""
        return self._version

    async def step(self, batch: Batch) -> Report:
        """One update. Once it has begun, cancelling waits for it: `last_report` then says how it ended."""
        async with self.room() if batch.rows else nullcontext(), self._turn:
            return await uninterrupted(self._step(batch))

    async def _step(self, batch: Batch) -> Report:
        metrics: Metrics = {}
        updated = False
        if rows := batch.rows:
            version = self._version
            self._step_is_unfinished = True
            metrics = await self._call(lambda rank: rank.trainer.backward(rows, version))
            metrics["train/grad_norm"] = await self._call(lambda rank: rank.trainer.clip_gradient())
            # The loss too: a clamp turns a NaN's gradient into 0.
            updated = math.isfinite(metrics["train/grad_norm"] + metrics["train/loss"])
            if updated:
                await self._update()
            else:
                await self._call(lambda rank: rank.trainer.discard_gradient())
            metrics |= await self._call(lambda rank: rank.trainer.speed())
            self._step_is_unfinished = False
        metrics["train/skipped"] = int(not updated)
        self.last_report = Report(step=batch.step, metrics=metrics, updated=updated)
        return self.last_report

    async def _update(self) -> None:
        """The only time at which a failure leaves weights that are of no version."""
        self._is_half_updated = True
        await self._call(lambda rank: rank.trainer.update())
        self._is_half_updated = False
        self._version += 1

    async def measure(self, rows: list[Row]) -> Metrics:
        """A step's figures, with no update."""
        version = self._version
        async with self.room():
            metrics = await self._run(lambda rank: rank.trainer.backward(rows, version))
            await self._run(lambda rank: rank.trainer.discard_gradient())
        return metrics

    async def save(self, folder: Path) -> None:
        """Write a checkpoint, also after work on the ranks has failed or was abandoned, and may still hold some."""
        if self._is_half_updated:
            raise RunError("the trainer failed in the middle of an update, so its weights are not whole")
        version = self._version
        if self._ranks_are_idle and not self._step_is_unfinished:
            await self._run(lambda rank: rank.save(folder, version))
        else:
            await self._ranks.run(lambda rank: rank.rescue(folder, version), beside=True)

    async def load(self, folder: Path) -> None:
        self._version = await self._run(lambda rank: rank.load(folder))

    async def copy_into(self, model: PreTrainedModel) -> None:
        await self._run(lambda rank: rank.exporter.copy_into(model))

    async def save_model(self, folder: Path, dtype: str, version: int) -> None:
        await self._run(lambda rank: rank.exporter.save_model(folder, dtype), at_version=version)

    async def save_adapter(self, folder: Path, version: int) -> None:
        await self._run(lambda rank: rank.exporter.save_adapter(folder), at_version=version)

    async def checksums(self, served: list[str], dtype: str, ranks: int, version: int | None) -> Checksums:
        return await self._run(
            lambda rank: rank.proof.checksums(served, dtype, ranks, version or 0, merged=version is not None),
            at_version=version,
        )

    async def free_memory(self) -> None:
        await self._run(lambda rank: rank.free_memory())

    async def cuda_report(self) -> CudaReport:
        return await self._run(lambda _: cuda_report())

    async def buckets(self, dtype: str) -> list[dict[str, TensorSpec]]:
        return await self._run(lambda rank: rank.exporter.buckets(dtype))

    async def host_group(self, server_url: str, server_device: str) -> tuple[str, int, str]:
        address = await self._run(lambda rank: rank.broadcaster and rank.broadcaster.host(server_url, server_device))
        assert address
        return address

    async def join_group(self, name: str, size: int) -> None:
        await self._run(lambda rank: rank.broadcaster.join(name, size) if rank.broadcaster else None)

    async def leave_group(self) -> None:
        await self._run(lambda rank: rank.broadcaster.leave() if rank.broadcaster else None)

    async def broadcast(self, names: list[str], dtype: str) -> None:
        await self._run(lambda rank: rank.broadcast(names, dtype))

    async def _run(self, work: Callable[[Rank], T], *, at_version: int | None = None) -> T:
        async with self._turn:
            if self._step_is_unfinished:  # Some ranks may still be in it, and would take this for a part of it.
                raise RunError("the trainer has failed")
            if at_version not in (None, self._version):
                raise RunError(f"the trainer has moved on from version {at_version}")
            return await self._call(work)

    async def _call(self, work: Callable[[Rank], T]) -> T:
        self._ranks_are_idle = False
        result = await self._ranks.run(work)
        self._ranks_are_idle = True  # Not in a `finally`: when one rank raises, others may go on waiting for it.
        return result
