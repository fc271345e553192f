"""Reads an environment's tasks, so that one config and one seed give the same tasks in every command and process."""

import copy
import itertools
from collections.abc import Iterable, Iterator

import verifiers.v1 as vf

from harness.adapter import patches  # noqa: F401 (it makes the `harbor` taskset ours)
from harness.adapter.env_config import blaming, resolve
from harness.adapter.exclusions import read_exclusions
from harness.adapter.ignored import check_declarations, refusing_old_timeouts
from harness.config.schema import EnvConfig
from harness.errors import UsageError
from harness.runtime.seeds import TaskRandomness


class TaskReader:
    """Environments with the same finite taskset share one `load()`, so that their `select`s cut the same list."""

    def __init__(self, seed: int) -> None:
        self.drew_at_random: set[str] = set()
        """The environments whose list of tasks came from the global generators."""
        self._seed = seed
        self._finite: list[tuple[vf.TasksetConfig, vf.Taskset, TaskRandomness]] = []

    def read(self, env: EnvConfig, limit: int | None = None) -> list[vf.Task] | Iterator[vf.Task]:
        """A list if the tasks end, and otherwise an iterator."""
        resolved = resolve(env, self._seed)
        with blaming(env), refusing_old_timeouts():
            taskset, randomness = self._open(resolved.config.taskset)
            selected = taskset.select(resolved.selection)
            excluded = read_exclusions(env.exclude_file)
            if limit is None and not selected.bounded:
                endless = _one_at_a_time(env, selected, randomness)
                return self._checked(env, resolved.config, _without(excluded, endless))
            with randomness:
                tasks = list(itertools.islice(_without(excluded, selected), limit))
        if randomness.was_drawn_from:
            self.drew_at_random.add(env.name)
        if not tasks:
            but = " but those in env.exclude_file" if excluded else ""
            raise UsageError(f"environment {env.name!r} has no tasks{but}")
        return list(self._checked(env, resolved.config, tasks))

    def keys(self, env: EnvConfig) -> set[str] | None:
        """Returns the keys of all the taskset's tasks, selected or not, or None if they never end."""
        with blaming(env):
            taskset, randomness = self._open(resolve(env, self._seed).config.taskset)
            with randomness:
                return None if taskset.INFINITE else {task.key for task in taskset}

    def _checked(self, env: EnvConfig, config: vf.EnvConfig, tasks: Iterable[vf.Task]) -> Iterator[vf.Task]:
        """Checks the environment's declarations at the first task of each class."""
        kinds = set()
        for task in tasks:
            if type(task) not in kinds:
                kinds.add(type(task))
                with blaming(env), TaskRandomness(self._seed):
                    check_declarations(config, env.name, type(task))
            yield task

    def _open(self, config: vf.TasksetConfig) -> tuple[vf.Taskset, TaskRandomness]:
        for opened_with, taskset, randomness in self._finite:
            if opened_with == config:
                return taskset, randomness
        randomness = TaskRandomness(self._seed)
        with randomness:
            taskset = vf.load_taskset(config)
            if not taskset.INFINITE:
                # Each copy of a tee starts at its beginning, and it reads no further than one of them does.
                [loaded] = itertools.tee(taskset.load(), 1)
                vars(taskset)["load"] = lambda: copy.copy(loaded)
                self._finite.append((config, taskset, randomness))
        return taskset, randomness


def _without(keys: set[str], tasks: Iterable[vf.Task]) -> Iterable[vf.Task]:
    return (task for task in tasks if task.key not in keys) if keys else tasks


def _one_at_a_time(env: EnvConfig, taskset: Iterable[vf.Task], randomness: TaskRandomness) -> Iterator[vf.Task]:
    with blaming(env), randomness:
        tasks = iter(taskset)
    while True:
        with blaming(env), refusing_old_timeouts(), randomness:
            task = next(tasks, None)
        if task is None:
            return
        yield task
