"""Notes what an episode's graders could read and its samples would not hold, as the episode plays.

The record stands in the metadata of the episode's first sample. It has no times or ids, so it is repeatable.
"""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.dialects.chat import parse_message

from harness.adapter.conversations import messages_by_node, tools_of
from harness.adapter.exact_values import MAX_LENGTH, Encoded, encode, encode_field
from harness.runtime.redaction import REDACTED, redact
from harness.runtime.seeds import EpisodeRandomness, derive_seed
from harness.state import RolloutState

GRADING = "grading"
"""A key of `metadata`. Its value is None if the episode's play went wrong, so that no grader could mend it."""
FINALIZE = "finalize"
ENV_FINALIZE = "Env.finalize"
LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens")
MAX_STATE_LENGTH = 16_384
"""Characters in one field. A state is the place for large values that are not to be stored."""
JUDGE_CALLS = "judge_calls"
"""The key of `trace.info` to which Verifiers adds each call of a judge."""
_TRACE_FIELDS = (
    *("root_reply", "stop_condition", "is_timeout", "is_completed"),
    *("request_rewrites", "response_rewrites", "extra_usage"),
)

Json = dict[str, Any]
Notes = dict[str, dict[str, Any]]
"""A trace's `info`, `state`, `rewards` and `metrics`, encoded. In a list of changes, False marks what was removed."""


def seed_grader(episode_seed: int, run: int | None, name: str) -> None:
    """A grader's draws depend on no other grader, so a mended one leaves those of the rest as they were."""
    EpisodeRandomness(derive_seed(episode_seed, run, name)).reseed()


def is_stock(method: object, stock: object) -> bool:
    return getattr(method, "__func__", None) is stock


def digest(messages: object) -> str:
    return hashlib.blake2b(json.dumps(messages, default=str).encode(), digest_size=8).hexdigest()


def scores(result: Any) -> float | dict[str, float]:
    return {name: float(each) for name, each in result.items()} if isinstance(result, Mapping) else float(result)


def notes_of(trace: vf.Trace, earlier: Notes | None = None) -> Notes:
    """A field of the state that could not be stored `earlier` is not tried again, as it may be very large."""
    state: Any = trace.state if isinstance(trace.state, vf.State) else ()
    hopeless = {name for name, value in (earlier or {}).get("state", {}).items() if value is None}
    return {
        "info": {text: encode(value) for key, value in trace.info.items() if (text := encode(key))},
        "state": {name: None if name in hopeless else _state_field(state, name) for name, _ in state},
        "rewards": {name: each and [each.score, each.weight] for name, each in trace.rewards.items()},
        "metrics": {name: 0 if value is False else value for name, value in trace.metrics.items()},
    }


def _state_field(state: vf.State, name: str) -> Encoded:
    """Leaves out the files of a box, and what is named like a secret, such as the key of a tool's service."""
    if name == "artifacts":
        return None if state.artifacts else "{}"
    stored = encode_field(state, name)
    if stored is None or len(str(stored)) > MAX_STATE_LENGTH:
        return None
    if isinstance(stored, str) and not getattr(state, name):
        return stored
    value = json.loads(stored["json"]) if isinstance(stored, dict) else getattr(state, name)
    return None if REDACTED in repr(redact({name: value})) else stored


def changes(before: Notes, after: Notes) -> Notes:
    found = {}
    for part, now in after.items():
        old = before.get(part, {})
        removed = {key: False for key in old if key not in now}
        # As text, a NaN equals itself.
        differing = {key: each for key, each in now.items() if key not in old or repr(old[key]) != repr(each)}
        if changed := removed | differing:
            found[part] = changed
    return found


@dataclass
class _Run:
    """These are the notes on one run, from the moment that its agent has ended."""

    record: Json
    task: vf.Task
    is_sound: bool
    latest: Notes = field(default_factory=dict)
    is_closed: bool = False


class Recorder:
    """The recorder follows one episode through its grading."""

    def __init__(self, task: vf.Task) -> None:
        self._task = task
        self._attributes = _attributes(task)
        self._live: set[str] = set()
        self._runs: dict[str, _Run] = {}
        self._finalized: list[str] | None = None
        """The traces that the environment's `run` left, once it has returned."""

    def note_set_up(self) -> None:
        self._live |= self._changed(self._task)

    def _changed(self, task: vf.Task) -> set[str]:
        """Names the attributes that today's taskset would not give `task`."""
        now = _attributes(task)
        known = self._attributes if type(task) is type(self._task) else {}
        same = {name for name, (value, _) in known.items() if name in now and now[name][0] is value}
        return {name for name in now if name not in same or now[name][1] != known[name][1]}

    @contextmanager
    def closing(self, task: vf.Task, trace: vf.Trace, number: int | None, is_sound: bool) -> Iterator[None]:
        """Holds the task's `finalize` and its scoring, if the run gets that far."""
        run = self._runs[trace.id] = _Run({"number": number}, task, is_sound)
        try:
            yield
        finally:
            run.is_closed = True
            before, run.latest = run.latest, notes_of(trace, run.latest)
            if "played" in run.record:
                _note_side_effects(run.record, changes(before, run.latest))
            else:
                run.record |= {"played": changes({}, run.latest), "trace": _fields(trace, _TRACE_FIELDS)}
                run.record["errors"] = list(map(_error, trace.errors))

    @contextmanager
    def finalizing(self, trace: vf.Trace) -> Iterator[None]:
        run = self._runs[trace.id]
        played = run.latest = notes_of(trace)
        run.record |= {"played": changes({}, played), "trace": _fields(trace, _TRACE_FIELDS), "gave": {}}
        if trace.errors:
            run.record["errors"] = list(map(_error, trace.errors))
        yield
        if not self.has_nothing_to_finalize(trace):
            run.latest = notes_of(trace, played)
            run.record["gave"][FINALIZE] = changes(played, run.latest)

    def awaits_finalize(self, trace: vf.Trace) -> bool:
        return trace.id in self._runs and "played" not in self._runs[trace.id].record

    def has_nothing_to_finalize(self, trace: vf.Trace) -> bool:
        return is_stock(self._runs[trace.id].task.finalize, vf.Task.finalize)

    def note_result(self, trace: vf.Trace, name: str, result: object, kind: str = "gave") -> None:
        """A reward that outlasts a failed one has lost its box meanwhile, so its result does not count."""
        if (run := self._runs.get(trace.id)) and not run.is_closed:
            with suppress(TypeError, ValueError):  # Verifiers fails the run for it.
                run.record.setdefault(kind, {})[name] = scores(result)

    def note_run_returned(self, traces: list[vf.Trace]) -> None:
        self._finalized = [trace.id for trace in traces]
        for trace in traces:
            if (run := self._runs.get(trace.id)) and (later := changes(run.latest, notes_of(trace, run.latest))):
                run.record["later"] = later

    def order_of(self, traces: list[vf.Trace], *, is_lone_run: bool) -> list[vf.Trace] | None:
        """Returns the traces as `Env.finalize` got them, or None if the play went wrong or was cut short."""
        by_id = {trace.id: trace for trace in traces}
        order = list(by_id) if is_lone_run else self._finalized
        is_whole = order and set(order) == by_id.keys() and by_id.keys() <= self._runs.keys()
        is_sound = is_whole and all(self._runs[each].is_sound for each in by_id)
        return [by_id[each] for each in order or ()] if is_sound else None

    def was_graded(self, trace: vf.Trace) -> bool:
        return "gave" in self._runs[trace.id].record

    def record_of(self, trace: vf.Trace, sample: RolloutState | None, originals: list[int]) -> Json:
        """`originals` are the nodes whose reply, as it was sampled, ends a conversation of its own."""
        run = self._runs[trace.id]
        nodes = trace.nodes
        record: Json = run.record | {
            "agent": trace.agent.name,
            "trainable": trace.agent.trainable,
            "limits": {name: limit for name in LIMITS if (limit := getattr(trace.agent.config, name)) is not None},
            "parents": [node.parent for node in nodes],
            "sampled": [number for number, node in enumerate(nodes) if node.sampled],
            "calls": list(map(_call, trace.calls)),
        }
        if sample:
            messages, tools = messages_by_node(sample.conversations, record["parents"], originals)
            record |= {"digest": digest(messages), "reward": sample.reward}
            exact = [_inexact(node, messages[at], tools.get(at, [])) for at, node in enumerate(nodes)]
            has_usual_tools = trace.tools == tools_of(sample.tools)
        else:
            exact = _with_messages(nodes)
            has_usual_tools = not trace.tools
        if not has_usual_tools:
            record["trace"] = record["trace"] | {"tools": encode_field(trace, "tools")}
        rare = {
            "nodes": {str(number): fields for number, fields in enumerate(exact) if fields},
            "originals": originals,
            "task": self._task_record(run.task),
        }
        return record | {name: value for name, value in rare.items() if value}

    def _task_record(self, task: vf.Task) -> Json:
        """Says how a seat's task differs from the episode's."""
        ours = self._task
        found: Json = {"extra": sorted(self._attributes), "set_up": sorted(self._live)}
        if task is not ours:
            is_alike = type(task) is type(ours) and type(task.data) is type(ours.data)
            names = [name for name, value in task.data if not is_alike or value != getattr(ours.data, name, None)]
            has_our_config = task.config is ours.config or (is_alike and task.config == ours.config)
            found |= {
                "class": None if is_alike else [class_name(type(task)), class_name(type(task.data))],
                "data": {name: encode_field(task.data, name) for name in names},
                "live": sorted(self._changed(task)),
                "config": not has_our_config and ("own" if task.config.model_fields_set else "default"),
                "deferred": task.scoring_deferred,
            }
        return {name: value for name, value in found.items() if value}


def _note_side_effects(record: Json, scored: Notes) -> None:
    """Notes what scoring did besides returning scores, for a regrade that keeps a reward and does not call it."""
    if "artifacts" in scored.get("state", ()):  # They are collected between `finalize` and scoring.
        record["played"]["state"]["artifacts"] = None
    results = record["gave"] | record.get("agent_metrics", {})
    returned = {key for name, each in results.items() for key in (each if isinstance(each, dict) else [name])}
    effects = {
        "info": {key: None for key in scored.get("info", ()) if key != repr(JUDGE_CALLS)},
        "state": dict.fromkeys(scored.get("state", ())),
    }
    for part in ("rewards", "metrics"):
        changed = scored.get(part, {}).items()
        effects[part] = {name: each for name, each in changed if name not in returned and each is not None}
    if found := changes({}, effects):
        record["side_effects"] = found


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _attributes(task: vf.Task) -> dict[str, tuple[object, int | None]]:
    """Lists what a task holds besides its data and config, each with its size."""
    return {
        name: (value, len(value) if isinstance(value, list | dict | set) else None)
        for name, value in vars(task).items()
        if name not in ("data", "config", "scoring_deferred")
        and not isinstance(getattr(type(task), name, None), functools.cached_property)
    }


def _fields(model: Any, names: tuple[str, ...]) -> dict[str, Encoded]:
    """Leaves out those that have their default."""
    return {name: encode_field(model, name) for name in names if getattr(model, name) not in (None, False, [])}


def _inexact(node: vf.MessageNode, stored: Json, tools: list[Json]) -> Json:
    """Returns what a node has that its stored message does not tell, as OpenAI's form has "" for no content."""
    found: Json = _fields(node, ("semantic_parents",))
    if node.tools != tools_of(tools):
        found["tools"] = encode_field(node, "tools")
    if (read := parse_message(stored)) != node.message:
        differing = (name for name, value in node.message if value != getattr(read, name))
        found["fields"] = {name: encode_field(node.message, name) for name in differing}
    return found


def _with_messages(nodes: list[vf.MessageNode]) -> list[Json]:
    """A run that is no sample has its messages stored here: the latest, as many as there is room for."""
    found = []
    room = MAX_LENGTH
    for node in reversed(nodes):
        message = encode_field(node, "message") if room > 0 else None
        room -= len(message["json"]) if isinstance(message, dict) else 0
        found.append(_fields(node, ("semantic_parents", "tools")) | {"message": message})
    return found[::-1]


def _call(call: vf.ModelCall) -> list[Any]:
    usage = call.usage and list(dict(call.usage).values())
    while usage and usage[-1] is None:
        usage.pop()
    return [call.node, call.finish_reason, usage, *([_error(call.error)] if call.error else [])]


def _error(error: vf.Error) -> list[Any]:
    return [error.type, error.status_code, encode(error.message)]
