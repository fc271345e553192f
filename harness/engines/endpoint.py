"""Takes the engine's place in a job that has none: with a chat endpoint, and in a replay."""

from array import array

from harness.config.schema import Config
from harness.engines.protocol import Engine, Generation, Sampling
from harness.errors import EngineError
from harness.runtime.clocks import WorkClock
from harness.trainer.learner import Learner


class NoEngine(Engine):
    """This engine has no model, and samples nothing."""

    context_length = server_count = 0

    def __init__(self, args: Config | None = None) -> None:
        self.version = 0
        self.clock = WorkClock()
        self._listeners = []

    def client_factory(self) -> type["NoEngine"]:
        return NoEngine

    async def generate(self, *args: object, **kwargs: object) -> Generation:
        raise EngineError("client.base_url is a chat endpoint, which takes no tokens")

    async def _generate(self, tokens: array, sampling: Sampling, affinity: int | None) -> Generation:
        return await self.generate()

    async def _load(self, weights: Learner) -> None:
        self.version = weights.version
