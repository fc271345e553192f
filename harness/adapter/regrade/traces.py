"""Rebuilds Verifiers' traces from a stored episode and its record, as they were when their grading began."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import verifiers.v1 as vf
from pydantic import BaseModel
from verifiers.v1.dialects.chat import parse_message
from verifiers.v1.state import state_cls
from verifiers.v1.trace import AgentInfo, Reward, TraceTask

from harness.adapter.conversations import messages_by_node, tools_of
from harness.adapter.exact_values import Encoded, decode
from harness.adapter.grading_record import LIMITS, Json, Notes, digest
from harness.adapter.regrade.unstored import PartlyStored, Refusals, is_unstored
from harness.state import RolloutState

Model = TypeVar("Model", bound=BaseModel)

NEVER_STORED_OF_A_CALL = ("model", "sampling", "endpoint", "time", "policy", "acp")


@dataclass
class StoredRun:
    """This is one seat's run of a stored episode, ready to be graded."""

    task: vf.Task
    trace: vf.Trace
    record: Json
    sample: RolloutState | None
    """None for a seat that is not trained."""


class TraceBuilder:
    """The builder makes the traces of one episode. Whatever they lack reports to `refusals` when it is read."""

    def __init__(self, seats: Mapping[str, vf.AgentConfig], refusals: Refusals) -> None:
        self.refusals = refusals
        self._seats = seats

    def from_record(self, record: Json, task: vf.Task, sample: RolloutState | None) -> vf.Trace:
        trace = self.empty_trace(task, record["agent"], record["trainable"], record["limits"])
        trace.nodes = self._nodes(record, sample)
        trace.calls = [self._call(*call) for call in record["calls"]]
        trace.errors = [self._error(*error) for error in record.get("errors", ())]
        trace.tools = tools_of(sample.tools) if sample else []
        self.fill(trace, "trace", record["trace"])
        self.apply(trace, record["played"])
        return trace

    def empty_trace(self, task: vf.Task, agent: str, trainable: bool, limits: Json | None) -> vf.Trace:
        withhold = self.refusals.withhold
        config = self._seats.get(agent, vf.AgentConfig()).model_copy(update=dict.fromkeys(LIMITS) | (limits or {}))
        unknown = [name for name in type(config).model_fields if limits is None or name not in LIMITS]
        info = AgentInfo.model_construct(config=config, runtime=None, name=agent, trainable=trainable)
        described = TraceTask.model_construct(type=type(task).__name__, data=task.data, key=None, hash=None)
        if any(map(is_unstored, vars(task.data).values())):
            withhold(described, "trace.task", ("key", "hash"))
        else:
            described.key, described.hash = task.key, task.hash
        kind = state_cls(type(task))
        state = kind.model_construct(**dict.fromkeys(kind.model_fields))
        for name in kind.__private_attributes__:
            setattr(state, name, self.refusals.stand_in(f"trace.state.{name}"))
        trace: vf.Trace = vf.Trace(task=described, agent=info)
        trace.state = withhold(state, "trace.state", kind.model_fields)
        withhold(config, "trace.agent.config", unknown)
        withhold(info, "trace.agent", ("runtime",))
        return withhold(trace, "trace", ("id", "timing"))

    def fill(self, model: Model, path: str, fields: Mapping[str, Encoded]) -> Model:
        """Sets stored fields, past any validation, and withholds those that cannot be read."""
        for name, stored in fields.items():
            try:
                value = decode(stored, type(model), name)
            except ValueError:
                self.refusals.withhold(model, path, (name,))
                continue
            is_extra = name not in type(model).model_fields and model.model_extra is not None
            (model.model_extra if is_extra else vars(model))[name] = value  # type: ignore[index]
        return model

    def apply(self, trace: vf.Trace, notes: Notes) -> None:
        """Makes the changes that the episode once made to a trace's notes."""
        self.fill(trace.state, "trace.state", {name: each or None for name, each in notes.get("state", {}).items()})
        for key, stored in notes.get("info", {}).items():
            self._set_info(trace, ast.literal_eval(key), stored)
        for name, reward in notes.get("rewards", {}).items():
            _set(trace.rewards, name, reward and Reward(score=reward[0], weight=reward[1]))
        for name, value in notes.get("metrics", {}).items():
            _set(trace.metrics, name, value)

    def _set_info(self, trace: vf.Trace, key: Any, stored: Any) -> None:
        if stored is False:
            dict.pop(trace.info, key, None)
            return
        try:
            trace.info[key] = decode(stored)
        except ValueError:
            trace.info = PartlyStored(dict.items(trace.info))
            trace.info[key] = self.refusals.stand_in(f"trace.info[{key!r}]")

    def node(self, **fields: Any) -> vf.MessageNode:
        return self.refusals.withhold(vf.MessageNode(**fields), "a node", ("timestamp",))

    def _nodes(self, record: Json, sample: RolloutState | None) -> list[vf.MessageNode]:
        parents = record["parents"]
        messages, tools = messages_by_node(sample.conversations if sample else [], parents, record.get("originals", ()))
        is_intact = sample is not None and digest(messages) == record["digest"]
        sampled = set(record["sampled"])
        nodes = []
        for number, parent in enumerate(parents):
            exact = dict(record.get("nodes", {}).get(str(number), {}))
            message = parse_message(messages[number] if is_intact else {})
            self.fill(message, "a message", exact.pop("fields", {}))
            node = self.node(
                parent=parent, message=message, sampled=number in sampled, tools=tools_of(tools.get(number, []))
            )
            if sample and not is_intact:
                vars(node)["message"] = self.refusals.stand_in("a message as it was before a hook changed it")
            nodes.append(self.fill(node, "a node", exact))
        return nodes

    def _call(self, node: int | None, finish_reason: Any, usage: list[Any] | None, error: Any = None) -> vf.ModelCall:
        counted = vf.Usage(**dict(zip(vf.Usage.model_fields, usage, strict=False))) if usage else None
        call = vf.ModelCall(node=node, finish_reason=finish_reason, usage=counted, error=error and self._error(*error))
        return self.refusals.withhold(call, "a call", NEVER_STORED_OF_A_CALL)

    def _error(self, kind: str, status_code: int | None, message: Encoded) -> vf.Error:
        error = self.fill(vf.Error(type=kind, status_code=status_code, message=kind), "an error", {"message": message})
        return self.refusals.withhold(error, "an error", ("traceback",))


def _set(table: dict[str, Any], name: str, value: object) -> None:
    if value is False:
        table.pop(name, None)
    else:
        table[name] = value
