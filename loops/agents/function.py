"""A user's own agent, as a coroutine that is handed a client for the rollout's endpoint."""

import inspect
import json
from contextlib import aclosing
from typing import Any

import httpx
import openai
import verifiers.v1 as vf
from verifiers.v1.clients.train import tool_to_wire

from harness.adapter.agent_run import InProcessAgent, opening_messages
from harness.adapter.toolsets import Content
from harness.config.functions import import_function
from harness.errors import UsageError
from harness.runtime.aio import is_async
from loops.agents.chat import DONE
from loops.agents.skills import with_skills
from loops.agents.toolbox import Toolbox

_OFFERED = ("messages", "task", "model")
_OFFERED_IF_REQUIRED = ("tools", "call_tool")
"""An agent may have tools of its own under these names, as defaults."""


class FunctionConfig(vf.HarnessConfig):
    path: str
    """`async def agent(client, ...)`, which may also take `messages`, `task`, `model`, `tools` and `call_tool`."""


class FunctionAgent(InProcessAgent):
    """This agent awaits the user's function in this process."""

    SUPPORTS_TOOL_INTERCEPTION = False
    is_built_in = False

    def __init__(self, config: FunctionConfig) -> None:
        super().__init__(config)
        self._fn = import_function(config.path, "harness.path")
        signature = inspect.signature(self._fn)
        self._wants = [
            each.name
            for each in list(signature.parameters.values())[1:]
            if each.name in _OFFERED or (each.name in _OFFERED_IF_REQUIRED and each.default is each.empty)
        ]
        self.takes_toolsets = "call_tool" in self._wants
        try:
            signature.bind(None, **dict.fromkeys(self._wants))
            if not is_async(self._fn):
                raise TypeError("it is not async")
        except TypeError as error:
            expected = f"async def agent(client), with any of {', '.join(_OFFERED + _OFFERED_IF_REQUIRED)}"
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
        toolbox = Toolbox(trace, self.config)
        faults: list[vf.ToolsetError] = []

        async def call_tool(name: str, arguments: str | dict[str, Any]) -> Content:
            try:
                return await toolbox.call(name, arguments if isinstance(arguments, str) else json.dumps(arguments))
            except vf.ToolsetError as error:
                faults.append(error)
                raise

        # Plain HTTP on loopback: no proxy applies, and loading certificates would cost more than a rollout.
        http = httpx.AsyncClient(verify=not endpoint.startswith("http://"), trust_env=False)
        client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, timeout=None)
        async with client, aclosing(toolbox):
            await toolbox.fill([], mcp_urls)
            if toolbox.specs() and not self.takes_toolsets:
                raise vf.ToolsetError("the task has toolsets, and the agent takes no `call_tool`")
            data = await with_skills(self, runtime, data)
            offered = {
                "messages": opening_messages(data),
                "task": data,
                "model": ctx.model,
                "tools": list(map(tool_to_wire, toolbox.specs())),
                "call_tool": call_tool,
            }
            try:
                answer = await self._fn(client, **{name: offered[name] for name in self._wants})
            finally:
                if faults:  # A broken toolset fails the run, even if the agent has caught the error.
                    raise faults[0]
        if isinstance(answer, str):
            trace.root_reply = answer
        return DONE
