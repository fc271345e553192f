"""A branch as pieces of text: each token of a reply, each image, and each stretch of prompt between."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from harness.algorithms.streams import TEACHER_LOGPROBS
from harness.state import ADVANTAGES, Branch, RolloutState

_SHOWN_STREAMS = {ADVANTAGES: "advantage", TEACHER_LOGPROBS: "teacher's logprob"}
_MOST_REPEATS = 8
"""A longer run of one special token in a prompt stands for something else, such as an image that was not stored."""


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    position: int
    logprob: float | None
    """A token that was given, and not sampled, has none."""
    is_trained: bool
    details: str

    @property
    def is_broken(self) -> bool:
        return self.logprob is not None and not math.isfinite(self.logprob)

    @property
    def classes(self) -> str:
        if self.logprob is None:
            shade = "given"
        else:  # From 0 for a sure token, to 9 for a surprise.
            shade = "broken" if self.is_broken else f"s{min(9, int(10 * (1 - math.exp(min(0.0, self.logprob)))))}"
        tag = "tag" if re.fullmatch("<.+>", self.text) else None  # It stays whole beside a right-to-left script.
        return " ".join(filter(None, (shade, self._stand_in, tag, None if self.is_trained else "untrained")))

    @property
    def _stand_in(self) -> str | None:
        """The sign that gives a token a width, if it has none."""
        if not self.text:
            return "partial"
        if self.text.strip("\r\n") == "":
            return "newline"
        return "unseen" if all(unicodedata.category(c) in ("Cc", "Cf", "Mn") for c in self.text) else None


@dataclass(frozen=True)
class Reply:
    """A reply's tokens are laid out together, so that a script that runs from right to left can."""

    tokens: list[Token]


@dataclass(frozen=True, eq=False)
class Placeholders:
    """This is one mark for the many tokens of an image."""

    label: str
    count: int
    digest: str | None = None


def pieces_of(
    tokenizer: Tokenizer, sample: RolloutState, number: int, *, is_given: bool
) -> Iterator[Reply | Placeholders | str]:
    """If the sample `is_given`, its replies are examples, whose logprobs and versions mean nothing."""
    branch = sample.branches[number]
    tokens, loss_mask, logprobs, versions = branch.tokens, branch.loss_mask, branch.logprobs, branch.versions
    streams = {
        label: np.asarray(branch.streams[name]) for name, label in _SHOWN_STREAMS.items() if name in branch.streams
    }
    is_reply = np.array(loss_mask, bool)
    for turn in sample.turns:  # A flagged sample's mask is all 0.
        if turn.branch == number:
            is_reply[turn.start : turn.end] = True
    decoder = DecodeStream(skip_special_tokens=False)  # Holds back a token that ends inside a character.

    def text_at(position: int) -> str:
        if tokens[position] < 0 or tokenizer.id_to_token(tokens[position]) is None:
            return f"<id {tokens[position]}>"
        return decoder.step(tokenizer, tokens[position]) or ""

    def token_at(i: int) -> Token:
        details = [f"token {i}", f"id {tokens[i]}"]
        details += ["given"] if is_given else [f"logprob {logprobs[i]:.6g}", f"version {versions[i]}"]
        details += [f"{label} {values[i]:.6g}" for label, values in streams.items()]
        return Token(text_at(i), i, None if is_given else logprobs[i], bool(loss_mask[i]), ", ".join(details))

    kinds: list[bool | Placeholders] = is_reply.tolist()
    for start, mark in _placeholders(tokenizer, branch, is_reply):
        kinds[start : start + mark.count] = [mark] * mark.count
    for kind, stretch in itertools.groupby(range(len(tokens)), kinds.__getitem__):
        positions = list(stretch)
        if isinstance(kind, Placeholders):
            yield kind
        else:
            yield Reply(list(map(token_at, positions))) if kind else "".join(map(text_at, positions))


def _placeholders(tokenizer: Tokenizer, branch: Branch, is_reply: np.ndarray) -> Iterator[tuple[int, Placeholders]]:
    """Yields each with its start."""
    ids = np.where(is_reply, -1, np.asarray(branch.tokens))
    for picture in branch.pictures:
        ids[picture.start : picture.end] = -1
        yield picture.start, Placeholders("image", picture.end - picture.start, picture.digest)
    special = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
    bounds = np.flatnonzero(np.diff(ids, prepend=-1, append=-1))
    for at in np.flatnonzero(np.diff(bounds) > _MOST_REPEATS):
        start, end = bounds[at : at + 2].tolist()
        if (label := special.get(int(ids[start]), "")).strip():
            yield start, Placeholders(label, end - start)
