"""Runs a job's evals beside its training, one at a time, each on exactly one version.

An eval that is cut short must be made up on a resume, so its weights must last. Either the learner keeps them, and
holds its next update until the eval ends; or a server keeps them for the eval and a checkpoint for a resume.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from harness.algorithms.batch import Batch
from harness.jobs.setup import Setup
from harness.rollout.manager import EvalNumbers
from harness.runtime.aio import cancel, uninterrupted
from harness.state import Metrics

log = logging.getLogger(__name__)


class Evals:
    """This plays and stores evals. `log_metrics` adds figures to the line of a step."""

    def __init__(self, setup: Setup, log_metrics: Callable[[int, Metrics], None]) -> None:
        self.has_own_server = False
        self._servers = 1
        self._setup = setup
        self._log_metrics = log_metrics
        self._running: asyncio.Task[None] | None = None

    async def play(self, step: int, numbers: EvalNumbers | None, *, is_alone: bool = True) -> Batch:
        """Evaluates the weights that the engine serves, and stores the rollouts."""
        setup = self._setup
        started = time.monotonic()
        batch = await setup.manager.evaluate(
            setup.held_out, step, setup.engine.version, numbers, is_alone=is_alone, places=self._places
        )
        batch.metrics["time/eval"] = time.monotonic() - started
        await uninterrupted(setup.folder.write_rollouts(step, "eval", batch.samples))
        return batch

    def _places(self) -> float:
        """Unless an update waits for it, an eval takes only its servers' share of `max_in_flight`."""
        setup = self._setup
        if not self._running or setup.learner.update_after:
            return math.inf
        servers = setup.engine.server_count
        return setup.plan.args.max_in_flight * min(self._servers, servers - 1) / servers

    async def start(self, step: int, numbers: EvalNumbers, *, may_reserve: bool) -> None:
        """An eval `may_reserve` a server only if its step has a checkpoint, or is about to."""
        self.has_own_server = may_reserve and await self._setup.engine.reserve_for_eval(self._servers)
        self._running = asyncio.create_task(self._run(step, numbers))
        if not self.has_own_server:
            self._setup.learner.update_after = self._running
        await asyncio.sleep(0)  # Its episodes get their places before the next step's.

    def make_way(self) -> None:
        """The next eval is due after the coming update, which must therefore reach every server."""
        if self.has_own_server and self._running and not self._running.done():
            self._servers = min(2 * self._servers, self._setup.engine.server_count)  # It has outlasted its interval.
        self._setup.learner.update_after = self._running

    async def _run(self, step: int, numbers: EvalNumbers) -> None:
        batch = await self.play(step, numbers, is_alone=False)
        if self.has_own_server and not await self._setup.engine.release_from_eval():
            log.warning("the eval of step %d lost its server; its checkpoint is kept, and --resume makes it up", step)
            self._setup.folder.remove_rollouts(step, "eval")
        else:
            self._log_metrics(step, batch.metrics)

    def check(self) -> None:
        """Raises the error of an eval that could not go on."""
        if self._running and self._running.done():
            ended, self._running = self._running, None
            self._setup.learner.update_after = None
            ended.result()

    async def wait(self) -> None:
        if self._running:
            await asyncio.wait([self._running])
        self.check()

    async def cancel(self) -> None:
        if running := self._running:
            self._running = self._setup.learner.update_after = None
            await cancel([running])
