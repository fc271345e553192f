"""Serves an engine to agents that speak HTTP: chat completions, OpenAI Responses and Anthropic Messages.

Each dialect is read into the same messages, so the same conversation gives the same tokens in all.
"""

from collections.abc import Mapping
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.dialects import Dialect
from verifiers.v1.graph import PendingTurn

from harness.adapter.client import EngineClient
from harness.adapter.dialects.chat import ChatCompletions
from harness.adapter.dialects.exchange import Exchange
from harness.adapter.dialects.messages import Messages
from harness.adapter.dialects.parse_cache import ParseCache
from harness.adapter.dialects.responses import Responses

DIALECTS: tuple[type[Exchange], ...] = (ChatCompletions, Responses, Messages)
_BY_ROUTES = {dialect.routes: dialect for dialect in DIALECTS}


class HttpAgentClient(vf.Client):
    """Verifiers' server takes this for a run's model client."""

    def __init__(self, client: EngineClient) -> None:
        self.client = client
        self._parse_cache = {routes: ParseCache() for routes in _BY_ROUTES}

    def exchange(self, stock: Dialect) -> Exchange:
        """Returns what stands for Verifiers' dialect during one request."""
        return _BY_ROUTES[stock.routes](self.client, self._parse_cache[stock.routes])

    async def get_response(
        self,
        dialect: Dialect,
        body: dict[str, Any],
        sampling: vf.SamplingConfig,
        session_id: str | None = None,
        turn: PendingTurn | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> vf.Response:
        assert isinstance(dialect, Exchange) and turn
        return await dialect.respond(turn, body)

    async def relay_aux(
        self, dialect: Dialect, route: str, body: dict[str, Any], headers: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """Anthropic's `count_tokens`, the only such route."""
        try:
            return {"input_tokens": await self.client.count_tokens(self.exchange(dialect).parse(body))}
        except ValueError as error:
            raise vf.ProviderError(str(error), status_code=400) from None
