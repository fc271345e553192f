"""The engine as one call of a custom rollout function gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.algorithms.streams import TEMPERATURES
from harness.config.rules import check_trainable, is_replayable
from harness.config.schema import Config, SamplingConfig
from harness.engines.protocol import Engine, Generation, Sampling
from harness.engines.session import current_request
from harness.errors import RunError, UsageError
from harness.state import SAMPLING_MASK, SAMPLING_MASK_LOGPROB, Branch, Mode, RolloutState, equally_wide, set_stream
from harness.state.compact import tail, token_ids, trained_positions
from harness.state.prefixes import shared_length


@dataclass(frozen=True, kw_only=True)
class _Reply:
    """This is one reply, with how it was sampled and what it answered."""

    start: int
    prompt_hash: int
    tokens: np.ndarray
    logprobs: np.ndarray
    streams: dict[str, np.ndarray]
    sampling: Sampling

    def length_in(self, tokens: np.ndarray) -> int:
        """Counts its tokens that stand in `tokens`, after its prompt. A function may have left out the last."""
        if len(tokens) <= self.start or tokens[self.start] != self.tokens[0]:
            return 0
        return shared_length(tokens[self.start :], self.tokens) * (_hash(tokens[: self.start]) == self.prompt_hash)


class CallEngine:
    """It applies `eval.sampling` in an eval. In training, it tells the trainer how each token was sampled.

    A function builds its own branches from bare ids, so the replies are found again in what it returns.
    """

    def __init__(self, args: Config, engine: Engine, mode: Mode) -> None:
        self._args = args
        self._engine = engine
        self._mode = mode
        self._replies: list[_Reply] = []
        self.session = engine.open_session(mode)
        self._sessions = {self.session}
        self._repaid_s = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def generate(
        self,
        tokens: Sequence[int],
        sampling: SamplingConfig | Mapping[str, Any] | None = None,
        *,
        affinity: int | None = None,
    ) -> Generation:
        asked = dict(self._args.sampling) | dict(sampling or {})
        if self._mode == "eval":
            is_a_seats = isinstance(sampling, Sampling)  # It has the eval's already, under its agent's own limits.
            asked |= {} if is_a_seats else self._args.eval.sampling
            return await self._generate(tokens, asked, affinity)
        settings = Sampling(**asked)
        settings.reports_sampling_mask = is_replayable(settings)
        prompt = np.array(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
        reply = await self._generate(tokens, settings, affinity)
        if reply.tokens:
            noted = _Reply(
                start=len(prompt),
                prompt_hash=_hash(prompt),
                tokens=np.array(reply.tokens),
                logprobs=np.array(reply.logprobs, np.float32),
                streams=dict(reply.streams),
                sampling=settings,
            )
            self._replies.append(noted)
        return reply

    async def _generate(self, tokens: Sequence[int], sampling: Any, affinity: int | None) -> Generation:
        if of_a_loop := current_request.get():  # The function plays through a loop, whose runs have their own sessions.
            of_a_loop.session.is_eval = self.session.is_eval
            self._sessions.add(of_a_loop.session)
            return await self._engine.generate(tokens, sampling, affinity=affinity)
        with self.session.requesting() as request:
            reply = await self._engine.generate(tokens, sampling, affinity=affinity)
            request.queued_s = reply.queued_s
        return reply

    def overtime(self) -> float:
        """Gives back the time in queues. Any of the requests may have waited for another, so all of theirs counts."""
        owed_s = sum(session.waited_s for session in self._sessions) - self._repaid_s
        self._repaid_s += max(0.0, owed_s)
        return owed_s

    def annotate(self, sample: RolloutState) -> None:
        """Gives its branches the temperatures and sampling masks of the replies that they train."""
        temperature = sample.metadata.get("sampling_temperature", self._args.sampling.temperature)
        settings = [reply.sampling for reply in self._replies]
        cuts = any(each.cuts for each in (self._args.sampling, *settings))
        is_plain = not cuts and not any(each.penalized or each.temperature != temperature for each in settings)
        if self._mode == "eval" or is_plain:
            return
        for branch in sample.branches:
            sources = self._sources(branch)
            trained = sources[trained_positions(branch)]
            if cuts and (trained < 0).any() and SAMPLING_MASK not in branch.streams:
                raise RunError(
                    "the rollout function trains tokens that request.engine did not sample in that call, after that "
                    "prompt, so what top_p and top_k kept for them is unknown: keep the ids as they are, or use no cut"
                )
            used = {int(number): self._replies[number] for number in np.unique(trained[trained >= 0])}
            for reply in used.values():
                try:
                    check_trainable(self._args, reply.sampling)
                except UsageError as error:
                    raise UsageError(f"the rollout function trains a reply that cannot be trained: {error}") from None
            if any(reply.sampling.temperature != temperature for reply in used.values()):
                temperatures = np.full(len(sources), temperature, np.float32)
                for number, reply in used.items():
                    temperatures[sources == number] = reply.sampling.temperature
                set_stream(branch, TEMPERATURES, temperatures)
            for name in {SAMPLING_MASK, SAMPLING_MASK_LOGPROB} - branch.streams.keys():
                _copy_stream(branch, name, sources, {n: reply for n, reply in used.items() if name in reply.streams})

    def _sources(self, branch: Branch) -> np.ndarray:
        """Returns for each token the number of the reply that it came from, or -1."""
        tokens = token_ids(branch)
        start, _, logprobs, _ = tail(branch)
        logprobs_by_place = np.pad(np.asarray(logprobs), (start, 0))
        found = []
        for number, reply in enumerate(self._replies):
            if length := reply.length_in(tokens):
                found.append((shared_length(logprobs_by_place[reply.start :], reply.logprobs[:length]), length, number))
        sources = np.full(len(tokens), -1)
        for _, length, number in sorted(found):  # Replies to one prompt may begin alike, so the best match comes last.
            first = self._replies[number].start
            sources[first : first + length] = number
        return sources


def _hash(ids: np.ndarray) -> int:
    return hash(ids.astype(np.int32, copy=False).tobytes())


def _copy_stream(branch: Branch, name: str, sources: np.ndarray, replies: dict[int, _Reply]) -> None:
    if not replies:
        return
    streams = equally_wide([reply.streams[name] for reply in replies.values()])
    values = np.zeros((len(sources), *streams[0].shape[1:]), streams[0].dtype)
    for (number, reply), stream in zip(replies.items(), streams, strict=True):
        places = np.flatnonzero(sources == number)
        values[places] = stream[places - reply.start]
    set_stream(branch, name, values)
