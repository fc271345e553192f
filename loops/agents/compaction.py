"""Lets the chat and shell agents outlive their context: the model sums up its history, and goes on from the summary."""

import contextlib

import verifiers.v1 as vf

from harness.adapter.agent_run import AgentRun
from harness.adapter.client import EngineClient
from harness.adapter.rejections import COMPACTION_FAILED, PromptTooLong

ASK = (
    "Your context is nearly full, so all that follows the task will now be replaced by your summary of it. Write that "
    "summary: what you were asked since, what you did and found, and what remains. Keep every name, path and value "
    "that you will need. Call no tool."
)
GO_ON = "That summary has replaced your history. Go on with the task."
_ASK_TOKENS = len(ASK) + 64
"""No tokenizer needs more for the request and the template's text around it."""


class Compactor:
    """This takes a run's turns, and has the model write a summary whenever a prompt would leave too little room."""

    def __init__(self, run: AgentRun, max_prompt_tokens: int | None) -> None:
        self._run = run
        run.outlives_its_context = True
        self._trace = run.session.trace
        self._asked_limit = max_prompt_tokens
        self._opening = 0
        """The number of messages before the model's first. They are always kept."""

    async def take_turn(
        self, new: vf.Messages, tools: list[vf.Tool], *, is_from_the_user: bool
    ) -> vf.AssistantMessage | None:
        """`new` is the user's next turn, or else the results of the model's last reply."""
        if not self._run.history:
            self._opening = len(new)
            return await self._run.take_turn(new, tools)
        with contextlib.suppress(PromptTooLong):
            return await self._run.take_turn(new, tools, max_prompt_tokens=self._limit())
        try:
            return await self._compact(new, tools, is_from_the_user)
        except PromptTooLong:
            self._trace.stop(COMPACTION_FAILED)
            return None

    async def _compact(
        self, new: vf.Messages, tools: list[vf.Tool], is_from_the_user: bool
    ) -> vf.AssistantMessage | None:
        run = self._run
        last_reply = run.history[-1]
        ask = vf.UserMessage(content=ASK)
        kept: vf.Messages = new if is_from_the_user else [vf.UserMessage(content=GO_ON)]
        limit = None if is_from_the_user else self._limit()  # What is kept word for word may fill the context.
        try:
            summary = await run.take_turn(
                [ask] if is_from_the_user else [*new, ask], tools, max_prompt_tokens=self._limit(for_a_summary=True)
            )
        except PromptTooLong:  # The last exchange stays out of the summary, and follows it as it is.
            summary = await run.take_turn([ask], tools, keep=len(run.history) - 1)
            # A copy, as the reply itself would lead a later prompt back to the history in which it was sampled.
            kept = [vf.UserMessage(content=GO_ON), last_reply.model_copy(), *new]
            limit = None
        self._trace.root_reply = str(last_reply.content or "")  # If the run ends here, a summary is not its answer.
        if summary is None:
            return None
        if summary.tool_calls or not (summary.content or "").strip() or self._trace.calls[-1].finish_reason == "length":
            self._trace.stop(COMPACTION_FAILED)
            return None
        afresh = [vf.AssistantMessage(content=summary.content), *kept]
        turns = self._trace.num_turns
        reply = await run.take_turn(afresh, tools, keep=self._opening, max_prompt_tokens=limit)
        if self._trace.num_turns > turns:
            self._trace.root_reply = None
        return reply

    def _limit(self, *, for_a_summary: bool = False) -> int | None:
        """A prompt must leave room for its reply and then a summary, or half the room that the opening left."""
        client = self._run.client
        if not isinstance(client, EngineClient):  # An endpoint tells of its context by an error.
            return None if for_a_summary else self._asked_limit
        room = client.context_length - client.token_log.turns[0].start
        reserve = min(2 * client.sampling.max_tokens + _ASK_TOKENS, room // 2)
        if for_a_summary:
            return client.context_length - min(client.sampling.max_tokens, reserve // 2)
        return min(client.context_length - reserve, self._asked_limit or client.context_length)
