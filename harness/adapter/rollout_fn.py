"""The default rollout function."""

from harness.config.schema import Config
from harness.rollout.request import RolloutRequest
from harness.state import RolloutGroup


class VerifiersRolloutFn:
    """Plays each task in its environment's loop. Building it checks all that can be checked without a model."""

    def __init__(self, args: Config) -> None:
        from harness.adapter.environments import Environments  # Here, so that `import harness` loads no Verifiers.

        self.environments = Environments(args)

    async def __call__(self, request: RolloutRequest) -> list[RolloutGroup]:
        return await self.environments.play(request)

    async def aclose(self) -> None:
        """Stop what the environments started."""
        await self.environments.close()
