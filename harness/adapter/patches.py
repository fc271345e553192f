"""Diverts calls inside Verifiers to the episode that plays. Elsewhere, and for its own runtimes, they act as before.

Only this module and `gateway` use its private names. `tests/adapter/test_patches.py` fails when those change.
"""

import asyncio
import functools
import pkgutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.acp import ACPConfig
from verifiers.v1.mcp.server import _call_state
from verifiers.v1.rollout import Rollout
from verifiers.v1.session import RolloutSession
from verifiers.v1.tasksets.harbor import HarborTask
from verifiers.v1.utils.decorators import invoke

from harness.adapter.box_use import forget_box_use, watched
from harness.adapter.client import TurnResult
from harness.adapter.context_size import with_context_size
from harness.adapter.harbor import loading, needs, phases
from harness.adapter.run_timer import RunTimer
from harness.config.schema import EnvConfig
from harness.runtime.outages import waiting_out
from harness.runtime.scope import CatchFatalExit
from harness.runtime.seeds import EpisodeRandomness

_HARBOR = "verifiers.v1.tasksets.harbor.taskset"

ToolServers = AbstractAsyncContextManager[dict[str, str]]
"""Running tool servers, whose URLs it gives by name."""
ServeTools = Callable[..., ToolServers]


class RunCalls(Protocol):
    """The gateway asks these of the run whose request it answers."""

    session: RolloutSession
    timer: RunTimer
    client: Any

    def note_reply(self, node: int, answer: TurnResult | None, original: vf.AssistantMessage | None) -> None: ...


class EpisodeCalls(Protocol):
    """The patches ask these of the episode that the current asyncio task plays."""

    env: EnvConfig
    task: vf.Task
    randomness: EpisodeRandomness | None

    def open_run(self, session: RolloutSession, endpoint_client: Callable[[], vf.Client]) -> vf.Client: ...

    def run_of(self, trace: vf.Trace) -> RunCalls: ...

    def note_dialogue(self, trace: vf.Trace) -> None: ...

    async def act(self, session: vf.HarnessSession, turn: Callable[[], Awaitable[None]]) -> None: ...

    def close_run(self, trace: vf.Trace) -> None: ...

    def closing(self, task: vf.Task, trace: vf.Trace) -> AbstractContextManager[None]: ...

    def calling(self, name: str, trace: vf.Trace) -> AbstractContextManager[None]: ...

    def note_agent_metric(self, trace: vf.Trace, name: str, result: object) -> None: ...

    async def grade(self, name: str, reward: Callable[[], Awaitable[object]], given: dict[str, Any]) -> object: ...

    def excuses_error(self, trace: vf.Trace, error: Exception) -> bool: ...

    def note_error(self, error: Exception) -> None: ...

    def serve_tools(self, stock: ServeTools, own: list[vf.Toolset], runtime: vf.Runtime, **how: Any) -> ToolServers: ...

    def check_judge(self, config: vf.BaseClientConfig) -> None: ...


current_episode: ContextVar[EpisodeCalls | None] = ContextVar("episode", default=None)


def wrap(owner_name: str, name: str, wrapper: Callable[..., Any]) -> None:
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


async def _invoke(stock: Callable[..., Awaitable[object]], fn: Callable[..., Any], given: dict[Any, Any]) -> object:
    """Calls a task's set-up or reward. A reward has an asyncio task of its own, whose `SystemExit` ends the loop."""
    if (episode := current_episode.get()) is None:
        return await stock(fn, given)
    with CatchFatalExit(), episode.randomness or nullcontext(), episode.calling(name_of(fn), given["trace"]):
        return await stock(fn, given)


def name_of(fn: Callable[..., Any]) -> str:
    """Verifiers names a judge's reward after the judge, and not after its method."""
    owner = getattr(fn, "__self__", None)
    return owner.reward_name if isinstance(owner, vf.Judge) else getattr(fn, "__name__", "")


async def _invoke_all(stock: object, fns: list[Callable[..., Any]], available: dict[Any, Any]) -> list[object]:
    def grade(fn: Callable[..., Any]) -> Awaitable[object]:
        call = functools.partial(_invoke, invoke, fn, available)
        return episode.grade(name_of(fn), call, available) if episode else call()

    episode = current_episode.get()
    return await asyncio.gather(*map(grade, fns))


async def _agent_metrics(
    stock: Callable[..., Awaitable[list[object]]], fns: list[Any], given: dict[Any, Any]
) -> object:
    results = await stock(fns, given)
    if episode := current_episode.get():
        for fn, result in zip(fns, results, strict=True):
            episode.note_agent_metric(given["trace"], fn.__name__, result)
    return results


async def _close(stock: Callable[[Rollout], Awaitable[vf.Trace]], rollout: Rollout) -> vf.Trace:
    episode = current_episode.get()
    with episode.closing(rollout.task, rollout.trace) if episode and not rollout.closed else nullcontext():
        return await stock(rollout)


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


async def _step(stock: Callable[..., Awaitable[bool]], rollout: Rollout, *args: Any, **kwargs: Any) -> bool:
    if rollout.ok and rollout._opened and (episode := current_episode.get()):
        if rollout._has_user:
            episode.note_dialogue(rollout.trace)
        if (seconds := rollout._agent_time_remaining) is not None:  # Verifiers would count the time in queues.
            rollout._agent_time_remaining = None
            episode.run_of(rollout.trace).timer.limit(seconds, lambda: rollout.timeout("agent"))
    return await stock(rollout, *args, **kwargs) and not rollout.trace.is_timeout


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
    return needs.resolve_variables(values, episode.env) if episode else stock(values)


def _harbor_phase(ours: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
    def phase(
        stock: Callable[..., Awaitable[object]], task: HarborTask, runtime: vf.Runtime, *args: Any, **how: Any
    ) -> Any:
        return (ours if _follows_harbor(runtime) else stock)(task, runtime, *args, **how)

    return phase


def _follows_harbor(runtime: vf.Runtime) -> bool:
    """Harbor's folders are not made on the host."""
    return current_episode.get() is not None and runtime.type != "subprocess"


def _harbor_finalize(
    stock: Callable[..., Awaitable[None]], task: HarborTask, trace: vf.Trace, runtime: vf.Runtime, sidecars: Any = None
) -> Awaitable[None]:
    is_ours = _follows_harbor(runtime) and not sidecars
    return phases.finalize(stock, task, trace, runtime) if is_ours else stock(task, trace, runtime, sidecars)


def _harbor_restore(
    stock: Callable[..., Awaitable[None]], env: vf.Env, task: vf.Task, trace: vf.Trace, runtime: vf.Runtime
) -> Awaitable[None]:
    return stock(env, task, trace, phases.as_root(runtime) if _follows_harbor(runtime) else runtime)


async def _agent_runtime(stock: Callable[..., Awaitable[vf.Runtime]], runtime: vf.Runtime, user: str | None) -> Any:
    """Harbor takes any user that Docker does. Verifiers wants a name, with a home."""
    episode = current_episode.get()
    if not (user and episode and isinstance(episode.task, HarborTask) and runtime.type == "bubblewrap"):
        return await stock(runtime, user)
    await runtime.with_user(user).run(["sh", "-c", ":"], {})  # It raises if there is no such user.
    return runtime.with_user(user)


async def _prepare_acp(stock: Callable[..., Awaitable[ACPConfig]], *args: Any) -> ACPConfig:
    config = await stock(*args)
    if episode := current_episode.get():
        trace = next(each for each in args if isinstance(each, vf.Trace))
        config.env = with_context_size(config.env, episode.run_of(trace).client)
    return config


wrap("verifiers.v1.harness:HarnessSession", "turn", _agent_turn)
wrap("verifiers.v1.rollout:Rollout", "step", _step)
wrap("verifiers.v1.rollout:Rollout", "fail", _fail)
wrap("verifiers.v1.rollout:Rollout", "close", _close)
wrap("verifiers.v1.harness", "invoke_all", _agent_metrics)
wrap("verifiers.v1.env", "_as_error", _episode_error)
wrap(_HARBOR, "resolve_env", _harbor_variables)
wrap("verifiers.v1.tasksets.harbor.env:HarborEnv", "verify", _harbor_verify)
wrap("verifiers.v1.tasksets.harbor.env:HarborEnv", "stage_verifier", _harbor_restore)
wrap(f"{_HARBOR}:HarborTaskset", "load", lambda _, taskset: loading.load_tasks(taskset.config))
wrap(f"{_HARBOR}:HarborTask", "finalize", _harbor_finalize)
for _phase in (phases.setup, phases.wait_for_health, phases.stage_tests, phases.run_verifier):
    wrap(f"{_HARBOR}:HarborTask", _phase.__name__, _harbor_phase(_phase))
wrap("verifiers.v1.rollout", "resolve_agent_runtime", _agent_runtime)
wrap("verifiers.v1.harnesses.claude_code.harness:ClaudeCodeHarness", "prepare_acp", _prepare_acp)
wrap("verifiers.v1.harnesses.codex.harness:CodexHarness", "prepare_acp", _prepare_acp)
wrap("verifiers.v1.judge:Judge", "complete", _judge)
wrap("verifiers.v1.rollout", "invoke", _invoke)
wrap("verifiers.v1.task", "invoke_all", _invoke_all)
wrap("verifiers.v1.runtimes", "_runtime_cls", _runtime_class)
wrap("verifiers.v1.rollout", "serve_tools", _serve_tools)
wrap("verifiers.v1.judge", "build_async_openai", _judge_client)
wrap("verifiers.v1.judges.decision", "build_async_openai", _judge_client)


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
