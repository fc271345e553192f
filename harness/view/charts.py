"""Which curves go on which chart, and where a click on each leads. `static/charts.js` draws them, every point."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import orjson
from markupsafe import Markup

from harness.state import Status
from harness.view.index import RolloutTable, steps_of
from harness.view.query import Query, link
from harness.view.run import Run

_HEADLINES = {
    "Reward": r"(rollout|eval)/reward_mean",
    "pass@k": r"rollout/pass@\d+|eval/pass@1",
    "Fates of training rollouts": r"fate/.*",
    "Training: failed and truncated": r"rollout/(failed|truncated)_rate",
    "Training: rollouts by cause": r"rollout/cause/.*",
    "Named rewards": r"rollout/reward/.*",
    "Eval: failed and truncated": r"eval/(failed|truncated)_rate",
    "Eval: rollouts by cause": r"eval/cause/.*",
    "Where the time goes (s)": r"time/(step|rollout|train|publish|eval_wait|checkpoint)",
    "Idle shares and cache hits": r"(train|engine)/idle_share|engine/cache_hit_rate",
    "An episode's time (s)": r"rollout/time/.*",
    "Logprob gap": r"train/logprob_(gap|drift)",
    "Loss": r"train/loss",
    "Gradient norm": r"train/grad_norm",
}
"""By names less their environment."""
_COMPARED = r"(rollout|eval)/(reward_mean|pass@1|failed_rate|truncated_rate)|train/(logprob_gap|loss)|time/step"
"""The headlines of several runs, each on a chart of its own."""


@dataclass(frozen=True)
class Curve:
    steps: list[int]
    values: list[float]
    link: str
    """To its rollouts, once the step is added."""


@dataclass(frozen=True)
class Series:
    label: str
    curve: int
    style: int


@dataclass(frozen=True)
class Chart:
    section: str
    title: str
    series: list[Series]


@dataclass(frozen=True)
class _Metric:
    run: Run
    name: str
    env: str | None
    plain_name: str
    """Less its environment."""
    curve: Curve

    @property
    def is_headline(self) -> bool:
        """Training's figures by environment would crowd the totals, and so would fates that never came."""
        is_empty_fate = self.name.startswith("fate/") and not any(self.curve.values)
        return not is_empty_fate and (self.env is None or self.name.startswith("eval/"))


def _metrics_of(run: Run) -> Iterator[_Metric]:
    points: dict[str, dict[int, float]] = {}
    for step, line in sorted(run.metrics().items()):
        for name, value in line.items():
            points.setdefault(name, {})[step] = value
    points.pop("step", None)
    envs = sorted(run.table().choices("env"), key=len, reverse=True)
    for name, by_step in sorted(points.items(), key=lambda item: item[0].startswith("eval/")):
        if "/cause/" in name:  # It is logged only once it has come.
            measured = points.get(name.partition("/cause/")[0] + "/failed_rate", {})
            by_step = dict(sorted((dict.fromkeys(measured, 0.0) | by_step).items()))
        scope, _, rest = name.partition("/")
        env = next((env for env in envs if rest.startswith(f"{env}/") and f"{scope}/{env}/failed_rate" in points), None)
        plain_name = f"{scope}/{rest.removeprefix(f'{env}/')}" if env else name
        target = link("rollouts", run=run.number, env=env, **_filters(plain_name))
        yield _Metric(run, name, env, plain_name, Curve(list(by_step), list(by_step.values()), target))


def _filters(name: str) -> dict[str, str]:
    """Selects the rollouts behind a metric."""
    mode = {"mode": "eval" if name.startswith("eval/") or name == "time/eval" else "train"}
    match name.split("/", 2):
        case ["fate", fate]:
            return mode | {"fate": fate}
        case [_, "cause", cause]:
            return mode | {"cause": cause}
        case [_, "failed_rate" | "truncated_rate" as rate]:
            return mode | {"status": rate.removesuffix("_rate")}
        case [_, "agent", rest]:
            return mode | {"agent": rest.rpartition("/")[0]}
    return mode


def overview_charts(runs: Sequence[Run]) -> Markup:
    return _overview_charts(tuple(runs), tuple(run.stamp() for run in runs))


@functools.lru_cache(maxsize=1)
def _overview_charts(runs: tuple[Run, ...], stamps: tuple[str, ...]) -> Markup:
    metrics = [metric for run in runs for metric in _metrics_of(run)]
    headlines = [(number, metric) for number, metric in enumerate(metrics) if metric.is_headline]
    by_name: dict[str, list[Series]] = {}
    for number, metric in enumerate(metrics):
        label = metric.run.name if len(runs) > 1 else metric.name
        by_name.setdefault(metric.name, []).append(Series(label, number, metric.run.number))
    charts = []
    if len(runs) > 1:
        compared = {metric.name for _, metric in headlines if re.fullmatch(_COMPARED, metric.plain_name)}
        in_order = sorted(compared, key=lambda name: (not re.search("reward|pass@", name), name))
        charts += [Chart("headlines", name, by_name[name]) for name in in_order]
    else:
        for title, pattern in _HEADLINES.items():
            chosen = [(metric.name, number) for number, metric in headlines if re.fullmatch(pattern, metric.plain_name)]
            if chosen:
                charts.append(Chart("headlines", title, [Series(*each, style) for style, each in enumerate(chosen)]))
    charts += [Chart("metrics", name, series) for name, series in sorted(by_name.items())]
    return _as_json(charts, [metric.curve for metric in metrics], runs)


def task_charts(run: Run, table: RolloutTable, query: Query) -> Markup:
    """Shows the mean reward of one task's rollouts at each step that played it."""
    curves: list[Curve] = []
    series = []
    has_run = [kind.status in (Status.COMPLETED, Status.TRUNCATED) for kind in table.kinds]
    for style, (mode, label) in enumerate({"train": "training", "eval": "eval"}.items()):
        rows = table.select(query.model_copy(update={"mode": mode}))
        rows = rows[np.take(has_run, table.columns["kind"][rows]) & np.isfinite(table.columns["reward"][rows])]
        steps, position = np.unique(steps_of(table.columns["key"][rows]), return_inverse=True)
        if len(steps):
            means = np.bincount(position, table.columns["reward"][rows]) / np.bincount(position)
            series.append(Series(label, len(curves), style))
            curves.append(Curve(steps.tolist(), means.tolist(), query.link("rollouts", mode=mode)))
    return _as_json([Chart("headlines", "Mean reward of the scored rollouts", series)] if series else [], curves, [run])


def _as_json(charts: list[Chart], curves: list[Curve], runs: Sequence[Run]) -> Markup:
    """For a script element, which only `<` could end."""
    lineages = [run.lineage() for run in runs]
    forks = sorted({parent.step for each in lineages for parent in (*each.ancestors, each.lost) if parent})
    data: dict[str, Any] = {"charts": list(map(asdict, charts)), "curves": curves, "forks": forks}
    return Markup(orjson.dumps(data).decode().replace("<", "\\u003c"))
