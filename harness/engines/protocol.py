"""What every engine does: tokens in; tokens, logprobs and weight versions out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from harness.activity import waiting_for
from harness.aio import WorkClock
from harness.config.schema import Config, SamplingConfig
from harness.errors import EngineError
from harness.models.files import vocab_size


class Sampling(SamplingConfig):
    seed: int | None = None
    stop_token_ids: list[int] = []  # noqa: RUF012 (pydantic copies defaults)


@dataclass
class Generation:
    """Logprobs are after temperature and before top-p and top-k. A stop token is among the tokens."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"


class Weights(Protocol):
    """A trainer, as an engine sees it."""

    async def call(self, method: str, *args: Any) -> Any:
        """Run a method of `harness.train.export.Exporter` on every rank, for rank 0's result."""


class Engine(ABC):
    context_length: int
    dtype = "float32"

    def __init__(self, args: Config) -> None:
        self.version = 0
        self.clock = WorkClock()
        self._defaults = Sampling(**dict(args.sampling))
        self._vocab_size = vocab_size(args.model)

    async def generate(
        self,
        tokens: Sequence[int],
        sampling: SamplingConfig | Mapping[str, Any] | None = None,
        *,
        affinity: int | None = None,
    ) -> Generation:
        """Sample a reply, never past the context. Keys that `sampling` lacks are the run's.

        Requests with one `affinity` go to one server, for its prefix cache.
        """
        if not isinstance(sampling, Sampling):
            sampling = Sampling(**dict(self._defaults) | dict(sampling or {}))
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
        # One id outside the vocabulary kills an SGLang server.
        if not tokens or min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise EngineError(f"a prompt needs at least one token, with ids from 0 to {self._vocab_size - 1}")
        room = self.context_length - len(tokens)
        if room <= 0:
            return Generation()
        if room < sampling.max_tokens:
            sampling = sampling.model_copy(update={"max_tokens": room})
        with waiting_for("engine"):
            return await self._generate(tokens, sampling, affinity)

    @abstractmethod
    async def _generate(self, tokens: list[int], sampling: Sampling, affinity: int | None) -> Generation:
        """Cancelling this frees the request's place in the engine."""

    async def publish(self, weights: Weights, version: int) -> None:
        """Serve `weights` as `version`. Running requests go on under them, with no old KV cache."""
        raise NotImplementedError

    async def adopt(self, weights: Weights, version: int) -> None:
        """Before the first request: publish, unless these are known to be the weights served already."""
        if version:
            await self.publish(weights, version)

    async def round_trip(self, weights: Weights) -> None:
        """Send the weights that are served already, to show that updates work."""
        await self.publish(weights, self.version)

    async def close(self) -> None:  # noqa: B027 (not every engine holds something)
        pass
