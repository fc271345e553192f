"""The seam between the adapter and `loops`: all that the adapter asks of a loop, which it finds by entry point."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, ClassVar, Protocol, Self

import verifiers.v1 as vf
from pydantic import BaseModel

from harness.config.schema import Config, EnvConfig
from harness.engines.protocol import Engine, Sampling
from harness.errors import UsageError
from harness.state import Mode, RolloutGroup, RolloutState

RuntimeConfig = BaseModel
"""One of Verifiers' runtime configs, or a loop's own. They have no closer base class."""


@dataclass(frozen=True, kw_only=True)
class Seat:
    """One role of an environment, and who plays it where."""

    agent: vf.Harness
    is_ours: bool
    """Whether the loop made `agent`, and not Verifiers."""
    lacks_the_default_shell: bool
    """Whether nobody named an agent, so that Verifiers would give it a shell, and we give it none."""
    runtime: RuntimeConfig
    plays_the_model: bool
    """False if it has an endpoint of its own."""
    sampling: dict[Mode, Sampling]


class Unplaceable(Exception):
    """An episode cannot start, as its image cannot be had."""


class NeededImage(Protocol):
    @property
    def key(self) -> Hashable:
        """The same for all who need it."""

    def held(self, *, refresh: bool) -> AbstractAsyncContextManager[None]:
        """Fetches it if need be. With `refresh`, a tag is looked up again. Raises `Unplaceable`."""


class Placement(Protocol):
    """Where and how one environment's agents act."""

    def __init__(self, args: Config, env: EnvConfig) -> None: ...

    def agent(self, seat: str, table: dict[str, Any]) -> vf.Harness:
        """One of our agents, from the seat's `harness` table."""

    def default_agent(self, runtime: RuntimeConfig) -> str:
        """The id of the agent for a seat that names none."""

    def runtime(self) -> RuntimeConfig:
        """The runtime of a seat that names none."""

    def check_seats(self, seats: Sequence[Seat]) -> None:
        """Refuse a setting that none of these seats would honour."""

    def check_task(self, seats: Sequence[Seat], task: vf.Task) -> None:
        """Refuse a task whose runtime could not start."""

    def images_of(self, seats: Sequence[Seat], task: vf.Task) -> Sequence[NeededImage]:
        """Those that the loop itself must fetch."""

    def admitting(self, seats: Sequence[Seat], task: vf.Task) -> AbstractAsyncContextManager[object]:
        """Around an episode, and outside its deadline: waits until it can start. Raises `Unplaceable`."""

    async def try_out(self, seats: Sequence[Seat]) -> None:
        """Before the first rollout, so that what this machine lacks is one error and not one per rollout."""

    def keep(self, samples: list[RolloutState], mode: Mode) -> list[RolloutState]:
        """Which of a group's samples go on. The others are still counted and stored."""


class Loop(Protocol):
    """What an entry point of `harness.loops` names: the library's way to play one environment."""

    placement: ClassVar[type[Placement]]

    def __init__(self, args: Config, env: str | EnvConfig | None = None, *, engine: Engine | None = None) -> None: ...

    def tasks(self, limit: int | None = None) -> list[vf.Task]: ...

    async def run(self, task: vf.Task, n: int | None = None, mode: Mode = "train") -> RolloutGroup: ...

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exception: object) -> None: ...


def find_loop(name: str) -> type[Loop]:
    installed = entry_points(group="harness.loops")
    if name not in installed.names:
        raise UsageError(f"env.loop is one of {sorted(installed.names)}, not {name!r}")
    return installed[name].load()
