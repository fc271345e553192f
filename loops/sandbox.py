"""In the sandbox loop each rollout's runtime is a bubblewrap box, in which the model's commands run."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.utils.compile import resolve_runtime_config

from harness.adapter.env_config import blaming
from harness.adapter.episode import Episode
from harness.adapter.harbor.needs import boxes_of
from harness.adapter.loop import AgentLoop, Images, as_group
from harness.adapter.rejections import Fault
from harness.adapter.seats import RuntimeConfig
from harness.state import Mode, RolloutGroup, RolloutState, drop_failed_for_training
from loops.agents.choose import check_sandbox_keys, make_agent
from loops.box import needs
from loops.box.admission import MemoryAdmission
from loops.box.runtime import BubblewrapConfig
from loops.box.sources import source_of
from loops.images.cache import ImageCache
from loops.images.image import ImageError


class SandboxLoop(AgentLoop):
    """This loop plays an environment with a box for each rollout."""

    async def run(self, task: vf.Task, n: int | None = None, mode: Mode = "train") -> RolloutGroup:
        """Plays `n` episodes of `task`. In "train" mode, failed samples are in the group's `dropped`."""
        samples = await self.play_together(map(self._play, await self.new_episodes(task, n, mode)))
        return as_group(samples, drop_failed_for_training(samples, mode), mode)

    async def _play(self, episode: Episode) -> list[RolloutState]:
        """Waits for a place and for memory, which other episodes' ends free, and for images, until their pulls end.

        Then it waits for this episode's end or deadline. Verifiers starts and stops the boxes.
        """
        try:
            async with self.admitted(episode, self._images_and_memory(episode.task) if self._boxed_seats else None):
                return await self.runner.play(episode)
        except ImageError as error:
            return self.runner.fail(episode, Fault("image", str(error)))

    @asynccontextmanager
    async def _images_and_memory(self, task: vf.Task) -> AsyncIterator[None]:
        """A grader's fresh box comes under its rollout's share, or two rollouts could wait for each other."""
        box = self._box_for(task)
        async with AsyncExitStack() as held:
            for hold in self.images_of(task).values():
                await held.enter_async_context(hold())
            needs.check_cpu_limit(box)
            async with self._memory.room_for(len(self._boxed_seats) * box.node_memory_mb, self.env.sandbox.overcommit):
                yield

    def prepare(self) -> None:
        self._memory = MemoryAdmission()
        self._box = self.default_runtime()
        seats = self.runner.seats
        self._boxed_seats = [name for name, seat in seats.items() if isinstance(seat.runtime, BubblewrapConfig)]
        if self.env.loop == "sandbox":  # Otherwise a program chose this loop over the one that the keys were for.
            check_sandbox_keys(self.env, seats.values(), has_boxes=bool(self._boxed_seats))

    def make_agent(self, seat: str, table: dict[str, Any] | None, runtime: RuntimeConfig) -> vf.Harness:
        return make_agent(table or {"id": "shell"}, seat, self.args, self.env.sandbox)

    def default_runtime(self) -> BubblewrapConfig:
        return BubblewrapConfig(options=self.env.sandbox, run_folder=self.args.output_dir)

    async def check_machine(self) -> None:
        sandbox = self.env.sandbox
        if not self._boxed_seats:
            return
        await needs.try_box(self._box)
        for name in self._boxed_seats:
            seat = self.runner.seats[name]
            # An image may bring the agent, and with a network it installs itself.
            if not (seat.is_ours or sandbox.network or sandbox.images):
                await needs.try_agent_setup(seat.agent, self._box)

    def check_task(self, task: vf.Task) -> None:
        super().check_task(task)
        if self._boxed_seats:
            with blaming(self.env):
                for box in self._boxes_for(task):
                    needs.check_task(box, task.data)

    def images_of(self, task: vf.Task) -> Images:
        cache = ImageCache.of(self.env.sandbox)
        sources = filter(None, map(source_of, self._boxes_for(task) if self._boxed_seats else ()))
        return {(each.key, cache.folder): partial(cache.holding, each) for each in sources}

    def _boxes_for(self, task: vf.Task) -> list[BubblewrapConfig]:
        """A Harbor task may have a second one, for its verifier."""
        return [self._box_for(each).model_copy(update={"build_timeout_s": seconds}) for each, seconds in boxes_of(task)]

    def _box_for(self, task: vf.Task) -> BubblewrapConfig:
        resolve: Any = resolve_runtime_config
        return resolve(self._box, task)
