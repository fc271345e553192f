"""Curves from `metrics.jsonl`, as coordinates for an SVG."""

import re
from dataclasses import dataclass
from statistics import fmean
from typing import Any

WIDTH, HEIGHT = 300, 110
MAX_POINTS = 400

_CHARTS = {
    "Reward": r"(rollout|eval)/(?!(.*/)?agent/)(.*/)?reward_mean",
    "pass@k": r"rollout/pass@\d+|eval/.*/pass@1",
    "Fates": r"fate/.*",
    "Logprob gap": r"train/logprob_gap",
    "Where the time goes (s)": r"time/(rollout|train|publish|eval)",
    "Failed and truncated": r"rollout/(failed|truncated)_rate",
}


@dataclass
class Series:
    name: str
    points: list[tuple[float, float]]
    last: float


@dataclass
class Chart:
    title: str
    series: list[Series]
    low: float
    high: float


def charts(lines: list[dict[str, Any]]) -> list[Chart]:
    names = list(dict.fromkeys(name for line in lines for name in line))
    last_step = max([1, *(line["step"] for line in lines)])
    found = []
    for title, pattern in _CHARTS.items():
        curves = {
            n: [(line["step"], line[n]) for line in lines if n in line] for n in names if re.fullmatch(pattern, n)
        }
        curves = {n: curve for n, curve in curves.items() if title != "Fates" or any(value for _, value in curve)}
        values = [0.0, *(value for curve in curves.values() for _, value in curve)]
        low, high = min(values), max(values)
        series = [
            Series(
                name,
                [(x / last_step * WIDTH, HEIGHT * (1 - (y - low) / (high - low or 1))) for x, y in _thinned(curve)],
                curve[-1][1],
            )
            for name, curve in curves.items()
        ]
        found.append(Chart(title, series, low, high))
    return found


def _thinned(curve: list[tuple[int, float]]) -> list[tuple[float, float]]:
    size = -(-len(curve) // MAX_POINTS)
    lots = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(x for x, _ in lot), fmean(y for _, y in lot)) for lot in lots]
