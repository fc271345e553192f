"""What the two loops' placements share: our agents, and the checks on boxes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import verifiers.v1 as vf
from verifiers.v1.utils.compile import resolve_runtime_config

from harness.adapter.placement import Seat, Unplaceable
from harness.config.rules import changed_keys
from harness.config.schema import Config, EnvConfig, SandboxConfig
from harness.errors import UsageError, describe
from loops.agents.choose import make_agent
from loops.agents.shell import ShellAgent
from loops.box import needs
from loops.box.admission import Admission
from loops.box.runtime import BubblewrapConfig, BubblewrapRuntime
from loops.images.cache import ImageCache, ImageError
from loops.images.references import Reference

log = logging.getLogger(__name__)

SETUP_TIMEOUT_S = 300
_SHELL_LIMITS = ("command_timeout_s", "max_output_bytes")
"""The shell agent keeps these on any runtime. Every other key of `sandbox` needs a box."""


@dataclass(frozen=True)
class _BoxImage:
    reference: Reference
    options: SandboxConfig

    @property
    def key(self) -> tuple[str, Path]:
        return self.reference.source, self.options.image_cache

    @asynccontextmanager
    async def held(self, *, refresh: bool) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(ImageCache.of(self.options).holding(self.reference, refresh=refresh))
            except ImageError as error:
                raise Unplaceable(str(error)) from None
            yield


class BasePlacement:
    loop_name: ClassVar[str]

    def __init__(self, args: Config, env: EnvConfig) -> None:
        self.args = args
        self.env = env
        self._admission = Admission()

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

    def check_task(self, seats: Sequence[Seat], task: vf.Task) -> None:
        for box in _boxes_for(seats, task):
            needs.check_task(box, task.data)

    def images_of(self, seats: Sequence[Seat], task: vf.Task) -> list[_BoxImage]:
        return _images_of(_boxes_for(seats, task), task)

    def admitting(self, seats: Sequence[Seat], task: vf.Task) -> AbstractAsyncContextManager[object]:
        boxes = _boxes_for(seats, task)
        return self._admitting(boxes, task) if boxes else nullcontext()

    @asynccontextmanager
    async def _admitting(self, boxes: list[BubblewrapConfig], task: vf.Task) -> AsyncIterator[None]:
        """A grader's fresh box comes under its rollout's share, or two rollouts could wait for each other."""
        async with AsyncExitStack() as held:
            for image in _images_of(boxes, task):
                await held.enter_async_context(image.held(refresh=False))
            needs.check_cpu_limit(boxes[0])
            memory_mb = sum(box.node_memory_mb for box in boxes)
            await held.enter_async_context(self._admission.room_for(memory_mb, self.env.sandbox.overcommit))
            yield

    async def try_out(self, seats: Sequence[Seat]) -> None:
        sandbox = self.env.sandbox
        for box in _boxes(seats)[:1]:
            named = [box.model_copy(update={"image": name}) for name in sandbox.images]
            # A run may never need some of the images, so none is pulled for this but the default one.
            for each in (box, *(each for each in named if isinstance(each.root(), Path))):
                await needs.try_box(each)
        for seat in seats:
            # An image may bring the agent, and with a network it installs itself.
            if not seat.is_ours and _boxes([seat]) and not (sandbox.network or sandbox.images):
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
            "If the tasks' images bring it, name one of them in env.sandbox.image. "
            f"It said: {describe(error)[-400:]}"
        ) from None
    finally:
        await box.stop()


def _boxes(seats: Sequence[Seat]) -> list[BubblewrapConfig]:
    return [seat.runtime for seat in seats if isinstance(seat.runtime, BubblewrapConfig)]


def _boxes_for(seats: Sequence[Seat], task: vf.Task) -> list[BubblewrapConfig]:
    resolve: Any = resolve_runtime_config
    return [resolve(box, task) for box in _boxes(seats)]


def _images_of(boxes: list[BubblewrapConfig], task: vf.Task) -> list[_BoxImage]:
    if boxes and (graders := getattr(task.data, "verifier_image", None)):  # A Harbor task may have one.
        boxes = [*boxes, boxes[0].model_copy(update={"image": graders})]
    return [_BoxImage(root, box.options) for box in boxes if isinstance(root := box.root(), Reference)]
