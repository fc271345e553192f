"""A job's tasks. Every command reads them here, so that all see the same split."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from harness.config.schema import Config, EnvConfig
from harness.errors import UsageError
from harness.rollout.tasks import Draw, Taskset

if TYPE_CHECKING:
    from harness.adapter.tasksets import TaskReader


@dataclass
class JobTasks:
    args: Config

    def training(self) -> list[Taskset]:
        return self._read(self.args.env, None)

    def held_out(self) -> list[Draw]:
        """With no `[[eval.envs]]`, the training environments' tasks."""
        draws = []
        for taskset in self._read(self.args.eval.envs or self.args.env, self.args.eval.n_tasks):
            if not isinstance(taskset.tasks, list):
                raise UsageError(f"the tasks of {taskset.env or 'the rollout function'} never end: set eval.n_tasks")
            draws += taskset.known()
        return draws

    def _read(self, envs: list[EnvConfig], limit: int | None) -> list[Taskset]:
        if not envs:  # A custom rollout function gets 0, 1, 2, ...
            return [Taskset(None, itertools.count() if limit is None else list(range(limit)))]
        return [Taskset(env.name, self._reader.read(env, limit), env.weight) for env in envs]

    @cached_property
    def _reader(self) -> "TaskReader":
        from harness.adapter.tasksets import TaskReader  # Here, as a recipe without environments needs no Verifiers.

        return TaskReader(self.args.seed)
