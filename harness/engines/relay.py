"""Lets a worker process sample from an engine that lives in the job's."""

from array import array
from collections.abc import Awaitable, Callable

from harness.config.schema import Config
from harness.engines.protocol import Engine, Generation, Sampling


class EngineHost:
    """The job serves its workers' requests with this."""

    engine: Engine

    async def generate(self, tokens: array, sampling: Sampling, affinity: int | None) -> Generation:
        return await self.engine.generate(tokens, sampling, affinity=affinity)


class RelayEngine(Engine):
    """A worker's engine of this kind passes each request to the job."""

    def __init__(self, args: Config, relay: Callable[[array, Sampling, int | None], Awaitable[Generation]]) -> None:
        super().__init__(args)
        self._relay = relay

    async def _generate(self, tokens: array, sampling: Sampling, affinity: int | None) -> Generation:
        reply = await self._relay(tokens, sampling, affinity)
        self.recent_queue_s = reply.queued_s
        return reply
