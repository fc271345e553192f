"""Admits episodes to the servers' KV caches, so that a history is still there when its next turn comes.

With more histories than room, each evicts another, and every turn prefills all its tokens again. So only those that
fit are served, the oldest first, and the youngest wait between two turns when the others outgrow the room.
"""

import asyncio
import bisect
from array import array
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

from harness.engines.session import Session
from harness.engines.sglang.cache_use import CacheUse, Context, Growth, blocks_of
from harness.runtime.clocks import WorkClock

USABLE = 0.85
"""A server evicts what was used least recently, so ended histories need room until they are older than live ones."""
LAPSE_TURNS = 2
"""A context whose tool takes as long as so many replies gives up its room. Waiting longer costs more than a prefill."""
_LEAST_TURN_S = 0.02
_MEMORY = 0.05
"""The weight of the latest reply in the running means."""


class CacheAdmission:
    """This decides which of a router's requests go to a server now, and to which."""

    def __init__(self, clock: WorkClock, urls_for: Callable[[bool], Sequence[str]]) -> None:
        """`urls_for` gives the servers for training, or with True for an eval."""
        self.capacities: Mapping[str, int] = {}
        self.share = 1.0
        """The part of each cache that is this router's. Each worker has a router."""
        self.growth = Growth()
        self.turn_s = 0.0
        self.has_histories = False
        """Until an episode takes a second turn there is nothing to keep, and a server's own queue serves best."""
        self._clock = clock
        self._urls_for = urls_for
        self._servers: dict[str, CacheUse] = defaultdict(CacheUse)
        self._contexts: dict[Session, list[Context]] = {}
        self._waiting: list[Context] = []
        self._reply_tokens = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def budget(self, url: str) -> float:
        return USABLE * self.share * self.capacities.get(url, float("inf"))

    @asynccontextmanager
    async def admitted(self, session: Session, tokens: array, url: str) -> AsyncIterator[Context]:
        """Waits for room, which the end of an episode or a slow tool frees. A new context goes to `url` if it can."""
        context = self._context_for(session, tokens, url)
        try:
            if not context.is_held:
                await self._wait_for_room(context)
            yield context
        finally:
            context.idle_since = self._clock.now()
            if session.is_closed:  # The request has outlived its episode.
                session.close()

    def note_reply(self, context: Context, size: int, reply_tokens: int, seconds: float) -> None:
        weight = _MEMORY if self.turn_s else 1
        self.turn_s += weight * (max(seconds, _LEAST_TURN_S) - self.turn_s)
        self._reply_tokens += weight * (reply_tokens - self._reply_tokens)
        self._resize(context, size)
        context.peak = max(context.peak, size)
        self.growth.note(size - context.opening)

    def move(self, context: Context, url: str) -> None:
        """Follows a request that goes to another server, as its own has failed."""
        if context.is_held:
            self._servers[context.url].remove(context)
            self._servers[url].add(context)
        context.url = url

    def _context_for(self, session: Session, tokens: array, url: str) -> Context:
        if session not in self._contexts:
            self._contexts[session] = []
            session.on_close.append(lambda: self._close(session))
        size = len(tokens) + int(self._reply_tokens)
        idle = [each for each in self._contexts[session] if each.idle_since is not None]
        if not idle:
            rank = (not session.is_eval, session.number)
            opening = {"blocks": blocks_of(tokens), "opening": len(tokens), "size": size}
            context = Context(rank=rank, is_eval=session.is_eval, url=url, **opening)  # type: ignore[arg-type]
            self._contexts[session].append(context)
            return context
        context = max(idle, key=lambda each: (each.size <= len(tokens), each.size))  # Most likely it goes on from this.
        self.has_histories |= len(tokens) > context.opening
        context.idle_since = None
        self._resize(context, size)
        if context.has_lapsed:
            context.has_lapsed = False
            self._servers[context.url].add(context)
        if context.is_held and self.has_histories:
            self._pause_the_youngest(context.url)
        return context

    def _resize(self, context: Context, size: int) -> None:
        if context.is_held:
            self._servers[context.url].resize(context, size)
        context.size = size

    def _pause_the_youngest(self, url: str) -> None:
        server = self._servers[url]
        if server.tokens > self.budget(url):
            self._let_lapse(server)
            for context in sorted(server.held, key=lambda each: each.rank, reverse=True)[:-1]:
                if server.tokens <= self.budget(url):
                    break
                server.remove(context)

    def _let_lapse(self, server: CacheUse) -> None:
        too_long_ago = self._clock.now() - LAPSE_TURNS * self.turn_s
        for context in [each for each in server.held if each.idle_since is not None and each.idle_since < too_long_ago]:
            server.remove(context)
            context.has_lapsed = True

    async def _wait_for_room(self, context: Context) -> None:
        if not self.has_histories:
            return self._servers[context.url].add(context)
        context.admitted = asyncio.get_running_loop().create_future()
        bisect.insort(self._waiting, context, key=lambda each: each.rank)
        self.admit()
        try:
            await context.admitted
        finally:
            if context in self._waiting:
                self._waiting.remove(context)

    def admit(self, *, to_idle_servers: bool = False) -> None:
        """Nothing passes one that does not fit, or large prompts would starve, and their groups with them."""
        blocked: set[str] = set()
        while context := next((each for each in self._waiting if {*self._urls_for(each.is_eval)} - blocked), None):
            urls = [url for url in self._urls_for(context.is_eval) if url not in blocked]
            urls.sort(key=lambda url: (url != context.url, self._servers[url].tokens / self.budget(url)))
            with_room = (url for url in urls if self._servers[url].fits(context, self.budget(url), self.growth))
            idle = (url for url in urls if to_idle_servers and self._is_idle(url))
            if url := next(with_room, None) or next(idle, None):
                self._let_in(context, url)
            elif len(blocked := blocked | {*urls}) == len({*self._urls_for(True), *self._urls_for(False)}):
                break
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(max(self.turn_s, _LEAST_TURN_S) / 4, self._look_again)

    def _is_idle(self, url: str) -> bool:
        return all(context.idle_since is not None for context in self._servers[url].held)

    def _let_in(self, context: Context, url: str) -> None:
        self._waiting.remove(context)
        if context.admitted and not context.admitted.done():
            context.url = url
            self._servers[url].add(context)
            context.admitted.set_result(None)

    def _look_again(self) -> None:
        self._timer = None
        for server in self._servers.values():
            self._let_lapse(server)
        for context in [each for each in self._waiting if not self._urls_for(each.is_eval)]:
            self._let_in(context, context.url)  # The router waits for a server, or says that there is none.
        self.admit(to_idle_servers=True)

    def _close(self, session: Session) -> None:
        for context in self._contexts.pop(session):
            if context.is_held:
                self._servers[context.url].remove(context)
            if context.peak:
                self.growth.add(context.peak - context.opening)
            if context in self._waiting and context.admitted:
                context.admitted.cancel()
                self._waiting.remove(context)
        self.admit()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
