"""The chat agent: ask the model, run the tools that it calls, and repeat until it calls none.

It is the in-process twin of Verifiers' `null` agent, down to the words of its error messages.
"""

import asyncio
import json
from contextlib import AsyncExitStack
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.dialects.chat import parse_message, parse_tools
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

from harness.activity import waiting_for
from harness.adapter.agent_run import InProcessAgent
from harness.adapter.client import MALFORMED_CALL
from harness.adapter.episode import run_of
from harness.adapter.toolsets import Content, Tool

DONE = vf.ProgramResult(exit_code=0, stdout="", stderr="")


class ChatSession(vf.HarnessSession):
    """One rollout. An environment that plays the user calls `_run` again for each of its turns."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._agent_run = run_of(self.trace)
        self._connections = AsyncExitStack()
        self._tools: dict[str, Tool] | None = None

    def system_prompt(self) -> str | None:
        return self.data.system_prompt

    def own_tools(self) -> list[Tool]:
        return []

    async def respond(self, reply: vf.AssistantMessage) -> vf.Messages:
        """What the model is told next. Nothing ends the agent's turn."""
        return [await self._answer(call) for call in reply.tool_calls or ()]

    async def _run(self, messages: vf.Messages | None) -> vf.ProgramResult:
        prompt = self.data.prompt if messages is None else messages
        new: vf.Messages = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else list(prompt or ())
        if self._tools is None:
            self._tools = await self._gather_tools()
            if system := self.system_prompt():
                new.insert(0, vf.SystemMessage(content=system))
        specs = [tool.spec for tool in self._tools.values()]
        while new and (reply := await self._agent_run.take_turn(new, specs)):
            new = await self.respond(reply)
        return DONE

    async def _gather_tools(self) -> dict[str, Tool]:
        tools = [*self.own_tools(), *self._agent_run.tools]
        if self.mcp_urls:
            timeout = self.harness.config.tool_timeout
            config = {"mcpServers": {name: {"url": url, "timeout": timeout} for name, url in self.mcp_urls.items()}}
            schemas, dispatch, servers = await connect_mcp(config, self._connections)

            def remote(spec: vf.Tool) -> Tool:
                return Tool(spec, lambda trace, arguments: call_mcp(servers, dispatch, spec.name, arguments))

            tools += map(remote, parse_tools(schemas) or ())
        by_name = {tool.spec.name: tool for tool in tools}
        if len(by_name) < len(tools):
            raise vf.ToolsetError(f"two tools have one name among {[tool.spec.name for tool in tools]}")
        return by_name

    async def _answer(self, call: vf.ToolCall) -> vf.Message:
        if denial := await self._agent_run.denial(call):
            return denial
        content = await self._call(call)
        if isinstance(content, str):  # It may echo half a surrogate pair from the arguments.
            content = content.encode(errors="replace").decode()
        result = {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": content}
        return parse_message(bound_tool_message(result) if self.is_toolset_call(call) else result)

    def is_toolset_call(self, call: vf.ToolCall) -> bool:
        """An agent's own tools bring their own limits on time and output."""
        return all(call.name != tool.spec.name for tool in self.own_tools())

    async def _call(self, call: vf.ToolCall) -> Content:
        """A bad call is the model's doing, so it is answered with an error and the run goes on."""
        try:
            arguments = json.loads(call.arguments or "{}")
        except (ValueError, RecursionError) as error:
            return f"error: invalid JSON in tool arguments ({error}); resend the call with valid JSON"
        if call.name == MALFORMED_CALL:
            return "error: the tool call has no name or is not closed; resend it"
        if not isinstance(arguments, dict):
            return f"error: tool arguments must be a JSON object, got {type(arguments).__name__}; resend as an object"
        if (tool := (self._tools or {}).get(call.name)) is None:
            return f"error: unknown tool {call.name!r}"
        seconds = self.harness.config.tool_timeout if self.is_toolset_call(call) else None
        try:
            with waiting_for("tool"):
                async with asyncio.timeout(seconds):
                    return await tool.call(self.trace, arguments)
        except TimeoutError:
            raise vf.ToolsetError(f"the tool {call.name!r} did not return in {seconds:g} s") from None

    async def close(self) -> None:
        await super().close()
        await self._connections.aclose()


class ChatAgent(InProcessAgent):
    session_class = ChatSession

    async def session(self, *args: Any, **kwargs: Any) -> vf.HarnessSession:
        return self.session_class(self, *args)

    async def launch(self, *args: Any, **kwargs: Any) -> vf.ProgramResult:
        raise NotImplementedError("it runs through session()")
