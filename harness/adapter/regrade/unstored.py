"""Stands in for what a run folder does not hold, so that code which reads it is found out and gets no default."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel

from harness.adapter.grading_record import JUDGE_CALLS

T = TypeVar("T")

_HARNESS = ""
_reader: ContextVar[str | None] = ContextVar("reader", default=None)
"""The name of the grader whose code runs. A thread that was given no context has None."""


class NotStored(Exception):
    """A grader has read what was not stored."""


class Refusals:
    """This notes the graders of one episode that read what was not stored, even if they swallow the error."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        """By the grader's name."""
        self._running: list[str] = []

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        self._running.append(name)
        try:
            with _as_reader(name):
                yield
        finally:
            self._running.remove(name)

    def refuse(self, what: str) -> NoReturn:
        name = _reader.get() or (self._running or ["a grader"])[-1]
        self.reasons.setdefault(name, f"reads {what}, which was not stored")
        raise NotStored(what)

    def stand_in(self, what: str, placeholder: object = None) -> Any:
        return _Unstored(self, what, placeholder)

    def withhold(self, owner: T, path: str, names: Iterable[str]) -> T:
        """Makes these attributes of `owner` unreadable, until they are assigned."""
        held = vars(owner)
        held.update({name: self.stand_in(f"{path}.{name}", held.get(name)) for name in names})
        if any(map(is_unstored, held.values())):
            kind: type = type(owner)
            object.__setattr__(owner, "__class__", _guarded(kind))
        return owner


def as_the_harness() -> AbstractContextManager[None]:
    """Inside `with`, a withheld attribute gives its placeholder, as our own code needs a trace's id and timing."""
    return _as_reader(_HARNESS)


@contextmanager
def _as_reader(name: str) -> Iterator[None]:
    token = _reader.set(name)
    try:
        yield
    finally:
        _reader.reset(token)


class _Unstored:
    """Any use of this object is refused."""

    def __init__(self, *parts: object) -> None:
        self.parts = parts

    def __getattribute__(self, name: str) -> Any:
        return (lambda memo: self) if name == "__deepcopy__" else _refuse(self)


def _refuse(value: object, *_: object) -> Any:
    refusals, what, _placeholder = object.__getattribute__(value, "parts")
    refusals.refuse(what)


_USES = "bool len iter contains getitem setitem call eq lt le gt ge hash str repr format int float index"
for _use in _USES.split():
    setattr(_Unstored, f"__{_use}__", _refuse)


def is_unstored(value: object) -> bool:
    return type(value) is _Unstored


def _read(value: Any) -> Any:
    if not is_unstored(value):
        return value
    return object.__getattribute__(value, "parts")[2] if _reader.get() == _HARNESS else _refuse(value)


def is_stand_in_class(kind: type) -> bool:
    return vars(kind).get("__getattribute__") is _get_attribute


@functools.cache
def _guarded(kind: type) -> type:
    """Returns a subclass whose instances look at each attribute that is read."""
    if is_stand_in_class(kind):
        return kind
    members: dict[str, Any] = {"__getattribute__": _get_attribute, "__module__": kind.__module__}
    if issubclass(kind, BaseModel):
        members["model_config"] = {"defer_build": True}
    return type(kind)(kind.__name__, (kind,), members)


def _get_attribute(owner: object, name: str) -> Any:
    held = object.__getattribute__(owner, "__dict__")
    if name in ("model_dump", "model_dump_json"):
        for value in held.values():
            _read(value)
    # What is held goes before a property, which would be computed from what is missing.
    return _read(held[name] if name in held else object.__getattribute__(owner, name))


class PartlyStored(dict[Any, Any]):
    """This dict lacks some of its values. If it has the key `REST`, it may lack any key."""

    REST = object()

    def __getitem__(self, key: object) -> Any:
        return _read(super().__getitem__(key))

    def __missing__(self, key: object) -> NoReturn:
        _read(super().get(self.REST))
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or bool(_read(super().get(self.REST)))

    def get(self, key: object, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: object, default: Any = None) -> Any:
        if key == JUDGE_CALLS or key not in self:  # Verifiers only adds to that list.
            super().setdefault(key, default)
        return self[key]

    def pop(self, key: object, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)


def _reading_all(name: str) -> Any:
    def method(table: PartlyStored, *args: object) -> Any:
        for value in dict.values(table):
            _read(value)
        return getattr(dict, name)(table, *args)

    return method


for _use in ("__iter__", "__len__", "__eq__", "__repr__", "keys", "values", "items", "copy", "popitem"):
    setattr(PartlyStored, _use, _reading_all(_use))
