"""Keeps count of the tokens that running episodes have in each server's KV cache, and foresees how they will grow."""

import asyncio
import zlib
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

BLOCK = 128
"""Opening prompts are compared in blocks of so many tokens, as a server keeps what they share only once."""
_HISTORY = 256
_HORIZONS = 8
_ENOUGH_ENDS = 32


@dataclass(eq=False, kw_only=True)
class Context:
    """A context is one growing conversation of a session."""

    rank: tuple[bool, int]
    """The lowest goes first, and is paused last."""
    is_eval: bool
    blocks: list[int]
    """Each stands for the opening prompt up to the end of a block."""
    opening: int
    size: int
    peak: int = 0
    url: str = ""
    """Its server, or the one that it last had."""
    is_held: bool = False
    has_lapsed: bool = False
    """Whether it lost its room only because its tool took long."""
    idle_since: float | None = None
    admitted: asyncio.Future[None] | None = field(default=None, repr=False)

    @property
    def own(self) -> int:
        return max(0, self.size - BLOCK * len(self.blocks))


def blocks_of(tokens: array) -> list[int]:
    raw = memoryview(tokens)
    blocks = [0]
    for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
        blocks.append(zlib.crc32(raw[start : start + BLOCK], blocks[-1]))
    return blocks[1:]


class Growth:
    """This knows by how many tokens the latest contexts grew beyond their opening prompts."""

    def __init__(self) -> None:
        self._seen: deque[int] = deque(maxlen=_HISTORY)
        self._longest = 0
        self._sorted: np.ndarray | None = None

    def add(self, tokens: int) -> None:
        """Takes the growth of a context that has ended."""
        self._seen.append(tokens)
        self._sorted = None

    def note(self, tokens: int) -> None:
        """Takes the growth so far of one that runs."""
        if tokens > self._longest:
            self._longest = tokens
            self._sorted = None

    @property
    def ordered(self) -> np.ndarray:
        """The first to end are the shortest. Until enough have, the others are guessed from the longest so far."""
        if self._sorted is None:
            guessed = np.linspace(self._longest, 2 * self._longest, max(0, _ENOUGH_ENDS - len(self._seen)))
            self._sorted = np.sort(np.concatenate([self._seen, guessed]))
        return self._sorted

    @property
    def most(self) -> int:
        return int(self.ordered[-1])

    @property
    def mean(self) -> float:
        return sum(self._seen) / len(self._seen) if self._seen else 0

    def expected_peak(self, contexts: list[Context]) -> float:
        """Returns the most that their own tokens are expected to be at once, if all grow at one pace until they end."""
        own = np.array([each.own for each in contexts])
        grown = np.array([max(0, each.size - each.opening) for each in contexts])
        ends = self.ordered
        ahead = np.linspace(0, ends[-1], _HORIZONS + 1)[:, None]
        going_on = len(ends) - np.searchsorted(ends, grown + ahead)
        chances = np.where(going_on[0] > 0, going_on / np.maximum(going_on[0], 1), ahead == 0)
        return float((chances * (own + ahead)).sum(axis=1).max())


class CacheUse:
    """These are the contexts that have room on one server."""

    def __init__(self) -> None:
        self.held: dict[Context, None] = {}
        self._own = 0
        self._blocks: Counter[int] = Counter()

    @property
    def tokens(self) -> int:
        return self._own + BLOCK * len(self._blocks)

    def add(self, context: Context) -> None:
        self.held[context] = None
        self._own += context.own
        self._blocks.update(context.blocks)
        context.is_held = True

    def remove(self, context: Context) -> None:
        del self.held[context]
        self._own -= context.own
        for block in context.blocks:
            self._blocks[block] -= 1
            if not self._blocks[block]:
                del self._blocks[block]
        context.is_held = False

    def resize(self, context: Context, size: int) -> None:
        self._own -= context.own
        context.size = size
        self._own += context.own

    def fits(self, context: Context, budget: float, growth: Growth) -> bool:
        """Says whether there is room for it too, now and as they all grow. The first always fits."""
        shared = BLOCK * (len(self._blocks) + sum(block not in self._blocks for block in context.blocks))
        now = shared + self._own + context.own
        if not self.held or now + (len(self.held) + 1) * growth.most <= budget:
            return True
        return now <= budget and shared + growth.expected_peak([*self.held, context]) <= budget
