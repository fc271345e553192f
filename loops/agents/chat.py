"""The chat agent: ask the model, run the tools that it calls, and repeat until it calls none.

It is an in-process version of Verifiers' `null` agent, down to the words of its error messages.
"""

from typing import Annotated, Any

import verifiers.v1 as vf
from pydantic import Field, StrictBool
from verifiers.v1.dialects.chat import parse_message

from harness.adapter.agent_run import InProcessAgent
from harness.adapter.episode import run_of
from harness.adapter.toolsets import Tool
from loops.agents.compaction import Compactor
from loops.agents.skills import with_skills
from loops.agents.toolbox import Toolbox

DONE = vf.ProgramResult(exit_code=0, stdout="", stderr="")


class ChatConfig(vf.HarnessConfig):
    compact: StrictBool | Annotated[int, Field(gt=1)] = False
    """Whether the model sums up its history when the context fills. A number also sets the most tokens of a prompt."""


class ChatSession(vf.HarnessSession):
    """A session plays one rollout. An environment that plays the user calls `_run` again for each of its turns."""

    data: vf.TaskData

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._agent_run = run_of(self.trace)
        self._toolbox = Toolbox(self.trace, self.harness.config)
        self._has_begun = False
        compact = self.harness.config.compact
        self._compactor = Compactor(self._agent_run, None if compact is True else compact) if compact else None

    def system_prompt(self) -> str | None:
        return self.data.system_prompt

    def own_tools(self) -> list[Tool]:
        return []

    async def respond(self, reply: vf.AssistantMessage) -> vf.Messages:
        """What the model is told next. Nothing ends the agent's turn."""
        return [await self._answer(call) for call in reply.tool_calls or ()]

    async def _run(self, messages: vf.Messages | None) -> vf.ProgramResult:
        """Waits in turn for the model's reply and for its tools, until a reply calls none or a limit is met."""
        prompt = self.data.prompt if messages is None else messages
        new: vf.Messages = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else list(prompt or ())
        if not self._has_begun:
            self._has_begun = True
            self.data = await with_skills(self.harness, self.runtime, self.data)
            await self._toolbox.fill(self.own_tools(), self.mcp_urls)
            if system := self.system_prompt():
                new.insert(0, vf.SystemMessage(content=system))
        specs = self._toolbox.specs()
        is_from_the_user = True
        while new:
            if self._compactor:
                reply = await self._compactor.take_turn(new, specs, is_from_the_user=is_from_the_user)
            else:
                reply = await self._agent_run.take_turn(new, specs)
            new = await self.respond(reply) if reply else []
            is_from_the_user = False
        return DONE

    async def _answer(self, call: vf.ToolCall) -> vf.Message:
        if denial := await self._agent_run.denial(call):
            return denial
        content = await self._toolbox.call(call.name, call.arguments)
        return parse_message({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": content})

    async def close(self) -> None:
        await super().close()
        await self._toolbox.aclose()


class ChatAgent(InProcessAgent):
    """This agent gives each rollout a `ChatSession`."""

    session_class = ChatSession

    async def session(self, *args: Any, **kwargs: Any) -> vf.HarnessSession:
        return self.session_class(self, *args)

    async def launch(self, *args: Any, **kwargs: Any) -> vf.ProgramResult:
        raise NotImplementedError("it runs through session()")
