"""Stands in the engine's place when `client.base_url` names a chat endpoint."""

from harness.aio import WorkClock
from harness.engines.protocol import Engine, Generation, Sampling
from harness.errors import EngineError


class NoEngine(Engine):
    def __init__(self) -> None:
        self.version, self.clock = 0, WorkClock()

    async def generate(self, *args: object, **kwargs: object) -> Generation:
        raise EngineError("client.base_url is a chat endpoint, which takes no tokens")

    async def _generate(self, tokens: list[int], sampling: Sampling, affinity: int | None) -> Generation:
        return await self.generate()
