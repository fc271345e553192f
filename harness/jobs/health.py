"""Warns, by name, of a run that goes on but is getting sick."""

import math
from collections import deque
from collections.abc import Iterator
from statistics import fmean
from typing import Any

WINDOW = 3
TIED_STEPS = 5

# metric -> (how many times its first level, how much above it, what to check)
_RISES = {
    "train/logprob_gap": (3.0, 1e-3, "the engine and the trainer disagree; check weight updates and dtypes"),
    "rollout/failed_rate": (2.0, 0.1, "see the causes in `harness view`"),
    "rollout/truncated_rate": (2.0, 0.2, "replies are outgrowing max_tokens, max_turns or the context"),
}


def gap_limit(*dtypes: str) -> float:
    """Above this, rounding does not explain a logprob gap."""
    return 1e-3 if set(dtypes) == {"float32"} else 5e-2


class Health:
    def __init__(self, gap_limit: float = math.inf) -> None:
        self._gap_limit, self._steps_over = gap_limit, 0
        self._first: dict[str, list[float]] = {name: [] for name in _RISES}
        self._recent: dict[str, deque[float]] = {name: deque(maxlen=WINDOW) for name in _RISES}
        self._warned_at: dict[str, float] = {}
        self._tied = 0

    def warnings(self, metrics: dict[str, Any]) -> Iterator[str]:
        if (gap := metrics.get("train/logprob_gap", 0)) > self._gap_limit:
            self._steps_over += 1
            if self._steps_over % 10 == 1:
                yield f"train/logprob_gap is {gap:.2g}, over {self._gap_limit:g}: wrong tokens, temperature or weights"
        for name, (factor, margin, advice) in _RISES.items():
            if name not in metrics:
                continue
            first, recent = self._first[name], self._recent[name]
            recent.append(metrics[name])
            if len(first) < WINDOW:
                first.append(metrics[name])
                continue
            # After a warning, only a further rise gives another.
            was, now = self._warned_at.get(name, fmean(first)), fmean(recent)
            if now > max(was * factor, was + margin):
                self._warned_at[name] = now
                yield f"{name} has risen from {fmean(first):.3g} to {now:.3g}: {advice}"
        if "fate/trained" in metrics:
            self._tied = self._tied + 1 if metrics["fate/tied"] and not metrics["fate/trained"] else 0
            if self._tied % (10 * TIED_STEPS) == TIED_STEPS:
                yield f"fate/tied: every group has been tied for {self._tied} steps; the tasks are too easy or too hard"
