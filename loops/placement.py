"""What the two loops' placements share: our agents, and the checks on boxes."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import verifiers.v1 as vf

from harness.adapter.placement import RuntimeConfig, Seat
from harness.config.rules import changed_keys
from harness.config.schema import Config, EnvConfig
from harness.errors import UsageError, describe
from loops.agents.choose import make_agent
from loops.agents.shell import ShellAgent
from loops.box.runtime import BubblewrapConfig, BubblewrapRuntime, try_box

log = logging.getLogger(__name__)

SETUP_TIMEOUT_S = 300
_SHELL_LIMITS = ("command_timeout_s", "max_output_bytes")
"""The shell agent keeps these on any runtime. Every other key of `sandbox` needs a box."""


class BasePlacement:
    loop_name: ClassVar[str]

    def __init__(self, args: Config, env: EnvConfig) -> None:
        self.args = args
        self.env = env

    def agent(self, seat: str, table: dict[str, Any]) -> vf.Harness:
        return make_agent(table, f"env.{seat}.harness.", self.args, self.env.sandbox)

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
        for seat in seats:
            # An image may bring the agent, and with a network it installs itself.
            if not seat.is_ours and _boxes([seat]) and not (self.env.sandbox.network or self.env.sandbox.images):
                await _try_setup(seat.agent, *_boxes([seat]))


async def _try_setup(agent: vf.Harness, config: BubblewrapConfig) -> None:
    box = BubblewrapRuntime(config)
    try:
        await box.start()
        async with asyncio.timeout(SETUP_TIMEOUT_S):
            await agent.setup(box)
    except Exception as error:
        raise UsageError(
            f"Verifiers' agent {agent.config.id!r} cannot set itself up in a box without a network: mount what it "
            "installs (see docs/loops.md), set env.sandbox.network = 'setup', or use harness.id = 'shell'. "
            f"It said: {describe(error)[-400:]}"
        ) from None
    finally:
        await box.stop()


def _boxes(seats: Sequence[Seat]) -> list[BubblewrapConfig]:
    return [seat.runtime for seat in seats if isinstance(seat.runtime, BubblewrapConfig)]
