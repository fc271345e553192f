"""What each page shows. A page's template has the name of its function."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.rollout.scoring import has_finite_logprobs
from harness.state import Metrics, RolloutState, conversations_of
from harness.store import layout, parquet
from harness.view import charts, configs
from harness.view.evals import EnvResult, results_of
from harness.view.index import RolloutTable
from harness.view.query import BadRequest, Query
from harness.view.run import Run
from harness.view.search import SearchResult, search
from harness.view.tokens import Token, pieces_of
from harness.view.transcript import opening_of, prompt_of

PAGE_ROWS = 100
TASK_PAGE_GROUPS = 25
_COMMONEST_ERRORS = 5

Shown = dict[str, Any]


def overview(runs: Sequence[Run], query: Query) -> Shown:
    trained = [run for run in runs if not run.is_eval]
    evaluated = [run for run in runs if run.is_eval and run.last_eval is not None]
    report = evaluation(runs, query) if len(runs) == 1 and evaluated else {}
    return report | {
        "charts": charts.overview_charts(runs if trained else ()),
        "has_curves": any(run.metrics() for run in trained),
        "evals": [(run, report["results"] if report else _first_results(run)) for run in evaluated],
        "differences": configs.differences(runs),
        "settings": configs.settings_of(runs[0]),
    }


def _first_results(run: Run) -> list[EnvResult]:
    return results_of(run, parquet.read_summary(layout.Part(run.path, 0, "eval")))


def evaluation(runs: Sequence[Run], query: Query) -> Shown:
    """Shows the last eval by default, with its hardest tasks first."""
    run = runs[query.run]
    step = (run.last_eval or 0) if query.step is None else query.step
    part = _stored_part(run, step, "eval")
    samples = parquet.read_summary(part)
    results = results_of(run, samples)
    tasks = [task for result in results for task in result.tasks]
    tasks.sort(key=lambda task: math.inf if task.pass_rate is None else task.pass_rate)
    start = max(query.after or 0, 0)
    listed = tasks[start : start + PAGE_ROWS]
    examples = parquet.read_one_of_each(part, samples, {task.samples[0].group_index for task in listed})
    return {
        "step": step,
        "results": results,
        "tasks": listed,
        "openings": {sample.group_index: opening_of(sample) for sample in examples},
        "next_tasks": start + PAGE_ROWS if start + PAGE_ROWS < len(tasks) else None,
        "eval_steps": [each for each, line in run.metrics().items() if "time/eval" in line],
    }


def rollouts(runs: Sequence[Run], query: Query) -> Shown:
    run = runs[query.run]
    table = run.table()
    rows = table.select(query)
    left = table.after(rows, query.after)
    if query.text:
        found = search(run.path, table, left, query.text, PAGE_ROWS)
        listed = list(found.excerpts)
    else:
        found = SearchResult(last_row=left[PAGE_ROWS - 1] if len(left) > PAGE_ROWS else None)
        listed = left[:PAGE_ROWS].tolist()
    return {
        "table": table,
        "total": len(rows),
        "breakdowns": {} if query.text else _breakdowns(table, rows),
        "rows": list(zip(table.listed(listed), map(found.excerpts.get, listed), strict=True)),
        "last": None if found.last_row is None else table.listed([found.last_row])[0],
        "is_unfinished": found.last_row is not None and len(listed) < PAGE_ROWS,
        "lacks_messages": found.lacks_messages,
        "times": _times(run.metrics().get(-1 if query.step is None else query.step, {})),
    }


def _breakdowns(table: RolloutTable, rows: np.ndarray) -> dict[str, dict[str, Any]]:
    """Training and eval are counted apart."""
    kinds = table.count_kinds(rows)

    def counted(mode: str, *names: str) -> list[tuple[dict[str, str | None], int]]:
        counts: Counter[tuple[str, ...]] = Counter()
        for kind, count in kinds.items():
            if kind.mode == mode:
                counts[tuple(getattr(kind, name) for name in names)] += count
        return [
            ({n: v or None for n, v in zip(names, each, strict=True)}, count) for each, count in counts.most_common()
        ]

    return {
        mode: {
            "total": sum(count for kind, count in kinds.items() if kind.mode == mode),
            "outcomes": counted(mode, "status", "cause"),
            "fates": counted(mode, "fate"),
            "envs": counted(mode, "env"),
            "errors": table.commonest_errors(rows, mode, _COMMONEST_ERRORS),
        }
        for mode in ("train", "eval")
        if any(kind.mode == mode for kind in kinds)
    }


def _times(line: Metrics) -> dict[str, float]:
    """Returns the seconds that add up to the step, and then its waits for an eval and a checkpoint."""
    times = {name: line[f"time/{name}"] for name in ("rollout", "train", "publish") if f"time/{name}" in line}
    if "time/step" in line:
        times["storing and other"] = max(0.0, line["time/step"] - sum(times.values()))
    # Runs without `time/wall` had their evals in the foreground.
    waits = {"eval": "time/eval_wait" if "time/wall" in line else "time/eval", "checkpoint": "time/checkpoint"}
    return times | {label: line[name] for label, name in waits.items() if name in line}


def task(runs: Sequence[Run], query: Query) -> Shown:
    run = runs[query.run]
    table = run.table()
    rows = table.select(query)
    if query.task is None or not len(rows):
        raise BadRequest(404, f"{run.name} has no rollout of the task {query.task!r}.")
    left = table.after(rows, query.after)
    starts = 1 + np.flatnonzero(np.diff(table.columns["group_index"][left]))
    end = starts[TASK_PAGE_GROUPS - 1] if len(starts) >= TASK_PAGE_GROUPS else len(left)
    listed = table.listed(left[:end])
    [latest] = table.listed(rows[:1])
    part = layout.Part(run.path, latest.step, latest.kind.mode)
    return {
        "charts": charts.task_charts(table, query),
        "part": part,
        "sample": max(_members(part, latest.group_index), key=lambda sample: bool(sample.messages)),
        "total": len(rows),
        "groups": [list(members) for _, members in itertools.groupby(listed, lambda each: each.group_index)],
        "last": listed[-1] if end < len(left) else None,
    }


def group(runs: Sequence[Run], query: Query) -> Shown:
    if query.step is None or query.mode is None or query.group is None:
        raise BadRequest(400, "A group's address needs its step, mode and group.")
    part = _stored_part(runs[query.run], query.step, query.mode)
    samples = _members(part, query.group)
    return {
        "part": part,
        "samples": samples,
        "shared": _shared_opening([prompt_of(sample) for sample in samples if sample.messages]),
        "reward_names": list(dict.fromkeys(name for sample in samples for name in sample.rewards)),
        "metric_names": list(dict.fromkeys(name for sample in samples for name in sample.metrics)),
    }


def _shared_opening(prompts: list[list[Any]]) -> list[Any]:
    """The messages that all begin with."""
    abreast = zip(*prompts, strict=False)
    return [each[0] for each in itertools.takewhile(lambda each: each.count(each[0]) == len(each), abreast)]


def rollout(runs: Sequence[Run], query: Query) -> Shown:
    """It shows one branch: that of the chosen turn, or the first with a broken logprob, or else the first."""
    shown = group(runs, query)
    sample = next((sample for sample in shown["samples"] if sample.index == query.index), None)
    if sample is None:
        raise BadRequest(404, f"Group {query.group} has no rollout {query.index}.")
    conversations = conversations_of(sample)
    if query.conversation is not None and query.conversation >= len(conversations):
        raise BadRequest(404, f"Rollout {query.index} has no conversation {query.conversation}.")
    shown |= {"sample": sample, "conversations": conversations, "pieces": []}
    if not sample.branches:
        return shown
    number = query.branch
    if query.turn is not None:
        if not 0 < query.turn <= len(sample.turns):
            raise BadRequest(404, f"Rollout {query.index} has no turn {query.turn}.")
        number = sample.turns[query.turn - 1].branch
    if number is None:
        number = next((i for i, branch in enumerate(sample.branches) if not has_finite_logprobs(branch)), 0)
    if number >= len(sample.branches):
        raise BadRequest(404, f"Rollout {query.index} has no branch {number}.")
    pieces = list(pieces_of(runs[query.run].tokenizer(), sample, number))
    return shown | {
        "branch": number,
        "pieces": pieces,
        "broken": [piece for piece in pieces if isinstance(piece, Token) and piece.is_broken],
        "turn_at": {turn.start: at for at, turn in enumerate(sample.turns, 1) if turn.branch == number},
    }


def _stored_part(run: Run, step: int, mode: str) -> layout.Part:
    part = layout.Part(run.path, step, mode)
    if not part.summary.exists():
        raise BadRequest(404, f"{run.name} has no {'eval' if mode == 'eval' else 'training rollouts'} at step {step}.")
    return part


def _members(part: layout.Part, group_index: int) -> list[RolloutState]:
    if samples := list(parquet.read(part, only_group=group_index, with_images=False)):
        return samples
    raise BadRequest(404, f"Step {part.step} has no group {group_index}.")
