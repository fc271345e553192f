"""Every use of Verifiers' private names. `tests/adapter/test_patches.py` fails when what they lean on changes.

Some of its functions are wrapped. Outside our episodes, and for its own runtimes, they act as before.
"""

import asyncio
import copy
import functools
import pkgutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, cast

import verifiers.v1 as vf
from aiohttp import web
from openai import AsyncOpenAI
from verifiers.v1.acp import ACPConfig
from verifiers.v1.dialects import AnthropicDialect, Dialect
from verifiers.v1.graph import PendingTurn
from verifiers.v1.interception import InterceptionServer
from verifiers.v1.mcp.server import _call_state
from verifiers.v1.rollout import Rollout
from verifiers.v1.session import RolloutSession
from verifiers.v1.utils.decorators import invoke

from harness.adapter import harbor
from harness.adapter.box_use import forget_box_use, watched
from harness.adapter.client import TurnResult
from harness.adapter.context_size import with_context_size
from harness.adapter.dialects import HttpAgentClient
from harness.adapter.dialects.exchange import Exchange
from harness.adapter.dialects.models import model_card, model_list
from harness.adapter.dialects.parse_cache import ParseCache
from harness.adapter.run_timer import RunTimer
from harness.config.schema import EnvConfig
from harness.runtime.outages import waiting_out
from harness.runtime.scope import CatchFatalExit
from harness.runtime.seeds import EpisodeRandomness

ToolServers = AbstractAsyncContextManager[dict[str, str]]
"""Running tool servers, whose URLs it gives by name."""
ServeTools = Callable[..., ToolServers]

_MODEL_ROUTE = "/v1/models/"
IN_PROCESS = "<in process>"
"""The name under which our shared tools stand among Verifiers' tool servers."""


class RunCalls(Protocol):
    """The gateway asks these of the run whose request it answers."""

    session: RolloutSession
    timer: RunTimer
    client: Any

    def note_reply(self, node: int, answer: TurnResult | None, original: vf.AssistantMessage | None) -> None: ...


class EpisodeCalls(Protocol):
    """The patches ask these of the episode that the current asyncio task plays."""

    env: EnvConfig
    randomness: EpisodeRandomness | None

    def open_run(self, session: RolloutSession, endpoint_client: Callable[[], vf.Client]) -> vf.Client: ...

    def run_of(self, trace: vf.Trace) -> RunCalls: ...

    def note_dialogue(self, trace: vf.Trace) -> None: ...

    async def act(self, session: vf.HarnessSession, turn: Callable[[], Awaitable[None]]) -> None: ...

    def close_run(self, trace: vf.Trace) -> None: ...

    async def grade(self, name: str, reward: Callable[[], Awaitable[object]], given: dict[str, Any]) -> object: ...

    def excuses_error(self, trace: vf.Trace, error: Exception) -> bool: ...

    def note_error(self, error: Exception) -> None: ...

    def serve_tools(self, stock: ServeTools, own: list[vf.Toolset], runtime: vf.Runtime, **how: Any) -> ToolServers: ...

    def check_judge(self, config: vf.BaseClientConfig) -> None: ...


@dataclass
class _ModelRequest:
    """This is a request for a turn, which the gateway is answering."""

    run: RunCalls
    exchange: Exchange | None
    """It is None if the request is passed on to an endpoint."""
    original: vf.AssistantMessage | None = None
    """The reply before the environment's hooks saw it."""


current_episode: ContextVar[EpisodeCalls | None] = ContextVar("episode", default=None)
_request: ContextVar[_ModelRequest | None] = ContextVar("model_request", default=None)


def _parse_cache() -> ParseCache | None:
    """There is one while the gateway answers a request from our engine."""
    request = _request.get()
    return request.exchange.parse_cache if request and request.exchange else None


def _wrap(owner_name: str, name: str, wrapper: Callable[..., Any]) -> None:
    owner = pkgutil.resolve_name(owner_name if ":" in owner_name else f"{owner_name}:")
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))


def _runtime_class(stock: Callable[[object], type[vf.Runtime]], config: object) -> type[vf.Runtime]:
    """Opens the closed union of runtimes, so that `provision` and `isolated-verifier` get our boxes too."""
    runtime: Any = config.runtime_class() if hasattr(config, "runtime_class") else stock(config)
    return watched(runtime) if current_episode.get() else runtime


def _serve_tools(stock: ServeTools, *args: Any, **kwargs: Any) -> ToolServers:
    episode = current_episode.get()
    return episode.serve_tools(stock, *args, **kwargs) if episode else stock(*args, **kwargs)


def _judge_client(stock: Callable[[vf.BaseClientConfig], AsyncOpenAI], config: vf.BaseClientConfig) -> AsyncOpenAI:
    client = stock(config)
    if episode := current_episode.get():
        episode.check_judge(config)
        client.max_retries = 0  # `_judge` waits for longer.
    return client


async def _judge(stock: Callable[..., Awaitable[object]], judge: vf.Judge, *args: Any, **kwargs: Any) -> object:
    if current_episode.get() is None:
        return await stock(judge, *args, **kwargs)
    forget_box_use()
    return await waiting_out(f"the judge {judge.config.model}", lambda: stock(judge, *args, **kwargs))


async def _invoke(stock: Callable[..., Awaitable[object]], *args: Any) -> object:
    """Calls a task's set-up or reward. A reward has an asyncio task of its own, whose `SystemExit` ends the loop."""
    if (episode := current_episode.get()) is None:
        return await stock(*args)
    with CatchFatalExit(), episode.randomness or nullcontext():
        return await stock(*args)


async def _invoke_all(stock: object, fns: list[Callable[..., Any]], available: dict[Any, Any]) -> list[object]:
    def grade(fn: Callable[..., Any]) -> Awaitable[object]:
        call = functools.partial(_invoke, invoke, fn, available)
        return episode.grade(fn.__name__, call, available) if episode else call()

    episode = current_episode.get()
    return await asyncio.gather(*map(grade, fns))


def _harbor_verify(
    stock: Callable[..., Awaitable[object]], env: vf.Env, task: vf.Task, trace: vf.Trace, runtime: vf.Runtime
) -> Awaitable[object]:
    """A verifier in a box of its own is a reward too, though Verifiers calls it directly."""
    call = functools.partial(stock, env, task, trace, runtime)
    episode = current_episode.get()
    return episode.grade("verifier", call, {"task": task.data, "trace": trace}) if episode else call()


def _agent_turn(stock: Callable[..., Awaitable[None]], session: vf.HarnessSession, *args: Any) -> Awaitable[None]:
    episode = current_episode.get()
    return episode.act(session, lambda: stock(session, *args)) if episode else stock(session, *args)


def _step(stock: Callable[..., Awaitable[bool]], rollout: Rollout, *args: Any, **kwargs: Any) -> Awaitable[bool]:
    if rollout._has_user and rollout.ok and (episode := current_episode.get()):
        episode.note_dialogue(rollout.trace)
    return stock(rollout, *args, **kwargs)


def _fail(stock: Callable[[Rollout, Exception], None], rollout: Rollout, error: Exception) -> None:
    """A run that left nothing to grade goes on as one that scored nothing, so that it is not played again."""
    episode = current_episode.get()
    if not (episode and episode.excuses_error(rollout.trace, error)):
        stock(rollout, error)


def _episode_error(stock: Callable[[Exception], object], error: Exception) -> object:
    if episode := current_episode.get():
        episode.note_error(error)
    return stock(error)


def _harbor_variables(stock: Callable[[dict[str, str]], dict[str, str]], values: dict[str, str]) -> dict[str, str]:
    episode = current_episode.get()
    return harbor.resolve_variables(values, episode.env) if episode else stock(values)


async def _prepare_acp(stock: Callable[..., Awaitable[ACPConfig]], *args: Any) -> ACPConfig:
    config = await stock(*args)
    if episode := current_episode.get():
        trace = next(each for each in args if isinstance(each, vf.Trace))
        config.env = with_context_size(config.env, episode.run_of(trace).client)
    return config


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


_wrap("verifiers.v1.session:RolloutSession", "rewrite_response", _rewrite_response)
_wrap("verifiers.v1.graph:PendingTurn", "commit", _commit)
_wrap("verifiers.v1.graph", "message_hash", _message_hash)
_wrap("verifiers.v1.session:RolloutSession", "tool_result_keys", _tool_result_keys)
_wrap("verifiers.v1.graph:MessageNode", "model_construct", _new_node)
_wrap("verifiers.v1.harness:HarnessSession", "turn", _agent_turn)
_wrap("verifiers.v1.rollout:Rollout", "step", _step)
_wrap("verifiers.v1.rollout:Rollout", "fail", _fail)
_wrap("verifiers.v1.env", "_as_error", _episode_error)
_wrap("verifiers.v1.tasksets.harbor.taskset", "resolve_env", _harbor_variables)
_wrap("verifiers.v1.tasksets.harbor.env:HarborEnv", "verify", _harbor_verify)
_wrap("verifiers.v1.harnesses.claude_code.harness:ClaudeCodeHarness", "prepare_acp", _prepare_acp)
_wrap("verifiers.v1.harnesses.codex.harness:CodexHarness", "prepare_acp", _prepare_acp)
_wrap("verifiers.v1.judge:Judge", "complete", _judge)
_wrap("verifiers.v1.rollout", "invoke", _invoke)
_wrap("verifiers.v1.task", "invoke_all", _invoke_all)
_wrap("verifiers.v1.runtimes", "_runtime_cls", _runtime_class)
_wrap("verifiers.v1.rollout", "serve_tools", _serve_tools)
_wrap("verifiers.v1.judge", "build_async_openai", _judge_client)
_wrap("verifiers.v1.judges.decision", "build_async_openai", _judge_client)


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


@contextmanager
def toolset_state(toolset: vf.Toolset, trace: vf.Trace) -> Iterator[None]:
    """A tool works on a copy of the rollout's state, which replaces it if the tool returns with it changed."""
    stateful = toolset._state_cls is not vf.State
    codec = toolset._state_adapter
    state = codec.validate_json(trace.state.model_dump_json()) if stateful else vf.State()
    before = codec.dump_json(state) if stateful else None
    token = _call_state.set(state)
    try:
        yield
    finally:
        _call_state.reset(token)
    if stateful and (after := codec.dump_json(state)) != before:
        trace.state = type(trace.state).model_validate_json(after)


async def close_toolset(toolset: vf.Toolset) -> None:
    await toolset._exit_stack.aclose()
