"""The default rollout function."""

import asyncio

from harness.config.schema import Config
from harness.rollout.request import RolloutRequest
from harness.seeds import derive_seed
from harness.state import RolloutGroup


class VerifiersRolloutFn:
    """Plays each task in its environment's loop. Building it checks all that can be checked without a model."""

    def __init__(self, args: Config) -> None:
        from harness.adapter.environments import Environments  # Here, so that `import harness` loads no Verifiers.

        self.environments = Environments(args)
        self._seed = args.seed
        self._admission = asyncio.Semaphore(args.max_in_flight)

    async def __call__(self, request: RolloutRequest) -> list[RolloutGroup]:
        runner = self.environments.runner(request.mode, request.env)
        groups = [
            runner.run_group(
                task,
                n=request.n,
                mode=request.mode,
                engine=request.engine,
                seed=derive_seed(self._seed, request.seed, request.step, request.mode, position),
                admission=self._admission,
            )
            for position, task in enumerate(request.tasks)
        ]
        # A lone group needs no asyncio task of its own, and most calls carry one.
        return [await groups[0]] if len(groups) == 1 else await asyncio.gather(*groups)

    async def aclose(self) -> None:
        """Stop what the environments started."""
        await self.environments.close()
