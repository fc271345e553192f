"""The shell agent: the chat agent with a shell in the rollout's runtime."""

import re
from typing import Any, Literal

import verifiers.v1 as vf

from harness.adapter.toolsets import Tool
from harness.config.schema import SandboxConfig
from harness.runtime.activity import waiting_for
from loops.agents.chat import ChatAgent, ChatConfig, ChatSession
from loops.agents.shell.commands import Shell

BASH = vf.Tool(
    name="bash",
    description="Run a bash command. The working directory, variables and files persist.",
    parameters={"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
)
FENCED_PROMPT = "To run a shell command, reply with it in a ```bash block. To finish, reply without one."
_FENCE = re.compile(r"```(?:bash|sh|shell)[ \t]*\n(.*?)\n?```", re.DOTALL)


class ShellConfig(ChatConfig):
    format: Literal["auto", "tool", "fenced"] = "auto"
    """A native `bash` tool, or fenced blocks in plain text. `auto` is `tool` if the template shows tools."""


class BoundShellConfig(ShellConfig):
    """This adds what the agent needs of its environment's table."""

    limits: SandboxConfig


class ShellSession(ChatSession):
    """This chat session also runs the model's commands."""

    def __init__(self, agent: "ShellAgent", *args: Any) -> None:
        super().__init__(agent, *args)
        self._fenced = agent.fenced
        self._shell = Shell(self.runtime, agent.config.resolved_env, agent.config.limits)

    def system_prompt(self) -> str | None:
        parts = [FENCED_PROMPT if self._fenced else None, self.data.system_prompt]
        return "\n\n".join(part for part in parts if part)

    def own_tools(self) -> list[Tool]:
        return [] if self._fenced else [Tool(BASH, self._bash)]

    async def _bash(self, trace: vf.Trace, arguments: dict[str, Any]) -> str:
        if not isinstance(command := arguments.get("command"), str):
            return "error: bash takes a string called command"
        return await self._shell.run(command)

    async def respond(self, reply: vf.AssistantMessage) -> vf.Messages:
        if self._fenced and not reply.tool_calls and (block := _FENCE.search(reply.content or "")):
            with waiting_for("tool"):
                return [vf.UserMessage(content=await self._shell.run(block[1]))]
        return await super().respond(reply)


class ShellAgent(ChatAgent):
    """This agent gives each rollout a `ShellSession`."""

    EXECUTES_CODE = True
    session_class = ShellSession

    @property
    def fenced(self) -> bool:
        return self.config.format == "fenced"

    def own_tools(self) -> list[vf.Tool]:
        return [] if self.fenced else [BASH]
