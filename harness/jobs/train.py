"""`harness train`: collect, train, publish, record."""

import asyncio
import gc
import json
import logging
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from harness.config.rules import check_training
from harness.config.schema import Config
from harness.engines.protocol import Engine, Weights
from harness.errors import RunError
from harness.jobs.health import Health, gap_limit
from harness.jobs.progress import Progress
from harness.jobs.services import check_model, open_services
from harness.rollout.hooks import Hooks
from harness.rollout.manager import RolloutManager, Rollouts
from harness.rollout.metrics import Metrics
from harness.rollout.replay import Replay
from harness.rollout.tasks import Draw, TaskSource, eval_draws
from harness.seeds import seed_globals
from harness.signals import Stop, Stopped
from harness.store.folder import RunFolder, choose_folder
from harness.store.trackers import Trackers, chosen_trackers
from harness.workers.local import RolloutWorker

log = logging.getLogger(__name__)

T = TypeVar("T")

FAILED_STEPS_IN_A_ROW = 3


async def train(args: Config) -> None:
    check_training(args)
    chosen_trackers(args)
    args = args.model_copy(update={"output_dir": choose_folder(args)})
    assert args.output_dir
    async with AsyncExitStack() as stack:
        hooks, worker, held_out = Hooks(args), None, list[Draw]()
        if args.load_debug_rollout_data:
            replay = Replay(args, args.load_debug_rollout_data)
            args.steps = replay.steps
        else:
            seed_globals(args.seed, "tasks")
            source = TaskSource(args)
            if args.eval.interval != 0 and (args.eval.envs or (args.eval.n_tasks and not args.env)):
                held_out = eval_draws(args, args.eval.envs)
            worker = RolloutWorker(args)
            stack.push_async_callback(worker.close)
            await worker.check("train", source.known_tasks())
            await worker.check("eval", held_out)
        check_model(args)

        folder = RunFolder(args, args.output_dir)
        stack.callback(folder.close)
        step, checkpoint = folder.last_checkpoint()
        log.info("run folder: %s%s", folder.path, f", resuming after step {step}" if step else "")
        services = await open_services(args, stack)
        engine = await services.engine(folder.path, training=True) if worker else None
        trainer = await services.trainer()
        manager: RolloutManager | Replay
        if worker and engine:
            manager = RolloutManager(args, hooks, source, await services.workers(worker, engine))
        else:
            manager = replay
        stack.push_async_callback(manager.close)
        if checkpoint:
            await trainer.call("load", checkpoint.absolute())
            manager.restore(json.loads((checkpoint / "run_state.json").read_bytes()))
        version = await trainer.call("version")
        if engine:
            await engine.adopt(trainer, version)

        folder.begin(step)
        trackers, progress = Trackers(args, folder.path, step), Progress(args.steps, step)
        stack.callback(trackers.close)
        stack.callback(progress.close)
        await Training(args, manager, trainer, engine, held_out, folder, trackers, progress, step, version).run()


@dataclass
class Training:
    args: Config
    manager: RolloutManager | Replay
    trainer: Weights
    engine: Engine | None
    held_out: list[Draw]
    folder: RunFolder
    trackers: Trackers
    progress: Progress
    step: int
    """The last step that is recorded."""
    version: int

    def __post_init__(self) -> None:
        self._stop, self._not_finite = Stop(self.args.grace_period_s), 0
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._position = self.manager.state()
        self._failed_steps: list[Counter[tuple[str | None, str | None]]] = []

    async def run(self) -> None:
        self._health = Health(gap_limit(await self.trainer.call("dtype"), self.engine.dtype if self.engine else ""))
        gc.freeze()  # Or each full collection would walk every object of torch and Verifiers, stalling the loop.
        with self._stop.listening():
            await self._evaluate_if_missing()
            self._start_rollouts()
            while self.step < self.args.steps and not self._stop.requested:
                await self._one_step()
            await self._save()
        if self._stop.requested:
            raise Stopped(f"stopped after step {self.step}; go on with --resume --output-dir {self.folder.path}")

    async def _one_step(self) -> None:
        step, started, metrics = self.step + 1, time.monotonic(), Metrics()
        try:
            collecting = self._stop.interrupts(self.manager.collect(step, self.version))
            rollouts = await self._timed("rollout", collecting, metrics)
        except Stopped:
            return
        except RunError:
            await self._save()
            raise
        metrics |= rollouts.metrics | {"train/skipped": 1}
        failure = None
        async with asyncio.TaskGroup() as meanwhile:
            meanwhile.create_task(self.folder.write_rollouts(step, "train", rollouts.samples))
            if rollouts.rows:
                metrics |= await self._timed("train", self.trainer.call("step", rollouts.rows), metrics)
                try:
                    await self._publish(metrics)
                except RunError as error:
                    failure = error
        metrics["time/step"] = time.monotonic() - started
        metrics["time/tokens_per_s"] = metrics.get("rollout/sampled_tokens", 0) / metrics["time/step"]
        self.step, self._position = step, self.manager.state()
        try:
            if failure:
                raise failure
            await self._evaluate(metrics)
        except RunError:  # The trainer is whole, so its work is kept.
            self._record(metrics)
            await self._save()
            raise
        self._record(metrics)
        await self._count_failures(rollouts)
        self._start_rollouts()
        interval, minutes = self.args.checkpoint_interval, self.args.checkpoint_minutes
        if (interval and step % interval == 0) or (minutes and time.monotonic() - self._saved_at >= 60 * minutes):
            await self._save()

    async def _timed(self, phase: str, work: Awaitable[T], metrics: Metrics) -> T:
        self.progress.doing, started = phase, time.monotonic()
        result = await work
        metrics[f"time/{phase}"] = time.monotonic() - started
        return result

    async def _publish(self, metrics: Metrics) -> None:
        self._not_finite = self._not_finite + 1 if metrics["train/skipped"] else 0
        if self._not_finite == FAILED_STEPS_IN_A_ROW:
            raise RunError(f"the loss or gradient was not finite in {FAILED_STEPS_IN_A_ROW} steps in a row")
        if self._not_finite:
            log.warning("step %d is skipped: its loss or gradient is not finite", self.step + 1)
            return
        self.version += 1
        if self.engine and not self._stop.requested:
            await self._timed("publish", self.engine.publish(self.trainer, self.version), metrics)

    def _start_rollouts(self) -> None:
        if self.step < self.args.steps and not self._stop.requested:
            seed_globals(self.args.seed, self.step)
            self.manager.start(self.step + 1, self.version)

    async def _evaluate(self, metrics: Metrics) -> bool:
        """If it is due. Nothing is published meanwhile, so it sees one version."""
        interval = self.args.eval.interval
        due = self.step in (0, self.args.steps) or (interval and self.step % interval == 0)
        if not (due and self.held_out and isinstance(self.manager, RolloutManager)):
            return False
        try:
            evaluating = self._stop.interrupts(self.manager.evaluate(self.held_out, self.step, self.version))
            rollouts = await self._timed("eval", evaluating, metrics)
        except Stopped:
            return False
        await self.folder.write_rollouts(self.step, "eval", rollouts.samples)
        metrics |= rollouts.metrics
        self._position = self.manager.state()
        return True

    async def _evaluate_if_missing(self) -> None:
        """The eval before training, or one that a signal cut short. Step 0's is made anew, with its counters."""
        metrics = self.folder.metrics_of(self.step) if self.step else {}
        if "time/eval" not in metrics and await self._evaluate(metrics):
            self._record(metrics, replace=True)

    def _record(self, metrics: Metrics, *, replace: bool = False) -> None:
        line: dict[str, Any] = self.folder.write_metrics(self.step, metrics, replace=replace)
        self.trackers.log(line)
        self.progress.show(line)
        for warning in self._health.warnings(line):
            log.warning("%s", warning)

    async def _count_failures(self, rollouts: Rollouts) -> None:
        if not rollouts.emptied_by_failures:
            self._failed_steps.clear()
            return
        self._failed_steps.append(Counter((s.cause, s.error) for s in rollouts.samples if s.fate == "failed"))
        if len(self._failed_steps) == FAILED_STEPS_IN_A_ROW:
            failures = sum(self._failed_steps, Counter())
            cause = Counter(cause for cause, _ in failures.elements()).most_common(1)[0][0]
            error = next(error for (other, error), _ in failures.most_common() if other == cause)
            if self.version:
                await self._save()
            raise RunError(f"failures emptied {FAILED_STEPS_IN_A_ROW} steps in a row; most were {cause}: {error}")

    async def _save(self) -> None:
        if self.step > self._saved_step:
            self.progress.doing = "checkpoint"
            await self.folder.write_checkpoint(self.step, self.trainer, self._position)
            self._saved_step, self._saved_at = self.step, time.monotonic()
