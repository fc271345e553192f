"""A scripted server with a KV cache of limited size, which evicts what was used least recently."""

import asyncio
import time
from collections import OrderedDict

from tests.helpers.engines import Server

PAGE = 16


class CachingServer(Server):
    """Each reply takes `reply_s`. It counts what it prefills, and notes when it had a request."""

    def __init__(self, model, replies=lambda *_: "abc", *, cache_tokens=2**30, reply_s=0.0, **options):
        super().__init__(model, replies, **options)
        self.cache_tokens, self.reply_s = cache_tokens, reply_s
        self.prefilled = self.prompted = self.most_at_once = 0
        self.spans = []
        self._pages, self._cached = OrderedDict(), {}

    def _use(self, tokens):
        """Returns how many of them it held."""
        pages = [0]
        for start in range(0, len(tokens) - PAGE + 1, PAGE):
            pages.append(hash((pages[-1], *tokens[start : start + PAGE])))
        held = next((at for at, page in enumerate(pages[1:]) if page not in self._pages), len(pages) - 1)
        for page in reversed(pages[1:]):  # A leaf is evicted before its parent.
            self._pages[page] = None
            self._pages.move_to_end(page)
        while len(self._pages) * PAGE > self.cache_tokens:
            self._pages.popitem(last=False)
        return held * PAGE

    async def _queue(self, body):
        started, prompt = time.time(), body["input_ids"]
        cached = self._cached[body["rid"]] = self._use(prompt)
        self.prompted += len(prompt)
        self.prefilled += len(prompt) - cached
        self.most_at_once = max(self.most_at_once, len(self._running))
        await asyncio.sleep(self.reply_s)
        self.spans.append((started, time.time()))

    def _answer(self, rid, reply, labels):
        answer = super()._answer(rid, reply, labels)
        answer["meta_info"]["cached_tokens"] = self._cached.pop(rid, 0)
        return answer

    def busy_s(self):
        seconds = until = 0
        for start, end in sorted(self.spans):
            seconds += max(0, end - max(start, until))
            until = max(until, end)
        return seconds
