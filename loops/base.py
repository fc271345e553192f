"""A loop as the library offers it. A job does not come through here: it takes only the loop's `placement`."""

import asyncio
from contextlib import AsyncExitStack
from typing import ClassVar, Self

import verifiers.v1 as vf

from harness.adapter.placement import Placement
from harness.adapter.runner import EpisodeRunner
from harness.adapter.tasksets import TaskReader
from harness.config.schema import Config, EnvConfig
from harness.engines.protocol import Engine
from harness.engines.start import open_engine
from harness.errors import UsageError
from harness.seeds import derive_seed
from harness.state import Mode, RolloutGroup, check_mode


class BaseLoop:
    placement: ClassVar[type[Placement]]

    def __init__(self, args: Config, env: str | EnvConfig | None = None, *, engine: Engine | None = None) -> None:
        """`env` names one of several environments. With no `engine`, entering starts the config's."""
        self._args = args
        self._env = _choose(args, env)
        self._engine = engine
        self._runner = EpisodeRunner(args, self._env, self.placement(args, self._env))
        self._admission = asyncio.Semaphore(args.max_in_flight)
        self._own_engine = AsyncExitStack()
        self._groups = 0

    def tasks(self, limit: int | None = None) -> list[vf.Task]:
        """The environment's tasks, or its first `limit`."""
        tasks = TaskReader(self._args.seed).read(self._env, limit)
        if not isinstance(tasks, list):
            raise UsageError(f"the tasks of {self._env.name!r} never end: give a limit")
        return tasks

    async def run(self, task: vf.Task, n: int | None = None, mode: Mode = "train") -> RolloutGroup:
        """Play `n` episodes of `task`. In "train" mode, failed samples are in the group's `dropped`."""
        if self._engine is None:
            raise UsageError("use the loop in `async with`, which starts its engine")
        check_mode(mode)
        index = self._groups
        self._groups += 1
        group = await self._runner.run_group(
            task,
            numbers=range(n or self._args.n_samples_per_prompt),
            mode=mode,
            engine=self._engine,
            seed=derive_seed(self._args.seed, index),
            admission=self._admission,
        )
        for sample in (*group, *group.dropped):
            sample.group_index = index
            sample.task = task.key
        return group

    async def __aenter__(self) -> Self:
        try:
            await self._runner.start()
            if self._engine is None:
                self._engine = await self._own_engine.enter_async_context(open_engine(self._args))
                self._own_engine.callback(setattr, self, "_engine", None)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self._own_engine.aclose()
        finally:
            await self._runner.close()


def _choose(args: Config, env: str | EnvConfig | None) -> EnvConfig:
    if isinstance(env, EnvConfig):
        return env
    matches = [config for config in args.env if env in (None, config.name)]
    if len(matches) != 1:
        raise UsageError(f"name one of the recipe's environments: {[config.name for config in args.env]}")
    return matches[0]
