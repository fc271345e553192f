"""transformers in this process: requests join and leave one running batch, decoded off the event loop."""

import asyncio
import logging
import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from harness.config.schema import Config
from harness.engines.embedded.decoders import PlainDecoder, Sequence, TreeDecoder
from harness.engines.embedded.sampler import sample
from harness.engines.protocol import Engine, Generation, Sampling
from harness.engines.sampling_mask import sampling_mask_streams
from harness.errors import EngineError
from harness.hardware.devices import Hardware
from harness.models.files import eos_token_ids, load_tokenizer
from harness.models.head import use_float32_logits
from harness.models.loading import load_model
from harness.models.rope import rope_overrides
from harness.models.trees import enable_trees, has_only_causal_attention
from harness.models.vision.tower import tower_of
from harness.runtime import ledger
from harness.runtime.aio import cancel, clean_up
from harness.runtime.error_text import describe
from harness.trainer.learner import Learner

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    sequence: Sequence
    sampling: Sampling
    rng: random.Random
    future: asyncio.Future[Generation]
    queued_at: float | None
    """None once it has a place in the batch."""
    reply: Generation = field(default_factory=Generation)
    kept_ids: list[list[int]] = field(default_factory=list)
    kept_logprobs: list[float] = field(default_factory=list)


class EmbeddedEngine(Engine):
    """This engine samples with transformers, in the job's own process."""

    def __init__(self, args: Config, hardware: Hardware) -> None:
        super().__init__(args)
        hardware.forbid_tf32()
        self.dtype = hardware.dtype
        self._model = load_model(
            args.model, getattr(torch, hardware.dtype), vision=args.vision, overrides=rope_overrides(args)
        )
        self._model.to(hardware.device).requires_grad_(False)
        if args.float32_logits:
            use_float32_logits(self._model)
        self._tower = tower_of(self._model, args.model, args.vision)
        self._tower_is_trained = args.vision.train
        self._tokenizer = load_tokenizer(args.model)
        self._eos = eos_token_ids(args.model)
        limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or 2**20
        self.context_length = min(limit, args.engine.context_length or limit)
        self._max_batch = args.engine.max_batch_size
        self._decoder: TreeDecoder | PlainDecoder = TreeDecoder(self._model, self._tower, self._max_batch // 2)
        reason = enable_trees(self._model) if has_only_causal_attention(self._model) else "its attention is not plain"
        if reason:
            log.warning("the embedded engine decodes this model one sequence at a time, as %s", reason)
            self._decoder = PlainDecoder(self._model, self._tower)
        self._requests: list[_Request] = []
        self._thread = ThreadPoolExecutor(1, "engine")
        self._idle = asyncio.Lock()
        self._decoding: asyncio.Task[None] | None = None

    async def _generate(self, tokens: array, sampling: Sampling, affinity: int | None) -> Generation:
        future = asyncio.get_running_loop().create_future()
        seed = random.getrandbits(63) if sampling.seed is None else sampling.seed
        sequence = Sequence(tokens.tolist(), sampling.pictures)
        self._requests.append(_Request(sequence, sampling, random.Random(seed), future, self.clock.now()))
        if self._decoding is None or self._decoding.done():
            self._decoding = asyncio.create_task(self._decode())
        with ledger.busy("embedded"):
            reply = await future
        self.recent_queue_s = reply.queued_s
        return reply

    async def _decode(self) -> None:
        """Waits for one forward pass after another while there are requests. An update takes `_idle` between two."""
        while self._requests:
            async with self._idle:
                batch = self._requests[: self._max_batch]
                for request in batch:
                    if request.queued_at is not None:
                        request.reply.queued_s, request.queued_at = self.clock.now() - request.queued_at, None
                try:
                    for request in await asyncio.wrap_future(self._thread.submit(self._step, batch)):
                        if not request.future.done():
                            request.future.set_result(request.reply)
                except Exception as error:
                    self._forget()
                    for request in batch:
                        if not request.future.done():
                            request.future.set_exception(EngineError(f"embedded engine: {describe(error)}"))
                for request in batch:
                    if request.future.done():
                        self._decoder.release(request.sequence)
                self._requests = [request for request in self._requests if not request.future.done()]

    @torch.inference_mode()
    def _step(self, batch: list[_Request]) -> list[_Request]:
        """Sample the next token of each request that is ready for one. Returns those that ended."""
        logits = self._decoder.step([request.sequence for request in batch])
        ended = []
        for request in batch:
            if request.sequence not in logits:
                continue
            token, logprob, kept, kept_logprob = sample(
                logits[request.sequence], request.sampling, request.rng.random()
            )
            reply = request.reply
            request.sequence.tokens.append(token)
            reply.tokens.append(token)
            reply.logprobs.append(logprob)
            reply.versions.append(self.version)
            if request.sampling.reports_sampling_mask and kept is not None:
                request.kept_ids.append(kept.tolist())
                request.kept_logprobs.append(kept_logprob)
            if self._stops(reply.tokens, request.sampling):
                reply.finish_reason = "stop"
            if reply.finish_reason == "stop" or len(reply.tokens) >= request.sampling.max_tokens:
                if request.kept_ids:
                    reply.streams |= sampling_mask_streams(request.kept_ids, request.kept_logprobs)
                ended.append(request)
        return ended

    def _stops(self, tokens: list[int], sampling: Sampling) -> bool:
        if tokens[-1] in self._eos or tokens[-1] in sampling.stop_token_ids:
            return True
        if not sampling.stop:
            return False
        longest = max(len(stop.encode()) for stop in sampling.stop)  # A token has at least one byte.
        tail = self._tokenizer.decode(tokens[-1 - longest :])
        return any(stop in tail for stop in sampling.stop)

    def _forget(self) -> None:
        """Drop the KV cache. Running requests compute theirs again."""
        self._decoder.reset()
        for request in self._requests:
            request.sequence.forget()

    async def _load(self, weights: Learner) -> None:
        async with self._idle:
            try:
                await self._announce(updating=True)
                await weights.copy_into(self._model)
                self._forget()
                if self._tower and self._tower_is_trained:
                    self._tower.forget()
                self.version = weights.version
            finally:
                await clean_up([self._announce(updating=False)])

    async def close(self) -> None:
        await cancel([self._decoding] if self._decoding else [])
        await asyncio.to_thread(self._thread.shutdown)
