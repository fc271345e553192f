"""Sends requests to the servers that are known to hold the current weights.

A request outlives a server: it moves to another, and goes on after an abort with the tokens it has.
"""

import asyncio
import bisect
import contextlib
import math
import time
import uuid
from array import array
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.config.schema import Config
from harness.engines.protocol import Engine, EngineState, Generation, Sampling
from harness.engines.sampling_mask import sampling_mask_streams
from harness.engines.session import current_request
from harness.engines.sglang.admission import CacheAdmission
from harness.engines.sglang.cache_use import Context
from harness.engines.sglang.http import Http, Keys, ServerError
from harness.engines.sglang.routed_experts import RoutedExperts
from harness.engines.sglang.start_limit import StartLimit
from harness.errors import EngineError
from harness.models.files import load_tokenizer
from harness.runtime import ledger
from harness.state import ROUTED_EXPERTS, Mode, equally_wide

_AFFINITIES_KEPT = 65_536
_SUSPECT_S = 2.0


@dataclass(frozen=True, kw_only=True)
class Routes(EngineState):
    """The fleet tells each router this."""

    urls: tuple[str, ...] = ()
    capacities: Mapping[str, int] = field(default_factory=dict)
    """The tokens that each server's KV cache holds."""
    for_eval: "Routes | None" = None
    """They are set while servers keep an eval's version, and lack the URLs of those that have failed."""
    is_fixed: bool = False
    """Whether no later version may answer."""
    label_prefix: str = ""
    """What stands before the version in the servers' labels."""
    adapter: str | None = None
    wants_routing: bool = False
    abandoned: bool = False
    """No server will come back."""


class Router(Engine):
    """A router sends requests to SGLang. Each process that plays rollouts has one, and the fleet directs them all."""

    def __init__(self, args: Config, keys: Keys) -> None:
        super().__init__(args)
        self._config = args.engine
        self._model = args.model
        self._routed_experts = RoutedExperts(args.model) if args.trainer.routing_replay else None
        self._http = Http(keys)
        self._routes = Routes()
        self._open = {False: asyncio.Event(), True: asyncio.Event()}
        """Each is set while a request for training, or with True for an eval, need not wait for a server."""
        self._in_flight: Counter[str] = Counter()
        self._homes: OrderedDict[int, str] = OrderedDict()  # affinity -> URL, least recently used first
        self._suspect_until: dict[str, float] = {}
        self._running: dict[asyncio.Timeout, str] = {}
        self._admission = CacheAdmission(self.clock, lambda is_eval: self._routes_for(is_eval=is_eval).urls)
        self._start_limit = StartLimit(self._admission)
        self._aborts: set[asyncio.Task[object]] = set()

    async def apply_state(self, state: EngineState) -> None:
        assert isinstance(state, Routes)
        routes = self._routes = state
        await super().apply_state(routes)
        self._admission.capacities = routes.capacities
        for is_eval, event in self._open.items():
            will_get_none = routes.abandoned or (is_eval and routes.for_eval and not routes.for_eval.urls)
            if will_get_none or (self._routes_for(is_eval=is_eval).urls and not routes.updating):
                event.set()
            else:
                event.clear()
        # A request on a server that has left the pool times out now, and so moves on.
        for scope, url in self._running.items():
            if url not in (*routes.urls, *self._routes_for(is_eval=True).urls) and not scope.expired():
                scope.reschedule(asyncio.get_running_loop().time())

    def _routes_for(self, *, is_eval: bool) -> Routes:
        return (is_eval and self._routes.for_eval) or self._routes

    def room_for_an_episode(self, mode: Mode) -> AbstractAsyncContextManager[None]:
        return self._start_limit.place(is_eval=mode == "eval")

    def set_cache_share(self, share: float) -> None:
        self._admission.share = share

    async def _generate(self, tokens: array, sampling: Sampling, affinity: int | None) -> Generation:
        """A session's request first waits for room in a cache."""
        if (request := current_request.get()) is None:
            return await self._sample(tokens, sampling, affinity, None)
        asked_at = self.clock.now()
        request.held_until = None
        url = await self._place(affinity, is_eval=request.session.is_eval)
        async with self._admission.admitted(request.session, tokens, url) as context:
            request.held_until = admitted_at = self.clock.now()
            reply = await self._sample(tokens, sampling, affinity, context)
            turn_s = self.clock.now() - admitted_at - reply.queued_s
            self._admission.note_reply(context, len(tokens) + len(reply.tokens), len(reply.tokens), turn_s)
        reply.queued_s += admitted_at - asked_at
        return reply

    async def _sample(
        self, tokens: array, sampling: Sampling, affinity: int | None, context: Context | None
    ) -> Generation:
        """Waits for a server, which the fleet names when an update ends, and then for its answer or the timeout."""
        is_eval = bool(context and context.is_eval)
        reply = Generation()
        failures = 0
        was_resumed = False
        while len(reply.tokens) < sampling.max_tokens:
            prompt = tokens + array("i", reply.tokens) if reply.tokens else tokens
            seen = await self._image_encoder.for_server(prompt, sampling.pictures) if sampling.pictures else {}
            asked_at = self.clock.now()
            url = await self._place(affinity, context.url if context else None, is_eval=is_eval)
            if context and url != context.url:
                self._admission.move(context, url)
            placed_at = self.clock.now()
            reply.queued_s += placed_at - asked_at
            sampled = len(reply.tokens)
            was_resumed |= sampled > 0
            version = self.version
            try:
                if await self._request(url, self._routes_for(is_eval=is_eval), prompt, seen, sampling, reply):
                    break
                if len(reply.tokens) == sampled and version == self.version:  # An update aborts without a fault.
                    raise ServerError(f"{url} aborted the request")
            except ServerError as error:
                failures += 1
                if error.is_refusal or failures > self._config.max_retries:
                    raise EngineError(f"{error} (attempt {failures})") from None
                self._suspect_until[url] = time.monotonic() + _SUSPECT_S
                await asyncio.sleep(min(0.05 * 2**failures, 5))
                reply.queued_s += self.clock.now() - placed_at
        if was_resumed and sampling.stop:
            _end_at_stop(reply, sampling.stop, await asyncio.to_thread(load_tokenizer, self._model))
        return reply

    async def _place(self, affinity: int | None, home: str | None = None, *, is_eval: bool) -> str:
        """Returns `home`, or the server with `affinity`'s prefix, or the least busy. One that just failed is last."""
        if not (is_open := self._open[is_eval]).is_set():
            with contextlib.suppress(TimeoutError):
                async with self.clock.timeout(self._config.startup_timeout_s):
                    while not is_open.is_set():
                        await is_open.wait()
        if not (serving := self._routes_for(is_eval=is_eval).urls):
            raise EngineError("no SGLang server is up")
        now = time.monotonic()
        urls = [url for url in serving if self._suspect_until.get(url, 0) < now] or serving
        if home not in urls and affinity is not None:
            home = self._homes.get(affinity)
        url = home if home in urls else min(urls, key=self._in_flight.__getitem__)
        assert url
        if affinity is not None:
            self._homes[affinity] = url
            self._homes.move_to_end(affinity)
            if len(self._homes) > _AFFINITIES_KEPT:
                self._homes.popitem(last=False)
        return url

    async def _request(
        self, url: str, asked: Routes, tokens: array, seen: dict[str, Any], sampling: Sampling, reply: Generation
    ) -> bool:
        """Add to `reply`. Returns whether it is finished. `seen` are the request's fields for its images."""
        budget = sampling.max_tokens - len(reply.tokens)
        rid = uuid.uuid4().hex  # Of fixed width, because aborts match by prefix.
        body = {
            "rid": rid,
            "input_ids": np.asarray(tokens),
            "sampling_params": _wire(sampling, budget),
            "return_logprob": True,
            **seen,
        }
        if asked.adapter:
            body["lora_path"] = asked.adapter
        if asked.wants_routing:
            body |= {"return_routed_experts": True, "routed_experts_start_len": sampling.streams_from}
        if sampling.reports_sampling_mask and sampling.cuts:
            body["return_sampling_mask"] = True
        self._in_flight[url] += 1
        try:
            async with self.clock.timeout(self._config.request_timeout_s) as scope:
                self._running[scope] = url
                try:
                    with ledger.busy(url):
                        answer = await self._http.call(url, "/generate", body, seconds=None)
                finally:
                    del self._running[scope]
        except TimeoutError:
            self._abort(url, rid)
            raise ServerError(f"{url} did not answer in time, or went down") from None
        except asyncio.CancelledError:
            self._abort(url, rid)
            raise
        finally:
            self._in_flight[url] -= 1
        try:
            return self._read(answer, tokens, body, asked, reply)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ServerError(f"{url} gave a reply that cannot be trusted: {error!r}") from None

    def _read(self, answer: Any, prompt: array, body: dict[str, Any], asked: Routes, reply: Generation) -> bool:
        """Nothing reaches `reply` unless the whole answer adds up."""
        meta = answer["meta_info"]
        reason = meta["finish_reason"]["type"]
        entries = meta.get("output_token_logprobs") or []
        logprobs = [entry[0] for entry in entries]
        tokens = [entry[1] for entry in entries]
        if reason not in ("stop", "length", "abort") or not (tokens or reason == "abort"):
            raise ValueError(f"{len(tokens)} tokens ended with {reason}")
        if len(tokens) > body["sampling_params"]["max_new_tokens"] or tokens != answer.get("output_ids", tokens):
            raise ValueError("its ids do not match its logprobs or the budget")
        if tokens and not (math.isfinite(sum(logprobs)) and 0 <= min(tokens) <= max(tokens) < self._vocab_size):
            raise ValueError("an id or a logprob is out of range")
        if tokens and "image_data" in body and answer["prompt_token_ids"] != prompt.tolist():
            raise ValueError("it has made other tokens of the prompt's images")
        versions = [0] * len(tokens)
        if asked.version is not None and tokens:
            versions = self._versions(meta["weight_versions"], len(tokens), asked)
        kept = self._kept(meta, tokens, logprobs) if tokens and "return_sampling_mask" in body else {}
        if self._routed_experts and asked.wants_routing and tokens:
            count = len(prompt) + len(tokens) - body["routed_experts_start_len"]
            # The request that goes on after an abort asks for them all again.
            encoded = None if reason == "abort" else meta["routed_experts"] or ""
            reply.streams[ROUTED_EXPERTS] = self._routed_experts.stream(encoded, count)
        for name, values in kept.items():
            earlier = [reply.streams[name]] if reply.tokens else []
            reply.streams[name] = np.concatenate(equally_wide([*earlier, values]))
        self.recent_queue_s = meta.get("queue_time") or 0  # Only with --enable-metrics.
        reply.queued_s += self.recent_queue_s
        if tokens and "cached_tokens" in meta:
            ledger.add(ledger.PROMPT_TOKENS, len(prompt))
            ledger.add(ledger.CACHED_TOKENS, min(meta["cached_tokens"], len(prompt)))
        reply.tokens += tokens
        reply.logprobs += logprobs
        reply.versions += versions
        reply.finish_reason = "stop" if reason == "stop" else "length"
        return reason != "abort"

    def _kept(self, meta: dict[str, Any], tokens: list[int], logprobs: list[float]) -> dict[str, np.ndarray]:
        ids = meta["output_token_sampling_mask"]
        among_kept = meta["output_token_sampling_logprobs"]
        if not all(token in kept for token, kept in zip(tokens, ids, strict=True)):
            raise ValueError("a token is not in its sampling mask")
        if not (math.isfinite(sum(among_kept)) and min(map(min, ids)) >= 0 and max(map(max, ids)) < self._vocab_size):
            raise ValueError("a sampling mask is out of range")
        return sampling_mask_streams(ids, [whole - part for whole, part in zip(logprobs, among_kept, strict=True)])

    def _versions(self, spans: list[dict[str, Any]], count: int, asked: Routes) -> list[int]:
        """`asked` are the routes from when the request was sent."""
        oldest = asked.version or 0
        prefix = asked.label_prefix
        versions = []
        for span in spans:
            if not span["version"].startswith(prefix):
                raise ValueError(f"weight versions {spans}, which are not this run's")
            versions += [int(span["version"].removeprefix(prefix))] * (span["end"] - span["start"])
        newest = oldest if asked.is_fixed else self.version
        if len(versions) != count or not oldest <= min(versions) <= max(versions) <= newest:
            raise ValueError(f"weight versions {spans}, while the run is at {self.version}")
        # A request keeps the adapter that it named, whatever the server is called meanwhile.
        return [oldest] * count if self._routes.adapter else versions

    def _abort(self, url: str, rid: str) -> None:
        """A server takes seconds to notice a closed connection, so tell it. If that fails, it still will."""
        task = asyncio.create_task(self._http.call(url, "/abort_request", {"rid": rid}, admin=True, seconds=5))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def close(self) -> None:
        self._admission.close()
        self._start_limit.close()
        await asyncio.gather(*self._aborts, return_exceptions=True)
        await self._http.close()


def _end_at_stop(reply: Generation, stops: list[str], tokenizer: Any) -> None:
    """A server looks for stop strings only in its own part of a reply, so it misses one that straddles an abort."""

    def has_a_stop(count: int) -> bool:
        text = tokenizer.decode(reply.tokens[:count], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in stops)

    total = len(reply.tokens)
    if has_a_stop(total):
        kept = bisect.bisect_left(range(total), True, key=has_a_stop)
        del reply.tokens[kept:], reply.logprobs[kept:], reply.versions[kept:]
        reply.streams = {name: values[: len(values) - (total - kept)] for name, values in reply.streams.items()}
        reply.finish_reason = "stop"


def _wire(sampling: Sampling, budget: int) -> dict[str, Any]:
    params = {
        "max_new_tokens": budget,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "stop_token_ids": sampling.stop_token_ids,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
    }
    if sampling.stop:
        params["stop"] = sampling.stop
    if sampling.seed is not None:
        params["sampling_seed"] = sampling.seed
    return params
