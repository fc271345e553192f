"""Grades one stored episode again, in the order of Verifiers' own lifecycle, and gives its samples the result."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from typing import Any, cast

import numpy as np
import verifiers.v1 as vf
from verifiers.v1.agent import resolve_rollout_timeouts
from verifiers.v1.env import RunSlot
from verifiers.v1.envs.isolated_verifier import IsolatedVerifierEnv
from verifiers.v1.episode import EnvInfo
from verifiers.v1.errors import EnvError, TaskError, boundary
from verifiers.v1.trace import TraceTask
from verifiers.v1.utils.decorators import invoke

from harness.adapter import patches
from harness.adapter.box_use import noting
from harness.adapter.endpoints import check_judge_is_named
from harness.adapter.failures import RegradeFailures
from harness.adapter.grading_record import ENV_FINALIZE, FINALIZE, is_stock, scores, seed_grader
from harness.adapter.regrade.traces import StoredRun, TraceBuilder
from harness.adapter.regrade.unstored import as_the_harness
from harness.adapter.rejections import Fault
from harness.config.schema import EnvConfig
from harness.runtime.outages import waiting_out
from harness.runtime.scope import CatchFatalExit, EpisodeScope
from harness.runtime.seeds import EpisodeRandomness

_RUNTIME = "the rollout's box or runtime"


class Regrading:
    """This answers the calls that `patches` diverts while a stored episode is graded."""

    def __init__(
        self,
        environment: vf.Env,
        env: EnvConfig,
        task: vf.Task,
        runs: list[StoredRun],
        builder: TraceBuilder,
        *,
        seed: int | None,
        keep: Collection[str],
        has_every_run: bool,
    ) -> None:
        """Without the `seed` that its graders drew from, none may draw. Those in `keep` give their stored results."""
        self.env = env
        self.task = task
        self.randomness = EpisodeRandomness(seed or 0)
        self.refusals = builder.refusals
        self.failures = RegradeFailures(env, {run.trace.id for run in runs if run.sample})
        self.not_kept: set[str] = set()
        """The graders in `keep` that have no stored result."""
        self.slot = RunSlot(task, [run.trace for run in runs])
        self._environment = environment
        self._runs = {run.trace.id: run for run in runs}
        self._results: dict[str, dict[str, Any]] = {each: {} for each in self._runs}
        self._builder = builder
        self._seed = seed
        self._keep = keep
        self._has_every_run = has_every_run
        # With one at a time, a draw shows whose it was.
        self._turn: AbstractAsyncContextManager[None] = asyncio.Lock() if seed is None else nullcontext()

    async def verdict(self, scope: EpisodeScope) -> Fault | None:
        """Waits until the graders have ended, or the deadline of `scope`. Returns what fails the episode."""
        broken_off = None
        try:
            await scope.run(self._lifecycle)
        except Exception as error:
            broken_off = error
        return self.failures.verdict(self._environment, self.slot, broken_off)

    def results_of(self, run: StoredRun) -> dict[str, Any]:
        return self._results[run.trace.id]

    async def _lifecycle(self) -> None:
        patches.current_episode.set(cast(patches.EpisodeCalls, self))  # Nothing but graders will run.
        with noting(self.failures.box_use):
            for run in self._runs.values():
                if "gave" in run.record:
                    await self._grade_run(run)
                run.trace.is_completed = True
                self._builder.apply(run.trace, run.record.get("later", {}))
                for stage in ("played", "later"):
                    for name in run.record.get(stage, {}).get("rewards", {}).keys() - set(self._keep):
                        self.refusals.reasons[name] = "is recorded as the episode plays, which cannot be repeated"
            await self._finalize_episode()

    async def _grade_run(self, run: StoredRun) -> None:
        trace = run.trace
        seat = getattr(self._environment.config, trace.agent.name, None) or vf.AgentConfig()
        timed = run.task if run.task.data.timeout else self.task  # A seat's own data may be withheld.
        limits = resolve_rollout_timeouts(seat.timeout, timed)
        runtime = self.refusals.stand_in(_RUNTIME)
        trace.timing.agent.start = trace.timing.finalize.start = 1  # These tell `Failures` the stage.
        try:
            with _timing_out(trace, "finalize"):
                async with asyncio.timeout(limits.finalize), boundary(TaskError, "task finalize"):
                    await self._finalize_run(run, runtime)
            trace.timing.scoring.start = 1
            if run.record["gave"].keys() & (set(self._keep) - {FINALIZE}):
                self._builder.apply(trace, run.record.get("side_effects", {}))
            with _timing_out(trace, "scoring"):
                async with asyncio.timeout(limits.scoring), boundary(TaskError, "scoring"):
                    with self.refusals.reading("score"):
                        await run.task.score(trace, runtime)
            for name, result in run.record.get("agent_metrics", {}).items():
                trace.record_metrics(result if isinstance(result, dict) else {name: result})
        except Exception as error:
            if not self.failures.excuses_error(trace, error):
                trace.record_error(error)
                return
        trace.ok = True
        if run.task.scoring_deferred and isinstance(self._environment, IsolatedVerifierEnv):
            for name in [fn.__name__ for fn in run.task.hooks("reward")] or [ENV_FINALIZE]:
                self.refusals.reasons[name] = "is run on the files of the rollout's box, which were not stored"

    async def _finalize_run(self, run: StoredRun, runtime: object) -> None:
        task, trace = run.task, run.trace
        if is_stock(task.finalize, vf.Task.finalize):
            return
        if FINALIZE not in self._keep:
            given = {"trace": trace, "runtime": runtime}
            try:
                with CatchFatalExit(), self.randomness, self.calling(FINALIZE, trace):
                    await invoke(task.finalize, cast(Any, given))
            except Exception:
                if FINALIZE not in self.refusals.reasons:
                    raise
        if FINALIZE in self._keep or FINALIZE in self.refusals.reasons:  # One refusal then names the rewards too.
            self._builder.apply(trace, self._kept(run, FINALIZE, {}))

    async def _finalize_episode(self) -> None:
        task, environment = self.task, self._environment
        described = TraceTask.model_construct(type=type(task).__name__, data=task.data, key=None, hash=None)
        episode: vf.Episode = vf.Episode(env=EnvInfo(id=environment.config.env_id), task=described)
        episode.traces = list(self.slot.traces)
        self.refusals.withhold(described, "episode.task", ("key", "hash"))
        self.refusals.withhold(episode, "episode", ("id", *([] if self._has_every_run else ["traces"])))
        finalize = type(environment).finalize
        try:
            if finalize is not vf.Env.finalize and not self.refusals.reasons:
                async with asyncio.timeout(environment.config.timeout.finalize):
                    async with boundary(EnvError, f"{type(environment).__name__}.finalize()"):
                        with self.randomness, self.calling(ENV_FINALIZE, None):
                            await finalize(environment, task, episode)
            episode.ok = all(trace.ok for trace in episode.traces)
        except Exception as error:
            episode.is_timeout = isinstance(error, TimeoutError)
            if episode.is_timeout:
                error = TimeoutError(f"{type(environment).__name__}.finalize() exceeded env.timeout.finalize")
            self.failures.note_episode_error(error)
            episode.errors.append(vf.Error(type=type(error).__name__, message=str(error)))
        self.slot.traces = list(episode.traces)
        self.slot.episode = episode

    def _kept(self, run: StoredRun | None, name: str, stand_in: object) -> Any:
        if run is None or name not in run.record["gave"]:
            self.not_kept.add(name)
            return stand_in
        return run.record["gave"][name]

    @contextmanager
    def calling(self, name: str, trace: vf.Trace | None) -> Iterator[None]:
        with as_the_harness():
            run = self._runs.get(trace.id) if trace else None
        seed_grader(self._seed or 0, run.record.get("number") if run else None, name)
        before = _generators() if self._seed is None else None
        with self.refusals.reading(name):
            yield
        if before and before != _generators():
            self.refusals.reasons.setdefault(name, "draws random numbers, whose seed was not stored")

    async def grade(self, name: str, reward: Callable[[], Awaitable[object]], given: dict[str, Any]) -> object:
        """Waits for one reward, metric or judge. One that is refused gives 0, so that the others are tried too."""
        with as_the_harness():
            trace = given["trace"]
            run = self._runs.get(trace.id)
            service = f"a service of the reward {name} of {self.env.name}"
            try:
                if name in self._keep:
                    result = self._kept(run, name, 0.0)
                else:
                    async with self._turn:
                        result = await self.failures.grade(trace, lambda: waiting_out(service, reward))
            except Exception:
                if name not in self.refusals.reasons:
                    raise
            if name in self.refusals.reasons:
                return 0.0
            if run:
                with suppress(TypeError, ValueError):
                    self.results_of(run)[name] = scores(result)
            return result

    def check_judge(self, config: vf.BaseClientConfig) -> None:
        check_judge_is_named(config, self.env)


@contextmanager
def _timing_out(trace: vf.Trace, stage: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        trace.record_timeout(stage)


def _generators() -> tuple[object, ...]:
    state = cast(tuple[Any, ...], np.random.get_state())
    return random.getstate(), state[1].tobytes(), *state[2:]
