"""What the two loops share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import verifiers.v1 as vf
from verifiers.v1.utils.compile import resolve_runtime_config

from harness.adapter.environment import blaming, read_tasks
from harness.adapter.runner import EpisodeRunner
from harness.config.schema import Config, EnvConfig
from harness.engines.protocol import Engine
from harness.engines.start import open_engine
from harness.errors import UsageError
from harness.rollout.scoring import check_rewards
from harness.seeds import derive_seed
from harness.state import Mode, RolloutGroup, RolloutState
from loops.agents.choose import make_agent


@dataclass
class _Placement:
    agent: Callable[[dict[str, Any] | None], vf.Harness]
    runtime: Callable[[], Any]


class Loop(ABC):
    _default_agent: ClassVar[str]
    _keep: ClassVar[Callable[[list[RolloutState], Mode], list[RolloutState]]]

    def __init__(self, args: Config, env: str | EnvConfig | None = None, *, engine: Engine | None = None) -> None:
        """`env` names one of several environments. With no `engine`, entering starts the config's."""
        self._args, self._env, self._engine = args, _choose(args, env), engine
        placement = _Placement(lambda table: make_agent(table or {"id": self._default_agent}, args), self._runtime)
        self._runner = EpisodeRunner(args, self._env, placement)
        self._admission = asyncio.Semaphore(args.max_in_flight)
        self._resources = AsyncExitStack()
        self._starting = asyncio.Lock()
        self._started = False
        self._groups = 0

    @abstractmethod
    def _runtime(self) -> Any:
        """The runtime config of a seat that names none."""

    def tasks(self, limit: int | None = None) -> list[vf.Task]:
        """The environment's tasks, or its first `limit`."""
        tasks = read_tasks(self._env, limit)
        if not isinstance(tasks, list):
            raise UsageError(f"the tasks of {self._env.name!r} never end: give a limit")
        return tasks

    async def run(self, task: vf.Task, n: int | None = None, mode: Mode = "train") -> RolloutGroup:
        """Play `n` episodes of `task`. In "train" mode, failed samples are in the group's `dropped`."""
        if self._engine is None:
            raise UsageError("use the loop in `async with`, which starts its engine")
        type(self)._keep([], mode)
        index, self._groups = self._groups, self._groups + 1
        seed = derive_seed(self._args.seed, index)
        group = await self._run(task, n or self._args.n_samples_per_prompt, mode, self._engine, seed, self._admission)
        for sample in (*group, *group.dropped):
            sample.group_index, sample.task = index, task.key
        return group

    async def _run(
        self, task: vf.Task, n: int, mode: Mode, engine: Engine, seed: int, admission: asyncio.Semaphore
    ) -> RolloutGroup:
        if not self._started:
            await self._start()
        async with asyncio.TaskGroup() as playing:
            episodes = [
                playing.create_task(self._runner.play(task, engine, mode, seed, i, admission)) for i in range(n)
            ]
        samples = [sample for episode in episodes for sample in episode.result()]
        check_rewards(samples, self._args.reward_key)
        kept = type(self)._keep(samples, mode)
        ids = set(map(id, kept))
        return RolloutGroup(kept, dropped=[sample for sample in samples if id(sample) not in ids])

    def _check_task(self, task: vf.Task) -> None:
        if task.data.image is None:
            return
        with blaming(self._env):
            for seat in self._runner.seats.values():
                config: Any = resolve_runtime_config(seat.runtime, task)
                if hasattr(config, "root"):
                    config.root()

    async def _start(self) -> None:
        async with self._starting:
            if not self._started:
                await self._preflight()
                await self._resources.enter_async_context(self._runner.serving())
                self._started = True

    async def _preflight(self) -> None:  # noqa: B027 (only the sandbox has something to try)
        pass

    async def __aenter__(self) -> Self:
        try:
            await self._start()
            if self._engine is None:
                self._engine = await self._resources.enter_async_context(open_engine(self._args))
                self._resources.callback(setattr, self, "_engine", None)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._started = False
        await self._resources.aclose()


def _choose(args: Config, env: str | EnvConfig | None) -> EnvConfig:
    if isinstance(env, EnvConfig):
        return env
    matches = [config for config in args.env if env in (None, config.name)]
    if len(matches) != 1:
        raise UsageError(f"name one of the recipe's environments: {[config.name for config in args.env]}")
    return matches[0]
