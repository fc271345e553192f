"""The localhost and sandbox loops share this base. `harness` never imports them, but finds each by entry point."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from importlib.metadata import entry_points
from typing import Any, Self

import verifiers.v1 as vf

from harness.adapter.endpoints import check_reachable_from
from harness.adapter.episode import Episode
from harness.adapter.runner import EpisodeRunner
from harness.adapter.seats import RuntimeConfig
from harness.adapter.tasksets import TaskReader
from harness.config.schema import ClientConfig, Config, EnvConfig
from harness.engines.endpoint import NoEngine
from harness.engines.protocol import Engine
from harness.engines.start import open_engine
from harness.errors import UsageError
from harness.rollout.scoring import settle_group
from harness.runtime.activity import tracked
from harness.runtime.scope import deadline_paused
from harness.runtime.seeds import EpisodeRandomness, derive_seed
from harness.state import Mode, RolloutGroup, RolloutState, check_mode, is_skipped

MAX_STARTS_PER_TICK = 16
"""Episodes started in one pass of the event loop, so that a burst does not delay replies."""

Images = dict[Hashable, Callable[..., AbstractAsyncContextManager[object]]]
"""For each container image, a function that holds it in the cache, and fetches it if need be or with `refresh`."""


class AgentLoop(ABC):
    """An agent loop plays one environment. A subclass says where agents act, and writes `run`."""

    def __init__(self, args: Config, env: str | EnvConfig | None = None, *, engine: Engine | None = None) -> None:
        """`env` names one of several environments. An `engine` takes the place of the config's, or of `[client]`."""
        if engine and not isinstance(engine, NoEngine):
            args = args.model_copy(update={"client": ClientConfig()})
        self.args = args
        self.env = _choose(args, env)
        self.runner = EpisodeRunner(args, self.env, self.default_runtime(), self.make_agent)
        for path, client in self.runner.endpoints:
            check_reachable_from(engine, client, path)
        self._engine = engine
        self._own_engine = AsyncExitStack()
        self._in_flight = asyncio.Semaphore(args.max_in_flight)
        self._starts = asyncio.Semaphore(MAX_STARTS_PER_TICK)
        self._groups = 0
        self._seed: int | None = None
        self._episode: int | None = None
        self.prepare()

    @abstractmethod
    def prepare(self) -> None:
        """Checks the settings that concern this kind of loop, once the seats are known."""

    @abstractmethod
    async def run(self, task: vf.Task, n: int | None = None, mode: Mode = "train") -> RolloutGroup: ...

    @abstractmethod
    def default_runtime(self) -> RuntimeConfig:
        """Returns the runtime of a seat that names none."""

    @abstractmethod
    def make_agent(self, seat: str, table: dict[str, Any] | None, runtime: RuntimeConfig) -> vf.Harness:
        """Builds one of our agents from a seat's `harness` table, or with none the loop's default."""

    async def check_machine(self) -> None:  # noqa: B027 (only boxes need anything of it)
        """Runs before the first rollout, so that what this machine lacks is one error and not one per rollout."""

    def check_task(self, task: vf.Task) -> None:
        self.runner.check_task(task)

    def images_of(self, task: vf.Task) -> Images:
        return {}

    def tasks(self, limit: int | None = None) -> list[vf.Task]:
        """Returns the environment's tasks, or its first `limit`."""
        tasks = TaskReader(self.args.seed).read(self.env, limit)
        if not isinstance(tasks, list):
            raise UsageError(f"the tasks of {self.env.name!r} never end: give a limit")
        return tasks

    def bind(self, engine: Engine, seed: int, episode: int | None = None) -> Self:
        """Returns a view of this loop whose `run` plays the group with this `seed`, or only that `episode` of it."""
        bound = copy.copy(self)
        bound._engine, bound._seed, bound._episode = engine, seed, episode
        return bound

    async def new_episodes(self, task: vf.Task, n: int | None, mode: Mode) -> list[Episode]:
        """Each one's seed comes from its number, so it does not matter how a group is divided into calls."""
        if self._engine is None:
            raise UsageError("use the loop in `async with`, which starts its engine")
        check_mode(mode)
        index = self._groups
        self._groups += 1
        await self.start()
        group_seed = derive_seed(self.args.seed, index) if self._seed is None else self._seed
        first = self._episode or 0
        return [
            Episode(
                args=self.args,
                env=self.env,
                seats=self.runner.seats,
                chat=self.runner.chat,
                engine=self._engine,
                task=task,
                mode=mode,
                number=number,
                group_index=index if self._seed is None else None,
                seed=(seed := derive_seed(group_seed, number)),
                affinity=group_seed,
                randomness=None if self._episode is None else EpisodeRandomness(seed),
            )
            for number in range(first, first + (n or self.args.n_samples_per_prompt))
        ]

    @asynccontextmanager
    async def admitted(
        self, episode: Episode, needs: AbstractAsyncContextManager[object] | None = None
    ) -> AsyncIterator[None]:
        """Holds a place under `max_in_flight`, and what else the episode `needs`. The wait is outside any deadline."""
        with tracked("queue") as episode.activity:
            async with AsyncExitStack() as held:
                with deadline_paused():
                    await held.enter_async_context(self._in_flight)
                    await held.enter_async_context(episode.engine.room_for_an_episode(episode.mode))
                    async with self._starts:
                        await asyncio.sleep(0)
                    episode.activity.set("environment")
                    await held.enter_async_context(needs or nullcontext())
                yield
            if episode.mode == "train":
                episode.activity.add_to_ledger()

    async def play_together(self, episodes: Iterable[Coroutine[Any, Any, list[RolloutState]]]) -> list[RolloutState]:
        """Runs the episodes at once, and returns their samples in order."""
        playing = list(episodes)
        if self._episode is not None:  # In a job each has an asyncio task already, and the manager has the group.
            return await playing[0]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(episode) for episode in playing]
        samples = [sample for task in tasks for sample in task.result()]
        settle_group(samples, self.env)
        return samples

    async def start(self) -> None:
        await self.runner.start(first=self.check_machine)

    async def __aenter__(self) -> Self:
        try:
            await self.start()
            if self._engine is None:
                self._engine = await self._own_engine.enter_async_context(open_engine(self.args))
                self._own_engine.callback(setattr, self, "_engine", None)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self._own_engine.aclose()
        finally:
            await self.runner.close()


def as_group(samples: list[RolloutState], kept: list[RolloutState], mode: Mode) -> RolloutGroup:
    """Puts the samples that were not `kept` in `dropped`, and in training the skipped ones too."""
    kept = [sample for sample in kept if mode == "eval" or not is_skipped(sample)]
    kept_ids = set(map(id, kept))
    return RolloutGroup(kept, dropped=[sample for sample in samples if id(sample) not in kept_ids])


def find_loop(name: str) -> type[AgentLoop]:
    installed = entry_points(group="harness.loops")
    if name not in installed.names:
        raise UsageError(f"env.loop is one of {sorted(installed.names)}, not {name!r}")
    return installed[name].load()


def _choose(args: Config, env: str | EnvConfig | None) -> EnvConfig:
    if isinstance(env, EnvConfig):
        return env
    matches = [config for config in args.env if env in (None, config.name)]
    if len(matches) != 1:
        raise UsageError(f"name one of the recipe's environments: {[config.name for config in args.env]}")
    return matches[0]
