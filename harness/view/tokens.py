"""A branch as pieces of text: one for each sampled token, and one for each stretch between."""

import itertools
import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from harness.algorithms.streams import TEACHER_LOGPROBS
from harness.state import ADVANTAGES, RolloutState

_SHOWN_STREAMS = {ADVANTAGES: "advantage", TEACHER_LOGPROBS: "teacher's logprob"}


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    position: int
    logprob: float
    is_trained: bool
    details: str

    @property
    def is_broken(self) -> bool:
        return not math.isfinite(self.logprob)

    @property
    def classes(self) -> str:
        # From 0 for a sure token, to 9 for a surprise.
        shade = "broken" if self.is_broken else f"s{min(9, int(10 * (1 - math.exp(min(0.0, self.logprob)))))}"
        return " ".join(filter(None, (shade, self._stand_in, None if self.is_trained else "untrained")))

    @property
    def _stand_in(self) -> str | None:
        """The sign that gives a token a width, if it has none."""
        if not self.text:
            return "partial"
        if self.text.strip("\r\n") == "":
            return "newline"
        return "unseen" if all(unicodedata.category(c) in ("Cc", "Cf", "Mn") for c in self.text) else None


def pieces_of(tokenizer: Tokenizer, sample: RolloutState, number: int) -> Iterator[Token | str]:
    branch = sample.branches[number]
    tokens, loss_mask, logprobs, versions = branch.tokens, branch.loss_mask, branch.logprobs, branch.versions
    streams = {
        label: np.asarray(branch.streams[name]) for name, label in _SHOWN_STREAMS.items() if name in branch.streams
    }
    is_sampled = np.array(loss_mask, bool)
    for turn in sample.turns:  # A flagged sample's mask is all 0.
        if turn.branch == number:
            is_sampled[turn.start : turn.end] = True
    decoder = DecodeStream(skip_special_tokens=False)  # Holds back a token that ends inside a character.

    def text_at(position: int) -> str:
        if tokens[position] < 0 or tokenizer.id_to_token(tokens[position]) is None:
            return f"<id {tokens[position]}>"
        return decoder.step(tokenizer, tokens[position]) or ""

    for sampled, stretch in itertools.groupby(range(len(tokens)), is_sampled.tolist().__getitem__):
        if not sampled:
            yield "".join(map(text_at, stretch))
            continue
        for i in stretch:
            details = [f"token {i}", f"id {tokens[i]}", f"logprob {logprobs[i]:.6g}", f"version {versions[i]}"]
            details += [f"{label} {values[i]:.6g}" for label, values in streams.items()]
            yield Token(text_at(i), i, logprobs[i], bool(loss_mask[i]), ", ".join(details))
