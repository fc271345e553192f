"""The tools of one run of an agent in this process: its own, and those of the task's toolsets wherever they run."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, nullcontext

import verifiers.v1 as vf
from verifiers.v1.dialects.chat import parse_tools
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

from harness.adapter.episode import run_of
from harness.adapter.replies import MALFORMED_CALL
from harness.adapter.toolsets import Content, Tool
from harness.runtime.activity import waiting_for

_IMAGE_AS_TEXT = re.compile(
    r"""(?<![(=])(?<![(=]["'])(?<![(=]\\")data:image/\w+;base64,"""  # Not a page's own, as in `src="data:...`.
    r"|<PIL\.\w+\.\w+ image |\.Image object at 0x|='image/\w+'.* blob="
)


def _looks_like_an_image(text: str) -> bool:
    return "image" in text.lower() and bool(_IMAGE_AS_TEXT.search(text))  # The pattern is slow, and seldom matches.


class Toolbox:
    """The toolbox offers a run's tools and answers its calls."""

    def __init__(self, trace: vf.Trace, config: vf.HarnessConfig) -> None:
        self._trace = trace
        self._timeout_s = config.tool_timeout
        self._connections = AsyncExitStack()
        self._tools: dict[str, Tool] = {}
        self._own: set[str] = set()
        """An agent's own tools bring their own limits on time and output."""

    async def fill(self, own: list[Tool], mcp_urls: dict[str, str]) -> None:
        tools = [*own, *run_of(self._trace).tools]
        if mcp_urls:
            config = {"mcpServers": {name: {"url": url, "timeout": self._timeout_s} for name, url in mcp_urls.items()}}
            schemas, dispatch, servers = await connect_mcp(config, self._connections)

            def remote(spec: vf.Tool) -> Tool:
                return Tool(spec, lambda trace, arguments: call_mcp(servers, dispatch, spec.name, arguments))

            tools += map(remote, parse_tools(schemas) or ())
        self._own = {tool.spec.name for tool in own}
        self._tools = {tool.spec.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise vf.ToolsetError(f"two tools have one name among {[tool.spec.name for tool in tools]}")

    def specs(self) -> list[vf.Tool]:
        return [tool.spec for tool in self._tools.values()]

    async def call(self, name: str, arguments: str) -> Content:
        """A bad call is the model's doing, so it is answered with an error and the run goes on."""
        content = await self._call(name, arguments)
        if isinstance(content, str):  # It may echo half a surrogate pair from the arguments.
            content = content.encode(errors="replace").decode()
            is_image = name not in self._own and _looks_like_an_image(content[:2000])
            if is_image and not _IMAGE_AS_TEXT.search(arguments):  # An echo must not get a rollout dropped.
                raise vf.ToolsetError(f"the tool {name!r} gives an image as text: return MCP's Image or ImageContent")
        return content if name in self._own else bound_tool_message({"role": "tool", "content": content})["content"]

    async def _call(self, name: str, written: str) -> Content:
        try:
            arguments = json.loads(written or "{}")
        except (ValueError, RecursionError) as error:
            return f"error: invalid JSON in tool arguments ({error}); resend the call with valid JSON"
        if name == MALFORMED_CALL:
            return "error: the tool call has no name or is not closed; resend it"
        if not isinstance(arguments, dict):
            return f"error: tool arguments must be a JSON object, got {type(arguments).__name__}; resend as an object"
        if (tool := self._tools.get(name)) is None:
            return f"error: unknown tool {name!r}"
        seconds = None if name in self._own else self._timeout_s
        try:
            with waiting_for("tool"), nullcontext() if name in self._own else run_of(self._trace).timer.waiting():
                async with asyncio.timeout(seconds):
                    return await tool.call(self._trace, arguments)
        except TimeoutError:
            raise vf.ToolsetError(f"the tool {name!r} did not return in {seconds:g} s") from None

    async def aclose(self) -> None:
        await self._connections.aclose()
