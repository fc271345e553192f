"""Pairs two evals by task. Each task is counted as `harness eval` counts it, and every difference is B less A."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from harness.config.changes import changes
from harness.errors import UsageError
from harness.jobs.compare.stored_eval import StoredEval
from harness.rollout.passk import by_task, mean_reward_by_task, paired_interval, pass_by_task
from harness.rollout.tasks import is_default_key
from harness.state import RolloutState, Status
from harness.state.rewards import are_tied, is_scored

REWARD = "reward"
PASS_AT_1 = "pass@1"
_LONGEST_SETTING = 200


@dataclass(frozen=True, eq=False)
class TaskScores:
    """These are one task's rollouts in one eval, and its pass@k and reward by name."""

    samples: list[RolloutState]
    scores: dict[str, float]
    data: dict[str, Any] | None

    @property
    def key(self) -> str:
        return str(self.samples[0].task)


class Pair(NamedTuple):
    """A pair is one task in both evals."""

    a: TaskScores
    b: TaskScores

    def has(self, name: str) -> bool:
        return name in self.a.scores and name in self.b.scores

    def difference(self, name: str) -> float:
        """Rounding decides no task."""
        if not self.has(name) or are_tied([self.a.scores[name], self.b.scores[name]]):
            return 0.0
        return self.b.scores[name] - self.a.scores[name]

    @property
    def gain(self) -> tuple[float, float]:
        """A task is won by its pass@1, and where that ties by its reward."""
        return self.difference(PASS_AT_1), self.difference(REWARD)


@dataclass(frozen=True)
class Difference:
    """This compares one figure, over the tasks that have it on both sides."""

    name: str
    a: float
    b: float
    mean: float
    low: float
    high: float
    won: int
    lost: int
    tied: int

    @property
    def is_noise(self) -> bool:
        return self.low <= 0 <= self.high

    @property
    def verdict(self) -> str:
        return "could be noise" if self.is_noise else "B is better" if self.low > 0 else "B is worse"

    def written(self) -> tuple[str, str, str, str]:
        """Gives both means, the difference and its interval, with more decimals where the interval is narrow."""
        places = max(3, 1 - math.floor(math.log10(self.high - self.low)))
        interval = f"{self.low:+.{places}f} to {self.high:+.{places}f}"
        return f"{self.a:.{places}f}", f"{self.b:.{places}f}", f"{self.mean:+.{places}f}", interval


@dataclass(frozen=True)
class EnvComparison:
    """This compares one environment."""

    name: str
    pairs: list[Pair]
    differences: list[Difference]
    notes: list[str]
    """Each says how the tasks differ, or what else the figures do not show."""
    settings: list[tuple[str, object, object]]
    """Each key that differs has its value in A and in B, or None where it is not set."""

    @property
    def won(self) -> list[Pair]:
        return sorted((pair for pair in self.pairs if pair.gain > (0, 0)), key=lambda pair: pair.gain, reverse=True)

    @property
    def lost(self) -> list[Pair]:
        return sorted((pair for pair in self.pairs if pair.gain < (0, 0)), key=lambda pair: pair.gain)

    @property
    def tied(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.gain == (0, 0)]


class Comparison(NamedTuple):
    """A comparison covers every environment that both evals have."""

    envs: list[EnvComparison]
    notes: list[str]


def compare(a: StoredEval, b: StoredEval) -> Comparison:
    """Refuses evals that have no task in common."""
    names = [(name, name) for name in a.by_env if name in b.by_env]
    if len(a.by_env) == len(b.by_env) == 1:  # The tasks show whether it was only renamed.
        names = list(zip(a.by_env, b.by_env, strict=True))
    envs = [_compare_env(a, b, *each) for each in names]
    if not any(env.pairs for env in envs):
        settings = "".join(f". {written_setting(*each)}" for env in envs for each in _of_tasks(env))
        raise UsageError(
            f"the evals scored no task in common: A has {_contents(a)}, and B has {_contents(b)}{settings}. "
            "Evaluate both on the same tasks; a task whose data changes needs a `key` of its own to stay the same one"
        )
    notes = [
        f"Only {label} has the environment {name}."
        for label, side, paired in (("A", a, dict(names)), ("B", b, dict(names).values()))
        for name in side.by_env
        if name not in paired
    ]
    if a.part.summary.resolve() == b.part.summary.resolve():
        notes.append("A and B are the same eval.")
    return Comparison(envs, notes)


def written_setting(key: str, *values: object) -> str:
    """A long value, such as a list of prompts, is cut."""
    texts = ("not set" if value is None else repr(value) for value in values)
    in_a, in_b = (text if len(text) <= _LONGEST_SETTING else f"{text[:_LONGEST_SETTING]}..." for text in texts)
    return f"{key}: {in_a} in A, {in_b} in B"


def _of_tasks(env: EnvComparison) -> list[tuple[str, object, object]]:
    return [each for each in env.settings if each[0].startswith(("env.taskset", "env.select", "seed"))]


def _contents(side: StoredEval) -> str:
    return ", ".join(f"{len(by_task(samples))} of {name}" for name, samples in side.by_env.items()) or "none"


def _compare_env(a: StoredEval, b: StoredEval, env_a: str, env_b: str) -> EnvComparison:
    tasks_a, tasks_b = _tasks(a, env_a), _tasks(b, env_b)
    matched = _match(tasks_a, tasks_b)
    notes = [
        f"Left out, as only {label} has them: {len(tasks) - len(matched)} of its {len(tasks)} tasks."
        for label, tasks in (("A", tasks_a), ("B", tasks_b))
        if len(tasks) > len(matched)
    ]
    same, data_notes = _with_the_same_data(matched)
    pairs = [pair for pair in same if pair.has(PASS_AT_1) or pair.has(REWARD)]
    notes += data_notes
    settings = a.settings(env_a), b.settings(env_b)
    if settings[0]["env"] and any(not is_default_key(x.key) and None in (x.data, y.data) for x, y in pairs):
        notes.append("A side no longer has its tasks' data, so a task may have changed under its key.")
    if skipped := len(same) - len(pairs):
        notes.append(f"Left out, as a side skipped them: {skipped} of the shared tasks.")
    notes += _notes_on_failures(pairs)
    notes += [*_note_on_resume("A", a, env_a, tasks_a), *_note_on_resume("B", b, env_b, tasks_b)]
    figures = dict.fromkeys(name for pair in pairs for name in pair.a.scores if pair.has(name))
    return EnvComparison(
        env_a if env_a == env_b else f"{env_a} against {env_b}",
        pairs,
        [_difference(name, pairs) for name in sorted(figures, key=lambda name: name == REWARD)],
        notes,
        list(changes(*settings)),
    )


def _tasks(side: StoredEval, env: str) -> list[TaskScores]:
    found = []
    for samples in by_task(side.by_env[env]):
        scores = {name: value for name, [value] in pass_by_task(samples, side.group_size, side.threshold).items()}
        if (reward := mean_reward_by_task(samples)) is not None:
            scores[REWARD] = reward
        found.append(TaskScores(samples, scores, side.task_data.get(samples[0].group_index)))
    return found


def _match(tasks_a: list[TaskScores], tasks_b: list[TaskScores]) -> list[Pair]:
    """Goes by key, and then finds the tasks whose default key changed only because they moved."""

    def by_data(tasks: list[TaskScores], others: list[TaskScores]) -> dict[str, TaskScores]:
        taken = {task.key for task in others}
        left = [task for task in tasks if task.key not in taken and task.data and is_default_key(task.key)]
        texts = [json.dumps(task.data, sort_keys=True) for task in left]
        counts = Counter(texts)
        return {text: task for text, task in zip(texts, left, strict=True) if counts[text] == 1}

    by_key = {task.key: task for task in tasks_b}
    moved_a, moved_b = by_data(tasks_a, tasks_b), by_data(tasks_b, tasks_a)
    by_key |= {task.key: moved_b[text] for text, task in moved_a.items() if text in moved_b}
    return [Pair(task, by_key[task.key]) for task in tasks_a if task.key in by_key]


def _with_the_same_data(pairs: list[Pair]) -> tuple[list[Pair], list[str]]:
    """A task with other data is another task. If all have, as with a new system prompt, that is what is compared."""
    changed = {pair: fields for pair in pairs if (fields := _changed_fields(pair))}
    names = ", ".join(sorted({name for fields in changed.values() for name in fields}))
    if changed and len(changed) == len(pairs):
        return pairs, [f"Every task has the same key but other data ({names}). They are paired by key."]
    if changed:
        return [pair for pair in pairs if pair not in changed], [
            f"Left out, as they have the same key but other data ({names}): {len(changed)} of the shared tasks, "
            f"such as {next(iter(changed)).a.key}."
        ]
    return pairs, []


def _changed_fields(pair: Pair) -> list[str]:
    a, b = pair.a.data, pair.b.data
    if a is None or b is None:
        return []
    # As JSON, in which NaN equals itself.
    return [key for key in a | b if json.dumps(a.get(key), sort_keys=True) != json.dumps(b.get(key), sort_keys=True)]


def _notes_on_failures(pairs: list[Pair]) -> Iterator[str]:
    sides = [[sample.status for pair in pairs for sample in pair[side].samples] for side in (0, 1)]
    if any(Status.FAILED in side for side in sides):
        a, b = (f"{side.count(Status.FAILED)} of {len(side)}" for side in sides)
        yield f"Failed rollouts, which count as misses: {a} in A, and {b} in B."
    if unscored := sum(not pair.has(REWARD) for pair in pairs):
        yield f"Left out of the reward, as a side has none for them: {unscored} of the paired tasks."


def _note_on_resume(label: str, side: StoredEval, env: str, tasks: list[TaskScores]) -> Iterator[str]:
    logged = side.logged.get(f"eval/{env}/{PASS_AT_1}")
    counted = [task.scores[PASS_AT_1] for task in tasks if PASS_AT_1 in task.scores]
    if logged is not None and counted and not math.isclose(logged, fmean(counted), abs_tol=1e-9):
        yield f"{label} logged a pass@1 of {logged:.3f}, under settings that have changed since."


def _difference(name: str, pairs: list[Pair]) -> Difference:
    pairs = [pair for pair in pairs if pair.has(name)]
    differences = [pair.difference(name) for pair in pairs]
    won, lost = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    return Difference(
        name,
        fmean(pair.a.scores[name] for pair in pairs),
        fmean(pair.b.scores[name] for pair in pairs),
        fmean(differences),
        *paired_interval(differences, _reward_span(pairs) if name == REWARD else 1.0),
        won=won,
        lost=lost,
        tied=len(pairs) - won - lost,
    )


def _reward_span(pairs: list[Pair]) -> float:
    """A reward has no known bounds, so those that were seen stand for them."""
    tasks = [task for pair in pairs for task in pair]
    rewards = [sample.reward or 0 for task in tasks for sample in task.samples if is_scored(sample)]
    rewards += [task.scores[REWARD] for task in tasks]
    return abs(rewards[0]) or 1.0 if are_tied(rewards) else max(rewards) - min(rewards)
