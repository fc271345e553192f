"""What every engine does: tokens in; tokens, logprobs and weight versions out."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import SkipValidation

from harness.config.schema import Config, SamplingConfig
from harness.engines.session import Session
from harness.errors import EngineError
from harness.models.files import vocab_size
from harness.models.vision.encoder import image_encoder
from harness.runtime import ledger
from harness.runtime.activity import waiting_for
from harness.runtime.clocks import WorkClock
from harness.state import Mode, Picture
from harness.trainer.learner import Learner


class Sampling(SamplingConfig):
    """These are the settings of one request."""

    seed: int | None = None
    stop_token_ids: list[int] = []  # noqa: RUF012 (pydantic copies defaults)
    streams_from: int = 0
    """The caller has the streams of the prompt's tokens before this one."""
    reports_sampling_mask: bool = False
    """Whether a reply that is cut has the streams `SAMPLING_MASK` and `SAMPLING_MASK_LOGPROB`."""
    pictures: SkipValidation[tuple[Picture, ...]] = ()
    """The images among the prompt's tokens."""


@dataclass
class Generation:
    """This is one reply, with its stop token. Logprobs are after temperature and before top-p and top-k."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"
    streams: dict[str, np.ndarray] = field(default_factory=dict)
    """Further per-token arrays for the branch. Each ends at the last token, and may reach back into the prompt."""
    queued_s: float = field(default=0.0, compare=False)
    """How long the request waited for a server or behind others, as far as the engine knows."""


@dataclass(frozen=True, kw_only=True)
class EngineState:
    """An engine pushes this to its clients in worker processes, at the start and at each change."""

    version: int | None = None
    """None if the harness does not manage its weights."""
    updating: bool = False
    context_length: int = 0


Listener = Callable[[EngineState], Awaitable[None]]


class Engine(ABC):
    """An engine samples tokens. A subclass sets `context_length` and `dtype`, and writes `_generate` and `_load`."""

    context_length: int
    dtype = "float32"
    server_count = 1
    recent_queue_s = 0.0
    """How long the latest request to be answered had waited on its server."""
    remote_endpoints = True
    """Whether the judges and other seats of its episodes may call beyond loopback."""

    def __init__(self, args: Config) -> None:
        self.version = 0
        """Of the weights that it serves."""
        self.clock = WorkClock()
        self._defaults = Sampling(**dict(args.sampling))
        self._vocab_size = vocab_size(args.model)
        self._image_encoder = image_encoder(args.model, args.vision)
        self._listeners: list[Listener] = []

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
        ids = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
        # One id outside the vocabulary kills an SGLang server.
        if (
            ids.ndim != 1
            or not ids.size
            or ids.dtype.kind not in "iu"
            or ids.min() < 0
            or ids.max() >= self._vocab_size
        ):
            raise EngineError(f"a prompt needs at least one token, with ids from 0 to {self._vocab_size - 1}")
        tokens = array("i", ids.astype(np.int32, copy=False).tobytes())
        room = self.context_length - len(tokens)
        if room <= 0:
            return Generation()
        if room < sampling.max_tokens:
            sampling = sampling.model_copy(update={"max_tokens": room})
        if reserved := self._image_encoder.reserved_ids:  # With one inside it, a reply could not be read again as text.
            sampling = sampling.model_copy(update={"stop_token_ids": sorted({*sampling.stop_token_ids, *reserved})})
        with waiting_for("engine"):
            return await self._generate(tokens, sampling, affinity)

    @abstractmethod
    async def _generate(self, tokens: array, sampling: Sampling, affinity: int | None) -> Generation:
        """Cancelling this frees the request's place in the engine."""

    def open_session(self, mode: Mode) -> Session:
        return Session(self.clock, lambda: self.recent_queue_s, is_eval=mode == "eval")

    def room_for_an_episode(self, mode: Mode) -> AbstractAsyncContextManager[None]:
        """An episode plays inside this block, and waits to enter it while the engine could not serve it."""
        return nullcontext()

    def set_cache_share(self, share: float) -> None:  # noqa: B027 (only servers have a cache to share)
        """Tells a worker's client which part of the servers' caches its episodes may fill."""

    async def served_weights(self) -> list[str]:
        """Names the weights of servers that others may have loaded, with the flags that change their output."""
        return []

    async def reserve_for_eval(self, servers: int) -> bool:
        """Keeps the present weights on up to so many servers, for an eval's requests. Returns whether it can."""
        return False

    async def release_from_eval(self) -> bool:
        """Returns whether those weights were served to the end."""
        return True

    async def _load(self, weights: Learner) -> None:
        """Serve `weights`, and take their version. Running requests go on under them, with no old KV cache."""
        raise NotImplementedError

    async def publish(self, weights: Learner) -> None:
        """Serves the weights of a step, unless it made no update."""
        if weights.version != self.version:
            await weights.wait_to_update()
            await self._load(weights)

    async def adopt(self, weights: Learner) -> None:
        """Runs before the first request. An engine that has loaded the run's model holds version 0 already."""
        await self.publish(weights)

    async def round_trip(self, weights: Learner) -> None:
        """Send the weights that are served already, to show that updates work."""
        await self._load(weights)

    def offloaded(self, weights: Learner) -> AbstractAsyncContextManager[None]:
        """A colocated engine lends the trainer its GPU memory for as long as this block lasts."""
        return nullcontext()

    def client_factory(self) -> Callable[[Config], "Engine"] | None:
        """Returns what builds a worker's own client of this engine. With None, the worker's requests are relayed."""
        return None

    async def listen(self, listener: Listener) -> None:
        """`listener` is told the state now, and at each change."""
        self._listeners.append(listener)
        await listener(EngineState(version=self.version, context_length=self.context_length))

    async def apply_state(self, state: EngineState) -> None:
        self.version = state.version or 0
        self.context_length = state.context_length
        self.clock.set_paused(state.updating)
        ledger.set_busy(ledger.PAUSED, busy=state.updating)

    async def _announce(self, *, updating: bool) -> None:
        state = EngineState(version=self.version, updating=updating, context_length=self.context_length)
        for listener in (self.apply_state, *self._listeners):
            await listener(state)

    async def close(self) -> None:  # noqa: B027 (not every engine holds something)
        pass
