"""What each page shows. A page's template has the name of its function."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.rollout.scoring import has_finite_logprobs
from harness.state import Metrics, conversations_of
from harness.view import charts, configs
from harness.view.evals import results_of
from harness.view.index import RolloutTable
from harness.view.query import BadRequest, Query
from harness.view.run import Run, is_given, tokenizer_of
from harness.view.search import SearchResult, search
from harness.view.stored import members_of, merit, openings_of
from harness.view.tokens import Reply, pieces_of
from harness.view.transcript import prompt_of

PAGE_ROWS = 100
TASK_PAGE_GROUPS = 25
_ERROR_KINDS = 50

Shown = dict[str, Any]


def overview(runs: Sequence[Run], query: Query) -> Shown:
    trained = [run for run in runs if not run.is_eval]
    evaluated = [run for run in runs if run.is_eval and run.eval_steps]
    report = evaluation(runs, query) if len(runs) == 1 and evaluated else {}
    return report | {
        "charts": charts.overview_charts(runs if trained else ()),
        "has_curves": any(run.metrics() for run in trained),
        "evals": [(run, report.get("results") or results_of(run.eval_at(0))) for run in evaluated],
        "differences": configs.differences_of([run.path for run in runs]),
        "settings": configs.settings_of(runs[0].path),
    }


def evaluation(runs: Sequence[Run], query: Query) -> Shown:
    """Shows the last eval by default, with its hardest tasks first."""
    run = runs[query.run]
    step = max(run.eval_steps, default=0) if query.step is None else query.step
    stored = run.eval_at(step)
    results = results_of(stored)
    tasks = [task for result in results for task in result.tasks]
    tasks.sort(key=lambda task: math.inf if task.pass_rate is None else task.pass_rate)
    start = max(query.after or 0, 0)
    listed = tasks[start : start + PAGE_ROWS]
    return {
        "step": step,
        "part": stored.part,
        "results": results,
        "tasks": listed,
        "openings": openings_of(stored, {task.samples[0].group_index for task in listed}),
        "next_tasks": start + PAGE_ROWS if start + PAGE_ROWS < len(tasks) else None,
    }


def rollouts(runs: Sequence[Run], query: Query) -> Shown:
    run = runs[query.run]
    table = run.table()
    rows = table.select(query)
    left = table.after(rows, query.after)
    if query.text:
        found = search(table, left, query.text, PAGE_ROWS)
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
            "errors": table.count_errors(rows, mode, _ERROR_KINDS),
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
    part = table.parts[latest.step, latest.kind.mode]
    return {
        "charts": charts.task_charts(run, table, query),
        "part": part,
        "sample": max(members_of(part, latest.group_index), key=lambda sample: bool(sample.messages)),
        "total": len(rows),
        "groups": [list(members) for _, members in itertools.groupby(listed, lambda each: each.group_index)],
        "last": listed[-1] if end < len(left) else None,
    }


def group(runs: Sequence[Run], query: Query) -> Shown:
    if query.step is None or query.mode is None or query.group is None:
        raise BadRequest(400, "A group's address needs its step, mode and group.")
    part = runs[query.run].part(query.step, query.mode)
    samples = members_of(part, query.group)
    return {
        "part": part,
        "samples": samples,
        "ranked": sorted(samples, key=merit),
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
    part = shown["part"]
    pieces = list(pieces_of(tokenizer_of(part.run), sample, number, is_given=is_given(part)))
    return shown | {
        "branch": number,
        "pieces": pieces,
        "broken": [token for piece in pieces if isinstance(piece, Reply) for token in piece.tokens if token.is_broken],
        "turn_at": {turn.start: at for at, turn in enumerate(sample.turns, 1) if turn.branch == number},
    }
