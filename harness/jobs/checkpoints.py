"""Writes a job's checkpoints, one at a time, while training goes on."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from harness.config.schema import Config
from harness.jobs.best import Best, earlier_bests
from harness.rollout.source import Position
from harness.runtime.aio import uninterrupted
from harness.state import Metrics
from harness.store import layout
from harness.store.folder import RunFolder
from harness.trainer.learner import Learner


class Checkpoints:
    """This knows which step is on disk, which is on its way there, and when the next is due."""

    def __init__(self, args: Config, folder: RunFolder, step: int) -> None:
        self.saved_step = step
        self.awaiting_eval: set[int] = set()
        """The checkpoints of these steps stay, for a resume to evaluate."""
        self._args = args
        self._folder = folder
        self._begun_at = time.monotonic()
        self._writing: asyncio.Task[None] | None = None
        self._best = Best(args.keep_best, folder.path) if args.keep_best else None
        self._earlier_bests = earlier_bests(folder.path, args.keep_best)

    def note(self, line: Metrics) -> None:
        """Takes a step's figures, or its eval's, for `keep_best`."""
        if self._best:
            self._best.note(line)

    def is_due(self, step: int, *, is_evaluated: bool) -> bool:
        """One that is due by the clock is put off while another is being written."""
        if is_evaluated and self._best and self._best.is_of_evals:  # Its result may come after the weights have moved.
            return True
        interval = self._args.checkpoint_interval
        minutes = self._args.checkpoint_minutes
        is_free = not self._writing or self._writing.done()
        by_time = minutes and is_free and time.monotonic() - self._begun_at >= 60 * minutes
        return bool(by_time or (interval and step % interval == 0))

    def check(self) -> None:
        """Raises the error of a checkpoint that could not be written, or of a `keep_best` that names no metric."""
        self._check_writing()
        if self._best:
            self._best.check()

    def _check_writing(self) -> None:
        if self._writing and self._writing.done():
            written, self._writing = self._writing, None
            written.result()

    async def wait(self) -> None:
        if self._writing:
            await uninterrupted(asyncio.wait([self._writing]))
        self._check_writing()

    async def begin(self, learner: Learner, step: int, position: Position) -> None:
        """Returns once the ranks have copied their state. With no memory for a copy, it writes the checkpoint too."""
        await self.wait()
        if not await uninterrupted(self._stage(learner, step, position)):
            await self.save(learner, step, position)

    async def _stage(self, learner: Learner, step: int, position: Position) -> bool:
        if is_staged := await learner.stage():
            self._start(self._write(step, position, learner.save_staged))
        return is_staged

    async def save(self, learner: Learner, step: int, position: Position) -> None:
        """Returns once this step is on disk. It tries even if the checkpoint before has failed."""
        try:
            await self.wait()
        finally:
            if step > self.saved_step:
                self._start(self._write(step, position, learner.save))
                await self.wait()

    def _start(self, writing: Coroutine[Any, Any, None]) -> None:
        self._begun_at = time.monotonic()
        self._writing = asyncio.create_task(writing)

    async def _write(self, step: int, position: Position, save: Callable[[Path], Awaitable[None]]) -> None:
        await self._folder.write_checkpoint(step, position, save)
        self.saved_step = step
        await self.remove_old()

    async def remove_old(self) -> None:
        """One that the job reads as its model or its teacher stays too."""
        saved = layout.checkpoints(self._folder.path)
        read = {Path(name).resolve() for name in (self._args.model, self._args.teacher.model) if name}
        kept = self.awaiting_eval | self._earlier_bests | {each.step for each in saved if each.path.resolve() in read}
        if self._best and (best := self._best.among(saved)):
            kept.add(best.step)
        await self._folder.remove_old_checkpoints(but=kept)
