"""Pulls or builds the images of a job's tasks: all for `harness images pull`, or just ahead of the rollouts."""

import asyncio
import contextvars
import logging
from collections.abc import Hashable, Iterable
from contextlib import AsyncExitStack, suppress

import verifiers.v1 as vf

from harness.adapter.loop import Images
from harness.adapter.rollout_fn import Loops, VerifiersRolloutFn
from harness.config.schema import Config
from harness.errors import RunError, UsageError
from harness.jobs.tasks import JobTasks
from harness.rollout.tasks import Draw
from harness.runtime.aio import cancel
from harness.runtime.redaction import remember_secrets
from harness.state import Mode

log = logging.getLogger(__name__)

IMAGES_AT_ONCE = 64
"""The cache has its own, lower limits on pulls and builds."""


async def pull_images(args: Config) -> None:
    """All are held until the last has come, so that none evicts another."""
    remember_secrets(args.model_dump())
    tasks = JobTasks(args)
    loops = VerifiersRolloutFn(args).loops
    wanted: dict[Mode, list[Draw]] = {"train": [], "eval": tasks.held_out() if args.eval.envs else []}
    for taskset in tasks.training() if args.env else ():
        if not isinstance(taskset.tasks, list):
            raise UsageError(f"the tasks of {taskset.env} never end, so its images are unknown: set env.select.limit")
        wanted["train"] += taskset.known()
    images: Images = {}
    for mode, draws in wanted.items():
        for draw in draws:
            images |= loops[mode][draw.env].images_of(draw.task)
    failures = []
    waiting = enumerate(images.values(), 1)

    async with AsyncExitStack() as held:

        async def pull() -> None:
            for number, hold in waiting:
                try:
                    await held.enter_async_context(hold(refresh=True))
                except vf.SandboxError as error:
                    failures.append(str(error))
                    print(error, flush=True)
                if number % IMAGES_AT_ONCE == 0:
                    log.info("at image %d of %d", number, len(images))

        await asyncio.gather(*(pull() for _ in range(IMAGES_AT_ONCE)))
    print(f"{len(images) - len(failures)} of {len(images)} images are in the cache")
    if failures:
        raise RunError("some images cannot be had")


class Prefetcher:
    """The prefetcher pulls images ahead of their rollouts. A failure is left for the rollout to report."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._fetching: dict[Hashable, asyncio.Task[None]] = {}

    def expect(self, mode: Mode, draws: Iterable[Draw]) -> None:
        async def fetch(key: Hashable, images: Images) -> None:
            with suppress(vf.SandboxError):
                async with images[key]():
                    pass
            del self._fetching[key]

        for draw in draws:
            images = self._loops[mode][draw.env].images_of(draw.task)
            for key in images:
                if key not in self._fetching:
                    self._fetching[key] = asyncio.create_task(fetch(key, images), context=contextvars.Context())

    async def close(self) -> None:
        await cancel(self._fetching.values())
