"""Agents that someone else wrote. They speak OpenAI chat completions to the rollout's own endpoint."""

import inspect
import json
from typing import Any

import httpx
import openai
import verifiers.v1 as vf

from harness.adapter.agent_run import opening_messages
from harness.adapter.samples import SANDBOX_LIMIT
from harness.aio import is_async
from harness.errors import UsageError
from harness.rollout.hooks import import_function
from loops.agents.chat import DONE
from loops.box.runtime import BubblewrapRuntime

_OFFERED = ("messages", "task", "model")
MAX_VARIABLE_BYTES = 100_000


def _was_cut_off(trace: vf.Trace) -> bool:
    """An agent that breaks on half a reply is the model's doing, and is scored."""
    return bool(trace.calls) and trace.calls[-1].finish_reason == "length"


class _OwnAgent(vf.Harness[Any]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    NEEDS_CONTAINER = False


class FunctionConfig(vf.HarnessConfig):
    path: str
    """`async def agent(client, ...)`, which may also take `messages`, `task` and `model`, by name."""


class FunctionAgent(_OwnAgent):
    EXECUTES_CODE = False

    def __init__(self, config: FunctionConfig) -> None:
        super().__init__(config)
        self._fn = import_function(config.path, "harness.path")
        signature = inspect.signature(self._fn)
        self._wants = [name for name in list(signature.parameters)[1:] if name in _OFFERED]
        try:
            signature.bind(None, **dict.fromkeys(self._wants))
            if not is_async(self._fn):
                raise TypeError("it is not async")
        except TypeError as error:
            expected = f"async def agent(client), with any of {', '.join(_OFFERED)}"
            raise UsageError(f"harness.path = {config.path!r} must be {expected}: {error}") from None

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        offered = {"messages": opening_messages(data), "task": data, "model": ctx.model}
        # Plain HTTP on loopback: no proxy applies, and loading certificates would cost more than a rollout.
        http = httpx.AsyncClient(verify=not endpoint.startswith("http://"), trust_env=False)
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, timeout=None) as client:
            try:
                answer = await self._fn(client, **{name: offered[name] for name in self._wants})
            except Exception:
                if _was_cut_off(trace):
                    return DONE
                raise
        if isinstance(answer, str):
            trace.root_reply = answer
        return DONE


class CommandConfig(vf.HarnessConfig):
    command: str
    """Run by bash in the rollout's runtime."""


class CommandAgent(_OwnAgent):
    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        messages = ".task-messages.json" if runtime.type == "subprocess" else "/tmp/task-messages.json"
        await runtime.write(messages, json.dumps(opening_messages(data)).encode())
        env = self.config.resolved_env | {
            "OPENAI_BASE_URL": endpoint,
            "OPENAI_API_KEY": secret,
            "OPENAI_MODEL": ctx.model,
            "TASK_MESSAGES_FILE": messages,
        }
        if len(data.prompt_text.encode()) <= MAX_VARIABLE_BYTES:
            env["TASK_PROMPT"] = data.prompt_text.replace("\0", "")
        result = await runtime.run_program(["bash", "-c", self.config.command], env)
        if isinstance(runtime, BubblewrapRuntime) and runtime.killed_its_program:
            trace.stop(SANDBOX_LIMIT)
            return DONE
        return DONE if _was_cut_off(trace) else result
