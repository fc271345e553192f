"""A job's tasks. Every command reads them here, so that all see the same split."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from harness.config.schema import Config, EnvConfig
from harness.errors import UsageError
from harness.rollout.tasks import Draw, Task, Taskset, is_default_key
from harness.runtime.seeds import derive_seed
from harness.state import Mode

if TYPE_CHECKING:
    from harness.adapter.tasksets import TaskReader

log = logging.getLogger(__name__)

SAMPLE_SIZE = 64


def content(task: Task) -> str:
    """What makes two tasks the same one. A task's key may include its position, which says nothing of it."""
    return task.data.model_dump_json(exclude={"idx", "id", "name"})


def _new_reader(seed: int) -> "TaskReader":
    from harness.adapter.tasksets import TaskReader  # Here, as a recipe without environments needs no Verifiers.

    return TaskReader(seed)


def read_in_worker(args: Config, modes: tuple[Mode, ...]) -> Iterator[tuple[Mode, Taskset]]:
    tasks = JobTasks(args)
    if "train" in modes and args.env:
        yield from (("train", taskset) for taskset in tasks.training())
    if "eval" in modes and (args.env or args.eval.envs):
        for env, draws in itertools.groupby(tasks.held_out(), lambda draw: draw.env):
            yield "eval", Taskset(env, [draw.task for draw in draws])


@dataclass
class JobTasks:
    """This reads a job's training and held-out tasks. A recipe without environments has the tasks 0, 1, 2, ..."""

    args: Config
    sample: list[tuple[Mode, Draw]] = field(default_factory=list, init=False)
    """Some of each taskset that was read, for a worker to compare its own with."""

    def training(self) -> list[Taskset]:
        if not self.args.env:
            return [Taskset(None, itertools.count())]
        return [Taskset(env.name, self._training(env), env.weight) for env in self.args.env]

    def held_out(self) -> list[Draw]:
        """With no `[[eval.envs]]`, these are the training environments' tasks."""
        envs = self.args.eval.envs or self.args.env
        if not envs:
            if self.args.eval.n_tasks is None:
                raise UsageError("the tasks of the rollout function never end: set eval.n_tasks")
            return Taskset(None, list(range(self.args.eval.n_tasks))).known()
        return [
            draw for env in envs for draw in Taskset(env.name, self._sampled("eval", env, self._held_out(env))).known()
        ]

    def check_exclusions(self) -> None:
        """A default key covers a task's place and content, so after a change its task would be back in unseen."""
        envs = [env for env in (*self.args.env, *self.args.eval.envs) if env.exclude_file]
        for path in {env.exclude_file for env in envs}:
            from harness.adapter.exclusions import read_exclusions

            unknown = read_exclusions(path)
            for env in envs:
                if unknown and env.exclude_file == path:
                    keys = self._reader.keys(env)
                    unknown = set() if keys is None else unknown - keys
            if stale := sorted(filter(is_default_key, unknown)):
                raise UsageError(
                    f"env.exclude_file: no task has {len(stale)} of the keys in {path}, such as {stale[0]}. If the "
                    "tasks have changed, remove those lines and run `harness check --solutions` again"
                )
            if unknown:
                log.warning("env.exclude_file: the tasks lack %d of those in %s: %s", len(unknown), path, min(unknown))

    @property
    def drew_at_random(self) -> set[str]:
        return self._reader.drew_at_random if self.args.env else set()

    def _training(self, env: EnvConfig) -> list[Task] | Iterator[Task]:
        tasks = self._reader.read(env)
        if isinstance(tasks, list):
            return self._sampled("train", env, tasks)
        return itertools.chain(self._sampled("train", env, list(itertools.islice(tasks, 1))), tasks)

    def _sampled(self, mode: Mode, env: EnvConfig, tasks: list[Task]) -> list[Task]:
        positions = range(0, len(tasks), len(tasks) // SAMPLE_SIZE + 1)
        self.sample += [(mode, Draw(env.name, position, tasks[position])) for position in positions]
        return tasks

    def _held_out(self, env: EnvConfig) -> list[Task]:
        """A taskset that shuffles and then splits needs the draws of training. One that generates needs others."""
        tasks = self._reader.read(env, self.args.eval.n_tasks)
        if not isinstance(tasks, list):
            raise UsageError(f"the tasks of {env.name} never end: set eval.n_tasks")
        if not self.args.eval.envs or env.name not in self._reader.drew_at_random:
            return tasks
        trained = self._trained_with(env, len(tasks))

        def overlap(candidates: list[Task]) -> int:
            return sum(content(task) in trained for task in candidates)

        if not overlap(tasks):
            return tasks
        redrawn = list(_new_reader(derive_seed(self.args.seed, "held out")).read(env, self.args.eval.n_tasks))
        return min(tasks, redrawn, key=overlap)

    def _trained_with(self, held_out: EnvConfig, count: int) -> set[str]:
        """The training tasks from the same taskset; of an endless one, its first `count`."""
        trained = set()
        for env in self.args.env:
            if env.extras["taskset"]["id"] == held_out.extras["taskset"]["id"]:
                tasks = self._reader.read(env)
                trained |= set(map(content, tasks if isinstance(tasks, list) else itertools.islice(tasks, count)))
        return trained

    @cached_property
    def _reader(self) -> "TaskReader":
        return _new_reader(self.args.seed)
