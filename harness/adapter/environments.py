"""A recipe's environments, each with the runner that plays it in its loop."""

import asyncio
from collections.abc import Iterable

from harness.adapter.placement import find_loop
from harness.adapter.runner import EpisodeRunner
from harness.config.schema import Config, EnvConfig
from harness.errors import UsageError
from harness.rollout.request import RolloutRequest
from harness.rollout.tasks import Draw
from harness.seeds import derive_seed
from harness.state import Mode, RolloutGroup


class Environments:
    def __init__(self, args: Config) -> None:
        def runners(envs: list[EnvConfig]) -> dict[str, EpisodeRunner]:
            return {env.name: EpisodeRunner(args, env, find_loop(env.loop).placement(args, env)) for env in envs}

        trained = runners(args.env)
        held_out = runners(args.eval.envs)
        self._all = [*trained.values(), *held_out.values()]
        self._by_mode: dict[Mode, dict[str, EpisodeRunner]] = {"train": trained, "eval": trained | held_out}
        self._seed = args.seed
        self._admission = asyncio.Semaphore(args.max_in_flight)

    def take_over_global_generators(self) -> None:
        for runner in self._all:
            runner.seeds_globals = True

    def runner(self, mode: Mode, env: str | None) -> EpisodeRunner:
        runners = self._by_mode[mode]
        if env is None and len(runners) == 1:
            return next(iter(runners.values()))
        if env not in runners:
            raise UsageError(f"request.env is one of {list(runners)}, not {env!r}")
        return runners[env]

    def check_sampling(self, mode: Mode) -> None:
        for runner in self._by_mode[mode].values():
            runner.check_sampling(mode)

    def check_tasks(self, mode: Mode, draws: Iterable[Draw]) -> None:
        """Refuse tasks that their loops cannot place."""
        for draw in draws:
            self.runner(mode, draw.env).check_task(draw.task)

    async def start(self, mode: Mode) -> None:
        for runner in self._by_mode[mode].values():
            await runner.start()

    async def play(self, request: RolloutRequest, first: int = 0) -> list[RolloutGroup]:
        """An episode's seed comes from its number, so a group may be played in pieces: this one begins at `first`."""
        runner = self.runner(request.mode, request.env)
        groups = [
            runner.run_group(
                task,
                numbers=range(first, first + request.n),
                mode=request.mode,
                engine=request.engine,
                seed=derive_seed(self._seed, request.seed, request.step, request.mode, position),
                admission=self._admission,
            )
            for position, task in enumerate(request.tasks)
        ]
        # A lone group needs no asyncio task of its own, and most calls carry one.
        return [await groups[0]] if len(groups) == 1 else await asyncio.gather(*groups)

    async def close(self) -> None:
        for runner in self._all:
            await runner.close()
