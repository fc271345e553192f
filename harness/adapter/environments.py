"""A recipe's environments, each with the runner that plays it in its loop."""

from collections.abc import Iterable

from harness.adapter.placement import find_loop
from harness.adapter.runner import EpisodeRunner
from harness.config.schema import Config, EnvConfig
from harness.errors import UsageError
from harness.rollout.tasks import Draw
from harness.state import Mode


class Environments:
    def __init__(self, args: Config) -> None:
        def runners(envs: list[EnvConfig]) -> dict[str, EpisodeRunner]:
            return {env.name: EpisodeRunner(args, env, find_loop(env.loop).placement(args, env)) for env in envs}

        trained = runners(args.env)
        held_out = runners(args.eval.envs)
        self._all = [*trained.values(), *held_out.values()]
        self._by_mode: dict[Mode, dict[str, EpisodeRunner]] = {"train": trained, "eval": trained | held_out}

    def runner(self, mode: Mode, env: str | None) -> EpisodeRunner:
        runners = self._by_mode[mode]
        if env is None and len(runners) == 1:
            return next(iter(runners.values()))
        if env not in runners:
            raise UsageError(f"request.env is one of {list(runners)}, not {env!r}")
        return runners[env]

    async def start(self, mode: Mode, draws: Iterable[Draw]) -> None:
        """Refuse tasks that their loops cannot place, and start the environments of `mode`."""
        for draw in draws:
            self.runner(mode, draw.env).check_task(draw.task)
        for runner in self._by_mode[mode].values():
            await runner.start()

    async def close(self) -> None:
        for runner in self._all:
            await runner.close()
