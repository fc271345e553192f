"""Fetches the images that a job's tasks name: all at once for `harness images pull`, or just ahead of the rollouts."""

import asyncio
import contextvars
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress

from harness.adapter.environments import Environments
from harness.adapter.placement import NeededImage, Unplaceable
from harness.aio import cancel
from harness.config.schema import Config
from harness.errors import RunError, UsageError
from harness.jobs.tasks import JobTasks
from harness.redaction import remember_secrets
from harness.rollout.tasks import Draw
from harness.state import Mode


async def pull_images(args: Config) -> None:
    """All are held until the last has come, so that none evicts another."""
    remember_secrets(args.model_dump())
    tasks = JobTasks(args)
    environments = Environments(args)
    wanted: dict[Mode, list[Draw]] = {"train": [], "eval": tasks.held_out() if args.eval.envs else []}
    for taskset in tasks.training() if args.env else ():
        if not isinstance(taskset.tasks, list):
            raise UsageError(f"the tasks of {taskset.env} never end, so its images are unknown: set env.select.limit")
        wanted["train"] += taskset.known()
    images = {
        image.key: image
        for mode, draws in wanted.items()
        for draw in draws
        for image in environments.runner(mode, draw.env).images_of(draw.task)
    }
    failures = []

    async with AsyncExitStack() as held:

        async def pull(key: object) -> None:
            try:
                await held.enter_async_context(images[key].held(refresh=True))
            except Unplaceable as error:
                failures.append(str(error))
                print(error, flush=True)

        await asyncio.gather(*map(pull, images))
    print(f"{len(images) - len(failures)} of {len(images)} images are in the cache")
    if failures:
        raise RunError("some images cannot be had")


class Prefetcher:
    """A failure is left for the rollout that needs the image to report."""

    def __init__(self, environments: Environments) -> None:
        self._environments = environments
        self._fetching: dict[object, asyncio.Task[None]] = {}

    def expect(self, mode: Mode, draws: Iterable[Draw]) -> None:
        async def fetch(image: NeededImage) -> None:
            with suppress(Unplaceable):
                async with image.held(refresh=False):
                    pass
            del self._fetching[image.key]

        for draw in draws:
            for image in self._environments.runner(mode, draw.env).images_of(draw.task):
                if image.key not in self._fetching:
                    self._fetching[image.key] = asyncio.create_task(fetch(image), context=contextvars.Context())

    async def close(self) -> None:
        await cancel(self._fetching.values())
