"""The default rollout function."""

import asyncio
from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import Any

from harness.config.schema import Config, EnvConfig
from harness.errors import UsageError
from harness.rollout.request import RolloutRequest
from harness.seeds import derive_seed
from harness.state import Mode, RolloutGroup


def make_loop(args: Config, env: EnvConfig, **options: Any) -> Any:
    found = entry_points(group="harness.loops")
    if env.loop not in found.names:
        raise UsageError(f"env.loop is one of {sorted(found.names)}, not {env.loop!r}")
    return found[env.loop].load()(args, env, **options)


class VerifiersRolloutFn:
    """Plays each task in its environment's loop. Building it checks all that can be checked without a model."""

    def __init__(self, args: Config) -> None:
        self._admission = asyncio.Semaphore(args.max_in_flight)
        trained = {env.name: make_loop(args, env) for env in args.env}
        held_out = {env.name: make_loop(args, env) for env in args.eval.envs}
        self._loops: dict[Mode, dict[str, Any]] = {"train": trained, "eval": trained | held_out}

    def _loop(self, mode: Mode, env: str | None) -> Any:
        loops = self._loops[mode]
        if env is None and len(loops) == 1:
            return next(iter(loops.values()))
        if env not in loops:
            raise UsageError(f"request.env is one of {list(loops)}, not {env!r}")
        return loops[env]

    async def __call__(self, request: RolloutRequest) -> list[RolloutGroup]:
        loop = self._loop(request.mode, request.env)
        groups = [
            loop._run(
                task,
                request.n,
                request.mode,
                request.engine,
                derive_seed(loop._args.seed, request.seed, request.step, request.mode, position),
                self._admission,
            )
            for position, task in enumerate(request.tasks)
        ]
        return [await groups[0]] if len(groups) == 1 else await asyncio.gather(*groups)

    async def _check(self, mode: Mode, draws: Iterable[Any]) -> None:
        """Start the environments, and refuse tasks that their loops cannot place."""
        for draw in draws:
            self._loop(mode, draw.env)._check_task(draw.task)
        for loop in self._loops[mode].values():
            await loop._start()

    async def aclose(self) -> None:
        """Stop what the environments started."""
        for loop in {loop for loops in self._loops.values() for loop in loops.values()}:
            await loop.__aexit__()
