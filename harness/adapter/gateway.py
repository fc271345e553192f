"""Serves an environment's agents over HTTP, with our client behind Verifiers' server and its private names."""

import asyncio
import copy
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import verifiers.v1 as vf
from aiohttp import web
from verifiers.v1.dialects import AnthropicDialect, Dialect
from verifiers.v1.graph import PendingTurn
from verifiers.v1.interception import InterceptionServer
from verifiers.v1.session import RolloutSession

from harness.adapter.dialects import HttpAgentClient
from harness.adapter.dialects.exchange import Exchange
from harness.adapter.dialects.models import model_card, model_list
from harness.adapter.dialects.parse_cache import ParseCache
from harness.adapter.patches import RunCalls, current_episode, wrap

_MODEL_ROUTE = "/v1/models/"
IN_PROCESS = "<in process>"
"""The name under which our shared tools stand among Verifiers' tool servers."""


@dataclass
class _ModelRequest:
    """This is a request for a turn, which the gateway is answering."""

    run: RunCalls
    exchange: Exchange | None
    """It is None if the request is passed on to an endpoint."""
    original: vf.AssistantMessage | None = None
    """The reply before the environment's hooks saw it."""


_request: ContextVar[_ModelRequest | None] = ContextVar("model_request", default=None)


def _parse_cache() -> ParseCache | None:
    """There is one while the gateway answers a request from our engine."""
    request = _request.get()
    return request.exchange.parse_cache if request and request.exchange else None


def _message_hash(stock: Callable[[vf.Message], str], message: vf.Message) -> str:
    parse_cache = _parse_cache()
    return parse_cache.digest(message, stock) if parse_cache else stock(message)


def _tool_result_keys(stock: Callable[..., object], session: RolloutSession, request: vf.Request) -> object:
    """They hash the whole conversation twice a request, and only hooks have a use for them."""
    is_unused = _parse_cache() and not (session.request_interceptors or session.request_stops)
    return {} if is_unused else stock(session, request)


def _new_node(stock: Callable[..., vf.MessageNode], *args: Any, **fields: Any) -> vf.MessageNode:
    """For each default that is left to it, pydantic would inspect the factory's signature anew."""
    defaults = {"semantic_parents": [], "timestamp": time.time(), "logprobs": []} if _parse_cache() else {}
    return stock(*args, **defaults | fields)


def _rewrite_response(stock: Callable[..., Awaitable[object]], session: RolloutSession, response: vf.Response) -> Any:
    if (request := _request.get()) and request.run.session is session:
        request.original = response.message
    return stock(session, response)


def _commit(stock: Callable[..., int], turn: PendingTurn, response: vf.Response) -> int:
    """A reply's tokens are logged as it enters the trace, so what is trained is what is graded."""
    node = stock(turn, response)
    if (request := _request.get()) and request.run.session.trace is turn.trace:
        request.run.note_reply(node, request.exchange.answer if request.exchange else None, request.original)
    return node


wrap("verifiers.v1.session:RolloutSession", "rewrite_response", _rewrite_response)
wrap("verifiers.v1.graph:PendingTurn", "commit", _commit)
wrap("verifiers.v1.graph", "message_hash", _message_hash)
wrap("verifiers.v1.session:RolloutSession", "tool_result_keys", _tool_result_keys)
wrap("verifiers.v1.graph:MessageNode", "model_construct", _new_node)


class Gateway(InterceptionServer):
    """This is Verifiers' loopback server for agents that speak HTTP, with our client behind each session."""

    @functools.cached_property
    def _runs(self) -> dict[str, RunCalls]:
        """These are by the secret of each session."""
        return {}

    async def start(self) -> None:
        await super().start()
        assert self.runner and self.runner.server
        server = self.runner.server
        # A client that hangs up has given up. Its request is cancelled, which aborts it in the engine.
        server.handler_cancellation = True
        routed = server.request_handler
        server.request_handler = lambda asked: (self.handle_models if _names_a_model(asked) else routed)(asked)

    def register(self, session: RolloutSession) -> tuple[str, str]:
        episode = current_episode.get()
        assert episode
        client = episode.open_run(session, lambda: InterceptionServer._client(self, session.ctx.client))
        secrets = super().register(session)
        session.client = client
        self._runs[secrets[0]] = episode.run_of(session.trace)
        return secrets

    def _client(self, config: vf.BaseClientConfig) -> Any:
        """`register` sets the client."""

    def unregister(self, model_secret: str, state_secret: str) -> None:
        session = self.sessions.get(model_secret)
        super().unregister(model_secret, state_secret)
        self._runs.pop(model_secret, None)
        if session and (episode := current_episode.get()):
            episode.close_run(session.trace)

    async def handle_request(self, request: web.Request, dialect: Dialect) -> web.StreamResponse:
        run = self._runs.get(dialect.secret(request.headers))
        client = run.session.client if run else None
        exchange = client.exchange(dialect) if isinstance(client, HttpAgentClient) else None
        _request.set(_ModelRequest(run, exchange) if run else None)
        try:
            with run.timer.waiting() if run else nullcontext():
                response = await super().handle_request(request, exchange or dialect)
        except ValueError as error:  # The body is no JSON object.
            return web.json_response(dialect.error_body(str(error)), status=400)
        if exchange and not response.prepared and (failed := exchange.overflow_as_event(request.headers)):
            return web.Response(body=failed, content_type="text/event-stream")
        return response

    async def handle_models(self, request: Any) -> web.Response:
        """An engine has no list of models to relay, so the run's model is the list, in both makers' forms."""
        session = self.sessions.get(AnthropicDialect().secret(request.headers))  # It also takes a bearer token.
        if session is None or not isinstance(session.client, HttpAgentClient):
            if session and _names_a_model(request):
                raise web.HTTPNotFound
            return await super().handle_models(request)
        if _names_a_model(request):  # Any name stands for the run's model, as it does in a request.
            return web.json_response(model_card(request.path.removeprefix(_MODEL_ROUTE), session.client.client))
        return web.json_response(model_list(session.ctx.model, session.client.client))


def _names_a_model(request: web.BaseRequest) -> bool:
    """Verifiers' server has no such route."""
    return request.method == "GET" and request.path.startswith(_MODEL_ROUTE)


@asynccontextmanager
async def serving(
    env: vf.Env, ctx: vf.ModelContext, agents: dict[str, vf.Harness], shared_tools: Sequence[object] | None
) -> AsyncIterator[None]:
    """`Env.serving`, with our gateway, and our `agents` in their seats. With no `shared_tools`, it serves its own."""
    async with env.shared_tools() if shared_tools is None else nullcontext({}) as shared:
        secrets = [server.state_secret for server in shared.values() if server.state_secret]
        config = env.config.interception if env.config.interception.type == "server" else None
        async with Gateway(config, env._requires_tunnel(shared), secrets) as gateway:
            # Ours ride where Verifiers' do, so that they reach the same runs.
            env._shared_tools = {IN_PROCESS: cast(Any, shared_tools)} if shared_tools else shared
            env._interception = gateway
            # Building a seat resolves its config and imports its agent, so it is done once and copied.
            seats = type(env)._episode_agents(env, ctx, [], None, None)._agents
            for name, agent in agents.items():
                seats[name].harness = agent

            def episode_agents(ctx: vf.ModelContext, completed: list[vf.Trace], on_trace: Any, on_discard: Any) -> Any:
                limit = env.config.max_concurrent_agents
                gate = asyncio.Semaphore(limit) if limit else None

                def seat(name: str, spec: vf.AgentConfig) -> Any:
                    agent = copy.copy(seats[name])
                    agent._gate = gate
                    agent._completed = completed
                    agent._on_trace = on_trace
                    agent._on_discard = on_discard
                    return agent

                return vf.Agents(env.config, seat)

            vars(env)["_episode_agents"] = episode_agents
            try:
                await env.start()
                yield
            finally:
                await env.stop()
