"""One agent's run, for agents in this process: a turn as Verifiers' server takes it, without the HTTP."""

import time
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.clients.train import tool_to_wire
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.graph import PendingTurn
from verifiers.v1.session import RolloutSession

from harness.adapter.client import EngineClient, TurnOptions, TurnResult
from harness.adapter.endpoints import RetryingClient
from harness.adapter.rejections import CONTEXT_FULL, Fault, PromptTooLong
from harness.adapter.run_timer import RunTimer
from harness.adapter.toolsets import Tool
from harness.runtime.activity import waiting_for
from harness.runtime.seeds import EpisodeRandomness


def opening_messages(data: vf.TaskData) -> list[dict[str, Any]]:
    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, str):
        return [*system, {"role": "user", "content": data.prompt}]
    return [*system, *map(message_to_wire, data.prompt or ())]


class InProcessAgent(vf.Harness[Any]):
    """This kind of agent runs in our process, and so can use toolsets here through its `AgentRun`.

    For a task with skills, Verifiers builds an agent anew from its config, which must therefore hold all that it needs.
    """

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_SKILLS = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False
    is_built_in = True
    """False if it runs a user's code."""
    takes_toolsets = True

    def own_tools(self) -> list[vf.Tool]:
        """Returns the tools that it offers the model whatever the task is, as far as they are known."""
        return []


class AgentRun:
    """A run is all that one seat says and hears in one episode."""

    def __init__(
        self,
        session: RolloutSession,
        client: EngineClient | RetryingClient,
        timer: RunTimer,
        randomness: EpisodeRandomness | None,
        *,
        is_policy: bool,
    ) -> None:
        self.is_policy = is_policy
        """Whether the run's model plays it, and it is trained."""
        self.is_open = True
        self.may_go_on = False
        """Whether its agent or its environment could ask for another turn after a reply that calls no tool."""
        self.outlives_its_context = False
        """Whether its agent is known to compact."""
        self.timer = timer
        self.session = session
        self.client = client
        self.tools: list[Tool] = []
        """Those of the toolsets that run in this process."""
        self.originals: dict[int, vf.AssistantMessage] = {}
        """The replies, as they were sampled, that reached the agent in another form. They are by their node."""
        self.history: vf.Messages = []
        """The present conversation of an agent that uses `take_turn`."""
        self._randomness = randomness
        self._nodes: list[int] = []

    @property
    def model_s(self) -> float:
        """The time that went on the model's own turns and commands."""
        return max(0.0, self.timer.answered_s - self.client.queued_s)

    def close(self) -> None:
        self.is_open = False
        if isinstance(self.client, EngineClient):
            self.client.session.close()

    def note_reply(self, node: int, answer: TurnResult | None, original: vf.AssistantMessage | None) -> None:
        """A reply has become this node of the trace. `original` is what the environment's hooks were given of it."""
        if answer:
            answer.log()
            original = answer.as_sampled
        received = self.session.trace.nodes[node].message
        if original and original is not received and original != received:
            self.originals[node] = original

    async def take_turn(
        self, new: vf.Messages, tools: list[vf.Tool], *, keep: int | None = None, max_prompt_tokens: int | None = None
    ) -> vf.AssistantMessage | None:
        """Adds `new` to the history, or to its first `keep` messages, and returns the model's reply.

        It returns None if a limit or a stop ends the run. After a `PromptTooLong`, the history is as it was.
        """
        session = self.session
        trace = session.trace
        if session.stopped or await session.refused():
            return None
        prompt = self.history[:keep] + new
        stopped = None
        if session.request_interceptors or session.request_stops:
            request, records, stopped = await session.rewrite_request(vf.Request(messages=prompt, tools=tools or None))
            trace.request_rewrites.extend(records)
            prompt = request.messages
        turn = PendingTurn(trace, prompt, tools, self._nodes[:keep], path_len=0)
        if stopped:
            turn.commit_prompt()
            trace.stop(stopped)
            return None
        if acknowledge := session.on_turn_input:
            session.on_turn_input = None
            acknowledge()
        started = time.time()
        with self.timer.waiting():
            response, answer = await self._ask(turn, max_prompt_tokens)
        original = response.message
        if self._randomness:  # For the tools, or the environment's next move.
            self._randomness.reseed()
        if session.response_interceptors or session.response_stops:
            response, records, stopped = await session.rewrite_response(response)
            trace.response_rewrites.extend(records)
        session.consume_prepared(turn.tail)
        node = self._commit(turn, response.message)
        self.note_reply(node, answer, original)
        trace.calls.append(
            vf.ModelCall(
                node=node,
                model=response.model,
                finish_reason=response.finish_reason,
                usage=response.usage,
                time=vf.TimeSpan(start=started, end=time.time()),
            )
        )
        if stopped := stopped or await session.gate_tool_calls(node):
            trace.stop(stopped)
            return None
        return response.message

    def _commit(self, turn: PendingTurn, reply: vf.AssistantMessage) -> int:
        """We know which nodes a turn goes on from, so it needs none of the hashing and matching of `turn.commit`."""
        trace = turn.trace
        self._nodes = turn.prefix_node_ids
        for message in (*turn.tail, reply):
            parent = self._nodes[-1] if self._nodes else None
            tools = turn.tools if parent is None else []
            trace.nodes.append(vf.MessageNode(parent=parent, tools=tools, message=message, sampled=message is reply))
            self._nodes.append(len(trace.nodes) - 1)
        self.history = [*turn.prompt, reply]
        trace.tools = turn.tools
        return self._nodes[-1]

    async def _ask(self, turn: PendingTurn, max_prompt_tokens: int | None) -> tuple[vf.Response, TurnResult | None]:
        if isinstance(self.client, EngineClient):
            answer = await self.client.reply(turn, TurnOptions(max_prompt_tokens=max_prompt_tokens))
            return answer.response, answer
        # An endpoint's tokens cannot be counted ahead, so this goes by what it reported for the history.
        usage = turn.trace.calls[-1].usage if max_prompt_tokens and turn.tail_start == len(self.history) else None
        if usage and max_prompt_tokens and usage.total_tokens > max_prompt_tokens:
            self.client.rejection = Fault(CONTEXT_FULL, f"the history has {usage.total_tokens} tokens")
            raise PromptTooLong(self.client.rejection.message)
        ctx = self.session.ctx
        dialect = ChatDialect()
        body: dict[str, Any] = {"messages": [message_to_wire(message) for message in turn.prompt]}
        if turn.tools:
            body["tools"] = [tool_to_wire(tool) for tool in turn.tools]
        with waiting_for("endpoint"):
            body = dialect.apply_overrides(body, ctx.model, ctx.sampling)
            return await self.client.get_response(dialect, body, ctx.sampling, session_id=turn.trace.id), None

    async def denial(self, call: vf.ToolCall) -> vf.ToolMessage | None:
        """The result that the environment puts in place of a call that must not run."""
        if not (self.session.request_interceptors or self.session.request_stops):
            return None
        decision = await self.session.decide_tool(call.id, call.name)
        return vf.ToolMessage.model_validate(decision["message"]) if decision["action"] == "deny" else None
