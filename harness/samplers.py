"""Built-in classes for `task_sampler_path`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.config.schema import Config
from harness.filters import reward_varies
from harness.rollout.passk import is_scored
from harness.seeds import derive_seed
from harness.state import RolloutState, episodes, is_skipped

__all__ = ["ByDifficulty"]

_EPOCHS_AWAY = (4, 16, 64)
"""About so long passes before a task's next turn, after one, two or more groups in a row that taught nothing."""


@dataclass
class _Calendar:
    """Of one environment. Each array is [tasks]."""

    due: np.ndarray
    """When a task's next turn is, in epochs. The fraction is its place within that epoch."""
    idle_groups: np.ndarray
    now: float = 0.0


class ByDifficulty:
    """Goes through the tasks in shuffled epochs, which a solved or hopeless task sits out for longer and longer.

    So every task is played once before any is played twice, and none is given up: the model changes.
    """

    def __init__(self, args: Config) -> None:
        self._args = args
        self._calendars: dict[str, _Calendar] = {}

    def pick(self, env: str, tasks: list[Any]) -> int:
        calendar = self._calendars.get(env)
        if calendar is None or len(calendar.due) != len(tasks):
            order = np.arange(len(tasks))
            if self._args.shuffle:
                np.random.default_rng(derive_seed(self._args.seed, env)).shuffle(order)
            calendar = self._calendars[env] = _Calendar(order / len(tasks), np.zeros(len(tasks), int))
        index = int(calendar.due.argmin())
        calendar.now = float(calendar.due[index])
        place = self._uniform(env, index) if self._args.shuffle else index / len(tasks)
        calendar.due[index] = calendar.now // 1 + 1 + place
        return index

    def observe(self, env: str, index: int, group: list[RolloutState]) -> None:
        scored = [sample for sample in group if is_scored(sample)]
        calendar = self._calendars.get(env)
        if calendar is None or (len(episodes(scored)) < 2 and not all(map(is_skipped, group))):
            return  # Failures say nothing of how hard a task is.
        is_solved = all((sample.reward or 0) >= self._args.pass_threshold for sample in scored)
        if reward_varies(self._args, scored) and not is_solved:
            calendar.idle_groups[index] = 0
            return
        calendar.idle_groups[index] += 1
        epochs = _EPOCHS_AWAY[min(calendar.idle_groups[index], len(_EPOCHS_AWAY)) - 1]
        # Spread out, or they would all come back in one epoch, and starve its steps.
        calendar.due[index] = calendar.now + epochs * (0.5 + self._uniform(env, index))

    def _uniform(self, env: str, index: int) -> float:
        return derive_seed(self._args.seed, env, index, self._calendars[env].now) / 2**53

    def state(self) -> dict[str, Any]:
        return {env: [each.due.tolist(), each.idle_groups.tolist(), each.now] for env, each in self._calendars.items()}

    def restore(self, state: dict[str, Any]) -> None:
        self._calendars = {
            env: _Calendar(np.array(due), np.array(idle), now) for env, (due, idle, now) in state.items()
        }
