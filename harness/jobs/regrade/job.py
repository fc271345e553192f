"""Regrades a run a part at a time: one step's training rollouts, or its eval."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from rich.console import Console
from rich.progress import Progress

from harness.adapter.grading_record import GRADING
from harness.adapter.regrade.freezes import FreezeWatch
from harness.adapter.regrade.regrader import Regrader, graders_in
from harness.adapter.regrade.tasks import FoundTask, TaskDataChoice, TaskFinder
from harness.config.schema import Config, EnvConfig
from harness.errors import RunError, UsageError
from harness.jobs.regrade import settings
from harness.jobs.regrade.credit import settle_step
from harness.jobs.regrade.output import finish_folder, new_folder
from harness.jobs.regrade.report import Tally, outcomes
from harness.jobs.tasks import JobTasks
from harness.rollout.metrics import measure_eval
from harness.rollout.scoring import check_group
from harness.rollout.tasks import Task
from harness.runtime.aio import in_thread, uninterrupted
from harness.runtime.signals import EXIT_STOPPED, Stop, Stopped
from harness.state import Metrics, Mode, RolloutState, Status, by_group, episodes
from harness.state.rewards import is_scored
from harness.store import layout, parquet
from harness.store.folder import dated_folder
from harness.store.lineage import warn_of_inherited_steps

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Request:
    """This is what the user asked of a regrade."""

    run: Path
    recipe: str | None
    flags: Sequence[str]
    steps: Sequence[range]
    """With none, every step that has its messages."""
    keep: Sequence[str]
    task_data: TaskDataChoice


async def run_regrade(request: Request) -> None:
    run = request.run
    layout.read_description(run)
    args = settings.regrade_config(run, request.recipe, request.flags)
    parts = _choose_parts(request, args)
    folder = args.output_dir or dated_folder(Path("runs"))
    job = RegradeJob(request, args, folder)
    stop = Stop(args.grace_period_s, "removing what was written")
    with stop.listening(), stop.interrupting(), new_folder(folder, run):
        async with AsyncExitStack() as stack:
            await job.start(parts, stack)
            for part in parts:
                await job.regrade(part)
        finish_folder(folder, run, args, job.metrics, list(request.keep))
    if stop.requested and not layout.is_a_run(folder):
        log.info("stopped: nothing was written")
        raise Stopped(EXIT_STOPPED)
    print("\n".join(job.report()))
    print(f"the regraded run is {folder}")
    if not job.has_scored:
        raise RunError("every rollout failed")


def _choose_parts(request: Request, args: Config) -> list[layout.Part]:
    run = request.run
    stored = layout.parts(run)
    warn_of_inherited_steps(run)
    if not request.steps:
        layout.check_is_the_only_eval(run, "--step 0")
    if not stored and layout.read_description(run).get("command") == "eval":
        raise UsageError(
            f"the eval in {run} did not end: finish it with `harness eval RECIPE --output-dir {run} --resume`"
        )
    played = [part for part in stored if part.mode == "eval" or not args.sft.data]
    asked = [part for part in played if not request.steps or any(part.step in steps for steps in request.steps)]
    if not asked:
        raise UsageError(f"{run} holds no rollouts that were played" + " in those steps" * bool(played))
    whole = [part for part in asked if part.tokens.exists()]
    if pruned := sorted({part.step for part in asked if not part.tokens.exists()}):
        steps = f"steps {pruned[0]} to {pruned[-1]}" if len(pruned) > 1 else f"step {pruned[0]}"
        problem = f"the messages of {steps} of {run} are gone; see keep_token_steps"
        if request.steps or not whole:
            first = next((part.step for part in played if part.tokens.exists()), None)
            raise UsageError(problem + (f". The first step that has them is {first}" if first is not None else ""))
        log.warning("%s. The new folder begins at step %d", problem, whole[0].step)
    return whole


class RegradeJob:
    """The job grades parts into the new folder, and adds up what changed."""

    def __init__(self, request: Request, args: Config, folder: Path) -> None:
        self.metrics: dict[int, Metrics] = {}
        self.has_scored = False
        self._request = request
        self._args = args
        self._folder = folder
        self._tasks = JobTasks(args)
        self._graders: dict[tuple[str, str | None], tuple[Regrader, TaskFinder]] = {}
        """These and the tallies are by mode and environment."""
        self._tallies: dict[tuple[str, str | None], Tally] = {}
        self._changed_settings: list[tuple[str, object, object]] = []
        self._changed_data: Counter[str] = Counter()
        self._shaped = 0
        self._may_be_shaped = False
        self._progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)

    async def start(self, parts: list[layout.Part], stack: AsyncExitStack) -> None:
        """Refuses all that can be known before a grader is called, and starts the environments."""
        args, request = self._args, self._request
        for step in {layout.config_file(part.run, part.step): part.step for part in parts}.values():
            changed = settings.changed_settings(request.run, step, args)
            self._changed_settings += [each for each in changed if each not in self._changed_settings]
        needed: dict[tuple[str, str | None], None] = {}
        stored_graders: set[str] = set()
        for part in parts:
            for sample in parquet.read_summary(part):
                needed[part.mode, sample.env] = None
                runs = (sample.metadata.get(GRADING) or {}).get("runs", ())
                stored_graders.update(sample.rewards, sample.metrics, *map(graders_in, runs))
        if unknown := set(request.keep) - stored_graders:
            raise UsageError(f"--keep: the run has no result of {min(unknown)!r}, only of {sorted(stored_graders)}")
        freezes = FreezeWatch(min(args.worker_freeze_timeout_s, args.rollout_timeout_s))
        stack.enter_context(freezes.watching())
        regraders: dict[int, Regrader] = {}
        for mode, name in needed:
            env = settings.environment_for(args, cast(Mode, mode), name)
            if id(env) not in regraders:
                regraders[id(env)] = self._load(env, freezes)
                await stack.enter_async_context(regraders[id(env)].started())
            regrader = regraders[id(env)]
            tasks = self._todays_tasks(mode, env)
            finder = TaskFinder(
                regrader.environment.taskset, tasks, request.task_data, is_shuffled=bool(env.select.get("shuffle"))
            )
            self._graders[mode, name] = regrader, finder
        if self._progress.console.is_terminal:
            stack.enter_context(self._progress)

    def _load(self, env: EnvConfig, freezes: FreezeWatch) -> Regrader:
        try:
            regrader = Regrader(self._args, env, self._request.keep, freezes)
        except UsageError as error:
            if self._request.recipe:
                raise
            hint = f"If it has moved or changed, name its recipe: harness regrade {self._request.run} RECIPE"
            raise UsageError(f"{error}. {hint}") from None
        settings.check_no_secret_is_missing(env, regrader.seats)
        return regrader

    def _todays_tasks(self, mode: str, env: EnvConfig) -> Iterator[Task]:
        if mode == "eval":
            yield from (draw.task for draw in self._tasks.held_out() if draw.env == env.name)
        else:
            yield from next(each.tasks for each in self._tasks.training() if each.env == env.name)

    async def regrade(self, part: layout.Part) -> None:
        args, mode = self._args, cast(Mode, part.mode)
        samples = await in_thread(lambda: list(parquet.read(part)))
        before = outcomes(samples)
        self._shaped += sum(
            old.reward != each.reward for old, each in zip(before, samples, strict=True) if is_scored(old)
        )
        self._may_be_shaped |= mode == "train" and not any(GRADING in sample.metadata for sample in samples)
        regraded = await self._grade(part, samples)
        for group in by_group(samples):
            check_group(group, args, group[0].env, mode)
        for env in dict.fromkeys(sample.env for sample in samples):
            sides = ([each for each in side if each.env == env] for side in (before, samples))
            self._tallies.setdefault((mode, env), Tally(mode)).add(args, next(sides), next(sides), regraded)
        if mode == "train":
            figures = settle_step(
                args, samples, {id(each): old.cause for each, old in zip(samples, before, strict=True)}
            )
        else:
            for sample in samples:
                if sample.status != Status.ABORTED:
                    sample.fate = "failed" if sample.status == Status.FAILED else "evaluated"
            figures = measure_eval(args, samples)
        self.metrics.setdefault(part.step, {}).update(figures)
        self.has_scored |= any(sample.status not in (Status.FAILED, Status.ABORTED) for sample in samples)
        written = layout.Part(self._folder, part.step, mode)
        await uninterrupted(in_thread(lambda: parquet.write(written, samples, with_tokens=True)))

    async def _grade(self, part: layout.Part, samples: list[RolloutState]) -> set[int]:
        """Grades `max_in_flight` episodes at a time. Returns the `id` of each sample that was graded again."""
        waiting = list(self._with_tasks(part, by_group(samples)))
        bar = self._progress.add_task(f"step {part.step}, {part.mode}", total=len(waiting))
        queue = iter(waiting)
        regraded: set[int] = set()

        async def grade_some() -> None:
            for regrader, episode, found in queue:
                if await regrader.regrade(episode, found, cast(Mode, part.mode)):
                    regraded.update(map(id, episode))
                self._progress.advance(bar)

        async with asyncio.TaskGroup() as graders:
            for _ in range(min(self._args.max_in_flight, len(waiting))):
                graders.create_task(grade_some())
        self._progress.remove_task(bar)
        return regraded

    def _with_tasks(
        self, part: layout.Part, groups: Iterable[list[RolloutState]]
    ) -> Iterator[tuple[Regrader, list[RolloutState], FoundTask]]:
        for group in groups:
            regrader, finder = self._graders[part.mode, group[0].env]
            if sound := list(filter(regrader.may_regrade, episodes(group))):
                found = finder.find(group[0])
                self._changed_data.update(found.changed)
                for sample in group:
                    sample.task_data = found.data
                yield from ((regrader, episode, found) for episode in sound)

    def report(self) -> Iterator[str]:
        for key, old, new in self._changed_settings:
            yield f"{key}: {old!r} -> {new!r}"
        for name, count in self._changed_data.items():
            yield f"today's tasks have another {name!r} in {count} groups"
        if self._request.keep:
            yield f"kept as stored: {', '.join(self._request.keep)}"
        if self._shaped:
            yield f"hooks had changed {self._shaped} rewards. None runs now, so both sides are the environment's own"
        if self._may_be_shaped and settings.had_hooks(self._request.run):
            yield "no hook runs now, and the run's format does not say whether its hooks had changed any reward"
        for (_, env), tally in self._tallies.items():
            yield from tally.lines(str(env))
