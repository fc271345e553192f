"""The trainer as the rest of a job sees it, whether it is one process or many. It counts the versions.

It imports no torch, and hands the ranks functions to run. Those may be sent to other processes, so none of them
may refer to the `Learner` itself.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Protocol, TypeVar

from harness.algorithms.batch import Batch, Row
from harness.algorithms.schedules import learning_rate
from harness.algorithms.updates import split_into_updates, token_weights
from harness.config.schema import Config
from harness.errors import RunError
from harness.hardware.cuda_report import CudaReport, cuda_report
from harness.hardware.devices import takes_turns
from harness.models.wire import Checksums, TensorSpec
from harness.runtime.aio import in_thread, uninterrupted
from harness.state import Metrics
from harness.trainer.gap_limit import why_refused
from harness.trainer.planner import Pass, Share

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from harness.trainer.rank import Rank

T = TypeVar("T")

log = logging.getLogger(__name__)

_PROBE = -1
"""This stands for an update's number, for rows that are only scored."""


class Ranks(Protocol):
    """This reaches the trainer's ranks, in this process or on Ray."""

    async def run(self, work: Callable[[Rank], T], *, beside: bool = False) -> T:
        """Run `work` on every rank, for rank 0's result. It waits for earlier work, unless it runs `beside` that."""

    async def send(self, number: int, update: int, one: Pass) -> None:
        """Adds a pass to the share that the rank with this `number` has of an update."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """A report says how one step went."""

    step: int
    metrics: Metrics
    updated: bool
    """False if the batch had no rows or was refused, or if no update's loss and gradient were finite."""
    refusal: str | None = None
    """Why the batch was kept from the weights, if its logprobs were too far from the engine's."""
    waited_s: float = 0.0
    """How long its first update was held."""


@dataclass(frozen=True)
class _FirstGradient:
    """The ranks hold the gradient of a step's first update, and no weight has changed yet."""

    loss: float
    updates: int
    gaps: Metrics
    refusal: str | None


class Learner:
    """The learner steps the ranks, and hands engines its weights. A `version` that is gone raises `RunError`."""

    def __init__(self, args: Config, ranks: Ranks, dtype: str) -> None:
        self.dtype = dtype
        self.last_report: Report | None = None
        self.room: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
        """Entered for each step, so that an engine on the same GPU can be offloaded."""
        self.update_after: asyncio.Future[None] | None = None
        """No weight changes before this has ended, as an eval needs them as they are."""
        self._args = args
        self._ranks = ranks
        self._version = 0
        self._turn = asyncio.Lock()  # Ranks must meet in the same collectives, so they get one call at a time.
        self._ranks_are_idle = True
        self._step_is_unfinished = False
        self._is_half_updated = False

    @property
    def version(self) -> int:
        """How many steps have changed the weights."""
        return self._version

    async def step(self, batch: Batch) -> Report:
        """Makes at most one version. Once begun, it outlasts a cancellation, and `last_report` says how it ended.

        Only a step whose update is held is given up, with no weight changed.
        """
        waited_s = await self.wait_to_update() if takes_turns(self._args) or not batch.rows else 0.0
        async with self.room() if batch.rows else nullcontext():
            if not self.update_after or self.update_after.done():
                await self.wait_to_update()
                async with self._turn:
                    return await uninterrupted(self._step(batch, None, waited_s))
            try:
                async with self._turn:
                    first = await uninterrupted(self._first_gradient(batch))
                waited_s = await self.wait_to_update()
            except BaseException:
                if self._ranks_are_idle and not self._step_is_unfinished:
                    await uninterrupted(self._run(lambda rank: rank.trainer.discard_gradient()))
                raise
            async with self._turn:
                return await uninterrupted(self._step(batch, first, waited_s))

    async def wait_to_update(self) -> float:
        """Waits for the eval that needs the weights as they are, if there is one. Returns the seconds that it took."""
        started = time.monotonic()
        if self.update_after:
            await asyncio.shield(self.update_after)
        return time.monotonic() - started if self.update_after else 0.0

    def _lr(self, batch: Batch) -> float:
        return learning_rate(self._args.trainer, batch.step, self._args.steps)

    async def _step(self, batch: Batch, first: _FirstGradient | None, waited_s: float) -> Report:
        metrics: Metrics = {"train/updates": 0}
        if batch.rows:
            held_s = waited_s if first else 0.0
            first = first or await self._first_gradient(batch)
            self._step_is_unfinished = True
            if first.refusal or any(map(math.isnan, first.gaps.values())):
                await self._call(lambda rank: rank.trainer.discard_gradient())
            else:
                metrics = await self._update(batch.step, first.loss, first.updates)
            metrics = await self._call(lambda rank: rank.trainer.end_step(held_s)) | first.gaps | metrics
            self._step_is_unfinished = False
        updated = metrics["train/updates"] > 0
        self._version += updated
        self._is_half_updated = False
        metrics |= {"train/lr": self._lr(batch), "train/skipped": int(not updated)}
        refusal = first.refusal if first else None
        self.last_report = Report(step=batch.step, metrics=metrics, updated=updated, refusal=refusal, waited_s=waited_s)
        return self.last_report

    async def _first_gradient(self, batch: Batch) -> _FirstGradient:
        """All the batch's rows are judged here, before any update."""
        updates = split_into_updates(batch.rows, self._args.trainer.updates_per_batch)
        version = self._version
        lr = self._lr(batch)
        later = range(1, len(updates))
        self._step_is_unfinished = True
        await self._deal(updates)
        await self._call(lambda rank: rank.trainer.begin_step(lr, [rank.shares[each] for each in later], version))
        loss = await self._backward(0)
        gaps = await self._call(lambda rank: rank.trainer.step_gaps())
        if batch.probe_rows:  # As late as can be: rollouts of this version are only now ending.
            gaps |= await self._gap_on(await batch.probe_rows())
        self._step_is_unfinished = False
        return _FirstGradient(loss, len(updates), gaps, why_refused(self._args, gaps, batch.rows, version))

    async def _deal(self, updates: list[list[Row]]) -> None:
        """Gives each rank its own rows of each update, in the place of any that it had."""
        await self._call(lambda rank: rank.shares.clear())
        for update, rows in enumerate(updates):
            await self._deal_one(update, rows)

    async def _deal_one(self, update: int, rows: list[Row]) -> None:
        async def send(number: int, share: Share) -> None:
            for one in share:
                await self._ranks.send(number, update, one)

        planner = await self._call(lambda rank: rank.trainer.planner)
        shares = await in_thread(lambda: planner.shares(rows, token_weights(self._args, rows)))
        await asyncio.gather(*itertools.starmap(send, enumerate(shares)))

    async def _update(self, step: int, first_loss: float, count: int) -> Metrics:
        """Takes the step's updates. The ranks hold the gradient of the first already."""
        norms = []
        updates = 0
        for update in range(count):
            loss = await self._backward(update) if update else first_loss
            norms.append(await self._call(lambda rank: rank.trainer.clip_gradient()))
            if math.isfinite(norms[-1] + loss):  # The loss too: a clamp turns a NaN's gradient into 0.
                self._is_half_updated = True  # Until the step ends, a failure leaves weights of no version.
                await self._call(lambda rank: rank.trainer.update())
                updates += 1
            else:
                await self._call(lambda rank: rank.trainer.discard_gradient())
        if 0 < updates < len(norms):
            log.warning("step %d left out %d updates, which were not finite", step, len(norms) - updates)
        return {"train/grad_norm": fmean(norms), "train/updates": updates}

    async def _backward(self, update: int) -> float:
        """Returns the loss."""
        version = self._version
        return (await self._call(lambda rank: rank.trainer.backward(rank.shares.pop(update), version)))["train/loss"]

    async def _gap_on(self, rows: list[Row]) -> Metrics:
        if not rows:
            return {}
        version = self._version
        await self._deal_one(_PROBE, rows)
        return await self._call(lambda rank: rank.trainer.logprob_gap(rank.shares.pop(_PROBE), version))

    async def measure(self, rows: list[Row]) -> Metrics:
        """A step's figures, with no update."""
        version = self._version
        async with self.room(), self._turn:
            await self._deal([rows])
            metrics = await self._call(lambda rank: rank.trainer.backward(rank.shares.pop(0), version))
            await self._call(lambda rank: rank.trainer.discard_gradient())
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

    async def stage(self) -> bool:
        """Has each rank copy its part of a checkpoint to its host. Returns False if a host lacks the memory."""
        version = self._version
        return await self._run(lambda rank: rank.stage(version))

    async def save_staged(self, folder: Path) -> None:
        """Writes that copy, beside whatever the ranks do next."""
        await self._ranks.run(lambda rank: rank.save_staged(folder), beside=True)

    async def load(self, folder: Path) -> None:
        self._version = await self._run(lambda rank: rank.load(folder))

    async def copy_into(self, model: PreTrainedModel) -> None:
        """Updates a model in the learner's own process."""
        await self._run(lambda rank: rank.exporter.copy_into(model))

    async def save_model(self, folder: Path, dtype: str, version: int) -> None:
        """Writes a folder that transformers and SGLang load."""
        await self._run(lambda rank: rank.exporter.save_model(folder, dtype), at_version=version)

    async def save_adapter(self, folder: Path, version: int) -> None:
        await self._run(lambda rank: rank.exporter.save_adapter(folder), at_version=version)

    async def checksums(self, served: list[str], dtype: str, ranks: int, version: int | None) -> Checksums:
        """Hashes some of the tensors that a server calls `served`; with no `version`, without the adapter."""
        return await self._run(
            lambda rank: rank.proof.checksums(served, dtype, ranks, version or 0, merged=version is not None),
            at_version=version,
        )

    async def unprovable(self, served: list[str], dtype: str, ranks: int) -> list[str]:
        """Lists the kinds of tensor that `checksums` never covers."""
        return await self._run(lambda rank: rank.proof.unprovable(served, dtype, ranks))

    async def free_memory(self) -> None:
        await self._run(lambda rank: rank.free_memory())

    async def cuda_report(self) -> CudaReport:
        return await self._run(lambda _: cuda_report())

    async def buckets(self, dtype: str) -> list[dict[str, TensorSpec]]:
        return await self._run(lambda rank: rank.exporter.buckets(dtype))

    async def host_group(self, server_url: str, server_device: str) -> tuple[str, int, str]:
        """Opens the rendezvous of a broadcast group, and returns its host, port and backend."""
        address = await self._run(lambda rank: rank.broadcaster and rank.broadcaster.host(server_url, server_device))
        assert address
        return address

    async def join_group(self, name: str, size: int) -> None:
        """Returns once the servers have joined too."""
        await self._run(lambda rank: rank.broadcaster.join(name, size) if rank.broadcaster else None)

    async def leave_group(self) -> None:
        await self._run(lambda rank: rank.broadcaster.leave() if rank.broadcaster else None)

    async def broadcast(self, names: list[str], dtype: str) -> None:
        """Sends one of the `buckets` to the group, whose servers must be receiving it."""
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
