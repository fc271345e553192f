"""A running job records each step, and keeps its work on any way out.

A checkpoint of step N holds the learner after N, and the batch source's position between N and N + 1.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from harness.algorithms.batch import Batch
from harness.config.rules import worker_count
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.errors import RunError
from harness.jobs.checkpoints import Checkpoints
from harness.jobs.evals import Evals
from harness.jobs.fork import find_fork
from harness.jobs.health import Health, Streaks, gap_limit
from harness.jobs.idle import IdleMeter
from harness.jobs.logprob_probe import find_probe_rows, has_tokens_of
from harness.jobs.plan import make_plan
from harness.jobs.progress import Progress
from harness.jobs.rebuild import forking
from harness.jobs.setup import Setup
from harness.jobs.unexplained import UnexplainedFailures
from harness.rollout.manager import EvalNumbers
from harness.runtime.aio import uninterrupted
from harness.runtime.error_text import describe
from harness.runtime.garbage import freezing_new_objects
from harness.runtime.seeds import seed_globals
from harness.runtime.signals import EXIT_STOPPED, Stop, Stopped
from harness.state import Metrics
from harness.store import layout
from harness.store.layout import EVAL_KEY
from harness.store.trackers import Trackers
from harness.trainer.learner import Learner, Report

log = logging.getLogger(__name__)


@asynccontextmanager
async def running_job(args: Config, purpose: Literal["train", "sft", "eval"]) -> AsyncIterator["Job"]:
    """Sets the job up. However the block ends, the last trained step is saved; after a signal, `Stopped` is raised."""
    plan = make_plan(args, purpose)
    stop = Stop(args.grace_period_s)
    with ExitStack() as signals:  # Outermost, so that the grace period bounds the shutdown too.
        async with AsyncExitStack() as stack:
            setup = Setup(plan, stack)
            fork = find_fork(plan.args, plan.folder) if plan.trains else None
            with freezing_new_objects(unless_frozen=True):
                setup.read_input()
                async with forking(setup, fork) if fork else nullcontext():
                    await setup.start_all()
            job = stack.enter_context(closing(Job(setup, stop)))
            if plan.trains:  # Until now, and in an eval, a signal ends the process at once.
                signals.enter_context(stop.listening())
            try:
                with stop.interrupting():
                    yield job
                    await job.wait_for_eval()
            except BaseException:
                await job.save_after_error()
                raise
            await job.finish()
    if stop.requested:
        log.info("stopped after step %d; %s", job.step, job.how_to_resume)
        raise Stopped(EXIT_STOPPED)


@dataclass(frozen=True)
class _Unrecorded:
    """This batch has been handed out, and its step is not recorded yet."""

    batch: Batch
    started_at: float
    storing: asyncio.Task[None]


class Job:
    """A job hands out one batch for each step, and records, evaluates and saves what was learnt from it."""

    def __init__(self, setup: Setup, stop: Stop) -> None:
        plan = setup.plan
        self.step = setup.resumed_at
        """The last step that is recorded."""
        self.path = plan.folder
        self.how_to_resume = f"go on with --resume --output-dir {plan.folder}"
        self._args = plan.args
        self._steps = plan.steps
        self._setup = setup
        self._folder = setup.folder
        self._source = setup.source
        self._stop = stop
        self._position = self._source.state()
        self._checkpoints = Checkpoints(plan.args, setup.folder, self.step)
        self._evals = Evals(setup, self._log_eval)
        self._meter = IdleMeter()
        self._unrecorded: _Unrecorded | None = None
        self._line: Metrics = {}
        """The figures so far of the step that is under way."""
        samples = self._steps and not plan.replay  # A replay may leave the weights that sampled.
        self._health = Health(gap_limit(self.learner.dtype, self.engine.dtype), self._steps) if samples else Health()
        self._unexplained = UnexplainedFailures(plan.args)
        self._streaks = Streaks()
        self._trackers = Trackers(plan.args, plan.folder, self.step)
        self._progress = Progress(self._steps, self.step, setup.journal)
        self.journal = setup.journal

    @property
    def engine(self) -> Engine:
        return self._setup.engine

    @property
    def learner(self) -> Learner:
        """Only a training job has one."""
        return self._setup.learner

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Shows `phase` in the live display, and logs it as `time/<phase>`."""
        self._progress.doing = phase
        started = time.monotonic()
        yield
        self._line[f"time/{phase}"] = time.monotonic() - started

    async def batches(self) -> AsyncIterator[Batch]:
        """Yields each step's batch when the source has gathered it. Record each before asking for the next."""
        await self._make_up_evals()
        self._checkpoints.check()
        self._meter = IdleMeter()
        await self._start_rollouts()
        while self._goes_on:
            started = time.monotonic()
            with self.timed("rollout"):
                batch = await self._source.collect(self.step + 1, self.learner.version)
            if self._lacks_current_tokens(batch):
                batch.probe_rows = partial(find_probe_rows, self._args, self._setup.manager, self.engine, batch.rows)
            storing = asyncio.create_task(self._folder.write_rollouts(batch.step, "train", batch.samples))
            self._unrecorded = _Unrecorded(batch, started, storing)
            if self.evaluates_after(batch.step):
                self._evals.make_way()
            yield batch
            if self._unrecorded:
                raise RunError(f"step {batch.step} was not recorded: call `job.record` before the next batch")

    async def record(self, batch: Batch, report: Report) -> None:
        """Ends a step: logs it, and starts whichever are due of its eval, the next rollouts and a checkpoint."""
        numbers = None
        try:
            await self._complete(report)
            if self.evaluates_after(self.step):
                await self._evals.wait()
                numbers = self._reserve_numbers()
                if not self._evaluates_in_the_background:
                    await self._evaluate_now(numbers)
                    numbers = None
            await self._setup.take_workers_notes()
            self._line |= self._meter.read(self.engine.server_count, self._line.get("time/train"))
        finally:
            self._write_line()
        self._evals.check()
        self._checkpoints.check()
        if "train" in self._setup.plan.modes:
            self._unexplained.check(batch.samples)
        self._streaks.check(batch, report)
        if numbers:
            self._checkpoints.awaiting_eval.add(self.step)
            await self._evals.start(self.step, numbers, may_reserve=True)
        await self._start_rollouts()
        is_due = self._checkpoints.is_due(self.step, is_evaluated=self.evaluates_after(self.step))
        if self._goes_on and (is_due or (numbers and self._evals.has_own_server)):
            with self.timed("checkpoint"):  # It is on the next line, whose time it is part of.
                await self._checkpoints.begin(self.learner, self.step, self._position)

    async def evaluate(self) -> Batch:
        """Evaluates the weights that the engine serves now, into the line of the last recorded step."""
        await self._evals.wait()
        self._progress.doing = "eval"
        batch = await self._evals.play(self.step, None)
        self._position = self._source.state()  # Its samples have taken indexes.
        self._log_eval(self.step, batch.metrics)
        return batch

    async def wait_for_eval(self) -> None:
        await self._evals.wait()

    async def finish(self) -> None:
        """Record a step that was trained and not yet recorded, and save. An eval under way is left to a resume."""
        try:
            await self._evals.cancel()
            if unrecorded := self._unrecorded:
                report = self.learner.last_report
                if report and report.step == unrecorded.batch.step:
                    try:
                        await self._complete(report)
                    finally:
                        self._write_line()
                else:
                    await unrecorded.storing
        finally:
            if self._setup.plan.trains:
                self._progress.doing = "checkpoint"
                await uninterrupted(self._checkpoints.save(self.learner, self.step, self._position))
                await self._checkpoints.remove_old()

    async def save_after_error(self) -> None:
        """Does as `finish` does, but lets no further error hide the first."""
        if self._streaks.failed_steps == self.step > 0 and not self._unrecorded:
            # Nothing but failures so far: a resume should begin again, and not skip those steps.
            await asyncio.gather(self._evals.cancel(), self._checkpoints.wait(), return_exceptions=True)
            return
        try:
            await self.finish()
        except Exception as error:
            log.warning("step %d could not be stored in full: %s", self.step, describe(error))
        if saved_step := self._checkpoints.saved_step:
            log.info("step %d is saved; %s", saved_step, self.how_to_resume)

    def close(self) -> None:
        self._progress.close()
        self._trackers.close()

    @property
    def _goes_on(self) -> bool:
        return self.step < self._steps and not self._stop.requested

    def evaluates_after(self, step: int) -> bool:
        interval = self._args.eval.interval
        due = step in (0, self._steps) or bool(interval and step % interval == 0)
        return due and self._setup.plan.evaluates

    def _lacks_current_tokens(self, batch: Batch) -> bool:
        is_overlapped = self._args.max_staleness > 0 and "train" in self._setup.plan.modes
        return is_overlapped and not any(has_tokens_of(self.learner.version, row.branch) for row in batch.rows)

    @property
    def _evaluates_in_the_background(self) -> bool:
        """Episodes in this process reseed the generators that hooks draw from, which an exact resume must repeat."""
        args = self._args
        return self._goes_on and bool(worker_count(args) or args.max_staleness or not self._setup.hooks.any_in_the_job)

    async def _start_rollouts(self) -> None:
        if self._goes_on:
            seed_globals(self._args.seed, self.step)
            await self._source.start(self.step + 1, self.learner.version)

    async def _complete(self, report: Report) -> None:
        """The step and the position move first, with no wait between, so that they always match the learner."""
        unrecorded = self._unrecorded
        assert unrecorded
        self._unrecorded = None
        self.step = report.step
        self._position = self._source.state()
        self._line |= unrecorded.batch.metrics | report.metrics
        if report.waited_s:
            self._line["time/eval_wait"] = report.waited_s
            if "time/train" in self._line:
                self._line["time/train"] -= report.waited_s
        try:
            await uninterrupted(unrecorded.storing)
        finally:
            seconds = time.monotonic() - unrecorded.started_at - report.waited_s
            self._line["time/step"] = seconds
            self._line["time/tokens_per_s"] = self._line.get("rollout/sampled_tokens", 0) / seconds

    def _reserve_numbers(self) -> EvalNumbers:
        numbers = self._setup.manager.reserve_numbers(len(self._setup.held_out))
        self._position = self._source.state() | {EVAL_KEY: list(numbers)}
        return numbers

    async def _evaluate_now(self, numbers: EvalNumbers) -> None:
        self._progress.doing = "eval"
        self._line |= (await self._evals.play(self.step, numbers)).metrics
        self._line["time/eval_wait"] = self._line.get("time/eval_wait", 0) + self._line["time/eval"]

    async def _make_up_evals(self) -> None:
        """Plays the eval before training, and any that a run had begun when it ended."""
        begun = {each.step: each for each in self._folder.awaiting_eval()} if self._setup.plan.evaluates else {}
        self._checkpoints.awaiting_eval.update(begun)
        self._progress.doing = "eval"
        if earlier := [each for step, each in begun.items() if step < self.step]:
            for checkpoint in earlier:
                await self._serve(checkpoint.path)
                batch = await self._evals.play(checkpoint.step, EvalNumbers(*checkpoint.position()[EVAL_KEY]))
                self._log_eval(checkpoint.step, batch.metrics)
            await self._serve(layout.checkpoints(self.path)[-1].path)
        if self.step in begun:
            numbers = EvalNumbers(*begun[self.step].position()[EVAL_KEY])
        elif self.evaluates_after(self.step) and not (self.step and "time/eval" in self._folder.metrics_of(self.step)):
            numbers = self._reserve_numbers()  # Step 0's is made anew, with its counters.
        else:
            return
        if self._evaluates_in_the_background:
            await self._evals.start(self.step, numbers, may_reserve=self.step in begun)
        else:
            self._log_eval(self.step, (await self._evals.play(self.step, numbers)).metrics)

    async def _serve(self, checkpoint: Path) -> None:
        await self.learner.load(checkpoint)
        await self.engine.publish(self.learner)

    def _write_line(self) -> None:
        self._folder.write_position(self.step, self._position)
        line = self._folder.write_metrics(self.step, self._line)
        self._line = {}
        self._checkpoints.note(line)
        self._trackers.log(line)
        self._progress.show(line)
        for warning in self._health.warnings(line):
            log.warning("%s", warning)

    def _log_eval(self, step: int, metrics: Metrics) -> None:
        added = self._folder.add_eval_metrics(step, metrics)
        self._checkpoints.note(added)
        self._checkpoints.awaiting_eval.discard(step)
        self._trackers.log(added)
        self._progress.show(added)
