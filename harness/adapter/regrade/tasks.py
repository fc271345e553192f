"""Finds the task that a stored episode was played on, and the tasks that its environment gave to each seat."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import verifiers.v1 as vf

from harness.adapter.grading_record import Json, class_name, digest
from harness.adapter.regrade.traces import TraceBuilder
from harness.adapter.regrade.unstored import Refusals, is_stand_in_class
from harness.errors import UsageError
from harness.rollout.tasks import Draw
from harness.runtime.redaction import REDACTED
from harness.state import RolloutState
from harness.store.json_text import scrubbed

TaskDataChoice = Literal["stored", "today"] | None
_SEARCHED_IF_ENDLESS = 100_000
"""Format 1 does not say where in its taskset a task stood."""


@dataclass(frozen=True)
class FoundTask:
    """This is the task on which a group is graded again."""

    task: vf.Task
    data: Json
    """As a run folder holds it."""
    changed: tuple[str, ...] = ()
    """The fields in which it differs from the stored one."""
    unknown: tuple[str, ...] | None = None
    """If it was built from the stored data, the fields that this does not tell."""


def _as_stored(task: vf.Task) -> Any:
    return scrubbed(Draw("", 0, task).data)


def _content(data: Json) -> str:
    return digest(json.dumps({name: value for name, value in data.items() if name != "idx"}, sort_keys=True))


def _identity(data: Json) -> str:
    return digest(data.get("id") or data.get("name") or data.get("prompt"))


class TaskFinder:
    """The finder reads today's taskset, only as far as it must: a task may hold more than its data."""

    def __init__(
        self, taskset: vf.Taskset, tasks: Iterable[vf.Task], choice: TaskDataChoice, *, is_shuffled: bool
    ) -> None:
        self._is_endless = taskset.INFINITE and not is_shuffled  # Only what has been bounded can be shuffled.
        self._taskset = taskset
        self._choice = choice
        self._unread = self._reading(tasks)
        self._last_idx = -1
        self._by_key: dict[str, vf.Task] = {}
        self._by_content: dict[str, dict[int | None, vf.Task]] = {}
        self._by_identity: dict[str, dict[int | None, vf.Task]] = {}

    def _reading(self, tasks: Iterable[vf.Task]) -> Iterator[vf.Task]:
        try:
            yield from tasks
        except UsageError as error:
            if self._choice != "stored":
                raise UsageError(f"{error}. To do without today's tasks, add --task-data stored") from None

    def _read_until(self, is_found: Callable[[], object], last_idx: int) -> None:
        while not is_found() and not (self._is_endless and self._last_idx >= last_idx):
            if (task := next(self._unread, None)) is None:
                return
            data = _as_stored(task)
            self._last_idx = max(self._last_idx, task.data.idx or 0)
            self._by_key.setdefault(task.key, task)
            self._by_content.setdefault(_content(data), {})[task.data.idx] = task
            self._by_identity.setdefault(_identity(data), {})[task.data.idx] = task

    def find(self, sample: RolloutState) -> FoundTask:
        stored = sample.task_data
        if not stored:
            return self._find_by_key(sample)
        idx, content = stored.get("idx"), _content(stored)
        self._read_until(lambda: idx in self._by_content.get(content, ()), idx or 0)
        if same := self._by_content.get(content):
            return FoundTask(same.get(idx) or next(iter(same.values())).with_data(idx=idx), stored)
        if self._choice == "stored":
            return self._from_stored_data(sample)
        alike = self._by_identity.get(_identity(stored), {})
        twin = alike.get(idx) or (next(iter(alike.values())) if len(alike) == 1 else None)
        where = f"task {idx} of {sample.env!r} in step {sample.step}"
        if twin is None:
            raise UsageError(
                f"{where} is not among today's tasks: give the recipe and the flags that the run had, "
                "or add --task-data stored to grade it by the data that the run folder holds"
            )
        today = _as_stored(twin := twin.with_data(idx=idx))
        changed = tuple(name for name in stored | today if stored.get(name) != today.get(name))
        if self._choice is None:
            raise UsageError(
                f"{where} has another {' and '.join(changed)} today. If the tasks were mended, add --task-data today; "
                "to grade by the data that the run folder holds, add --task-data stored"
            )
        return FoundTask(twin, today, changed)

    def _find_by_key(self, sample: RolloutState) -> FoundTask:
        """By default a key is a digest of the data, so it shows that a task is the same."""
        self._read_until(lambda: sample.task in self._by_key, _SEARCHED_IF_ENDLESS)
        task = self._by_key.get(str(sample.task))
        if task is None or (task.key != task.hash and self._choice != "today"):
            way_out = "add --task-data today to trust that it is unchanged" if task else "today's tasks lack its key"
            raise UsageError(f"step {sample.step} does not hold the data of the task {sample.task!r}: {way_out}")
        return FoundTask(task, {})

    def _from_stored_data(self, sample: RolloutState) -> FoundTask:
        """A run folder leaves out a field that is None, so one that is absent may also be new."""
        stored = sample.task_data
        kind = self._taskset.task_type()
        fields = kind.data_type().model_fields
        absent = {name: None for name, field in fields.items() if name not in stored and field.is_required()}
        try:
            data = kind.data_type().model_validate_json(json.dumps(stored | absent), by_name=True)
        except ValueError as error:
            raise UsageError(
                f"the stored data of a task of {sample.env!r} does not fit today's class: {error}"
            ) from None
        task = kind(data, self._taskset.config.task)
        read = _as_stored(task)
        unknown = (name for name in fields if read.get(name) != stored.get(name) or REDACTED in str(stored.get(name)))
        return FoundTask(task, stored, unknown=tuple(unknown))


def episode_task(found: FoundTask, records: list[Json], refusals: Refusals) -> vf.Task:
    """Returns a copy, without the attributes that only the episode's play gave it."""
    task = copy.copy(found.task)
    described = [record.get("task", {}) for record in records]
    lost = {name for each in described for name in each.get("set_up", ())}
    if found.unknown is not None:
        task.data = refusals.withhold(task.data.model_copy(), "the task's data", found.unknown)
        lost |= {name for each in described for name in each.get("extra", ())} - vars(task).keys()
    return refusals.withhold(task, "the task", lost)


def seat_task(task: vf.Task, record: Json, builder: TraceBuilder, *, has_changed: bool) -> vf.Task:
    """Returns the task that one run was given. If the episode's `has_changed`, one that was made from it is unknown."""
    described = record.get("task", {})
    if not described.keys() - {"extra", "set_up"}:
        return task
    stored = described.get("data", {})
    if "class" in described:
        kind, data_kind = _find_class(vf.Task, described["class"][0]), _find_class(vf.TaskData, described["class"][1])
        own = kind.__new__(kind)
        own.config = task.config
        own.data = data_kind.model_construct(**dict.fromkeys(data_kind.model_fields))
        builder.refusals.withhold(own.data, "the task's data", data_kind.model_fields)
        stored = {} if has_changed else stored
    else:
        own = copy.copy(task)
        own.data = task.data.model_copy()
    builder.fill(own.data, "the task's data", stored)
    own.scoring_deferred = described.get("deferred", False)
    if described.get("config") == "default":
        own.config = own.config_type()()
    lost = [*described.get("live", ()), *(["config"] if described.get("config") == "own" else [])]
    return builder.refusals.withhold(own, "the task", lost)


def _find_class(base: type, name: str) -> Any:
    """Looks among the classes that are loaded. One whose module has moved goes by its own name."""
    kinds = [kind for kind in _subclasses(base) if not is_stand_in_class(kind)]
    named = [kind for kind in kinds if class_name(kind) == name]
    moved = {kind for kind in kinds if name.endswith(f".{kind.__qualname__}")}
    if not named and len(moved) != 1:
        raise UsageError(f"a seat was given a task of the class {name}, which today's environment does not have")
    return named[-1] if named else moved.pop()


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield from _subclasses(subclass)
