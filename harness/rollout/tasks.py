"""Which task comes next. The position is kept by what was settled, not by what was handed out."""

import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from harness.config.schema import Config, EnvConfig
from harness.errors import RunError, UsageError
from harness.seeds import derive_seed


@dataclass(frozen=True)
class Draw:
    env: str | None
    position: int
    """Counts an environment's draws through all epochs."""
    task: Any
    requeued: bool = False

    @property
    def key(self) -> str:
        return str(self.task if self.env is None else self.task.key)


def load_tasks(env: EnvConfig | None, limit: int | None = None) -> Iterable[Any]:
    """An environment's tasks: a list if they end, and otherwise an iterator."""
    if env is None:
        return itertools.count() if limit is None else list(range(limit))
    from harness.adapter.environment import read_tasks

    return read_tasks(env, limit)


def eval_draws(args: Config, envs: list[EnvConfig]) -> list[Draw]:
    draws = []
    sources: list[EnvConfig | None] = [*envs]
    for env in sources or [None]:
        tasks = load_tasks(env, args.eval.n_tasks)
        name = env.name if env else None
        if not isinstance(tasks, list):
            raise UsageError(f"the tasks of {name or 'the rollout function'} never end: set eval.n_tasks")
        draws += [Draw(name, position, task) for position, task in enumerate(tasks)]
    return draws


class _Stream:
    """One environment's tasks, by position. An endless taskset is read forward only."""

    def __init__(self, args: Config, env: EnvConfig | None) -> None:
        self.name = env.name if env else None
        self.weight = env.weight if env else 1.0
        self.tasks = load_tasks(env)
        self.drawn = 0
        self._seed = args.seed if args.shuffle else None
        self._epoch, self._order, self._read = -1, list[int](), 0

    def at(self, position: int) -> Any:
        if not isinstance(self.tasks, list):
            skipped, self._read = position - self._read, position + 1
            for task in itertools.islice(self.tasks, skipped, None):
                return task
            raise RunError(f"the taskset of {self.name} says that it is endless, but ended")
        epoch, offset = divmod(position, len(self.tasks))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(range(len(self.tasks)))
            if self._seed is not None:
                random.Random(derive_seed(self._seed, self.name, epoch)).shuffle(self._order)
        return self.tasks[self._order[offset]]


class TaskSource:
    def __init__(self, args: Config) -> None:
        self._streams = [_Stream(args, env) for env in args.env] or [_Stream(args, None)]
        self._again: deque[Draw] = deque()
        self._unsettled: dict[tuple[str | None, int], Draw] = {}

    def known_tasks(self) -> Iterator[Draw]:
        """Every task of the finite tasksets."""
        for stream in self._streams:
            if isinstance(stream.tasks, list):
                yield from (Draw(stream.name, i, task) for i, task in enumerate(stream.tasks))

    def draw(self) -> Draw:
        if self._again:
            return self._again.popleft()
        # The environment furthest behind its share: the mix is exact, and needs no random state.
        stream = min(self._streams, key=lambda s: (s.drawn + 0.5) / s.weight)
        draw = Draw(stream.name, stream.drawn, stream.at(stream.drawn))
        stream.drawn += 1
        self._unsettled[draw.env, draw.position] = draw
        return draw

    def settle(self, draw: Draw, *, discarded: bool = False) -> None:
        """A task whose rollouts were discarded for being slow is queued once more."""
        if discarded and not draw.requeued:
            again = self._unsettled[draw.env, draw.position] = replace(draw, requeued=True)
            self._again.append(again)
        else:
            del self._unsettled[draw.env, draw.position]

    def state(self) -> dict[str, Any]:
        return {
            "drawn": [[stream.name, stream.drawn] for stream in self._streams],
            "unsettled": [[draw.env, draw.position, draw.requeued] for draw in self._unsettled.values()],
        }

    def restore(self, state: dict[str, Any]) -> None:
        streams = {stream.name: stream for stream in self._streams}
        drawn = dict(state["drawn"])
        if drawn.keys() != streams.keys():
            raise UsageError(f"the checkpoint's environments are {list(drawn)}, not {list(streams)}")
        for name, stream in streams.items():
            stream.drawn = drawn[name]
        for name, position, requeued in state["unsettled"]:
            self._unsettled[name, position] = Draw(name, position, streams[name].at(position), requeued)
        self._again.extend(self._unsettled.values())
