"""What the two loops' placements share: our agents, and the checks on boxes."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import verifiers.v1 as vf

from harness.adapter.placement import RuntimeConfig, Seat
from harness.config.rules import changed_keys
from harness.config.schema import Config, EnvConfig
from harness.errors import UsageError
from loops.agents.choose import make_agent
from loops.agents.shell import ShellAgent
from loops.box.runtime import BubblewrapConfig, try_box

log = logging.getLogger(__name__)

_SHELL_LIMITS = ("command_timeout_s", "max_output_bytes")
"""The shell agent keeps these on any runtime. Every other key of `sandbox` needs a box."""


class BasePlacement:
    loop_name: ClassVar[str]
    default_agent: ClassVar[str]

    def __init__(self, args: Config, env: EnvConfig) -> None:
        self.args = args
        self.env = env

    def agent(self, seat: str, table: dict[str, Any] | None) -> vf.Harness:
        return make_agent(table or {"id": self.default_agent}, f"env.{seat}.harness.", self.args, self.env.sandbox)

    def check_seats(self, seats: Sequence[Seat]) -> None:
        if self.env.loop != self.loop_name:  # A program chose this loop over the one that the limits were for.
            return
        has_shell = any(isinstance(seat.agent, ShellAgent) for seat in seats)
        for key in changed_keys(self.env.sandbox):
            if key in _SHELL_LIMITS and has_shell:
                continue
            if not _boxes(seats):
                raise UsageError(
                    f"env.sandbox.{key} would be ignored, as no seat of {self.env.name!r} has a box: use "
                    "loop = 'sandbox' with no other runtime, or remove it and set limits in the seat's runtime"
                )
            if key in _SHELL_LIMITS:
                log.warning("env.sandbox.%s is for the shell agent's commands, and %r has none", key, self.env.name)

    def check_runtime(self, runtime: RuntimeConfig) -> None:
        if isinstance(runtime, BubblewrapConfig):
            runtime.root()

    async def try_out(self, seats: Sequence[Seat]) -> None:
        for box in _boxes(seats)[:1]:
            for image in (None, *self.env.sandbox.images):
                await try_box(box.model_copy(update={"image": image}))


def _boxes(seats: Sequence[Seat]) -> list[BubblewrapConfig]:
    return [seat.runtime for seat in seats if isinstance(seat.runtime, BubblewrapConfig)]
