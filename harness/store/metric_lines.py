"""Makes the lines of a run's `metrics.jsonl`."""

import math

from harness.state import Metrics


class MetricLines:
    """This makes one run's lines, in order, and remembers the causes that it has counted so far."""

    def __init__(self) -> None:
        self._causes: dict[str, str] = {}  # rollout/cause/grader -> rollout

    def note_causes(self, line: Metrics) -> None:
        self._causes |= {name: name.partition("/cause/")[0] for name in line if "/cause/" in name}

    def make(self, step: int, metrics: Metrics) -> Metrics:
        """It leaves out what JSON cannot hold."""
        line: Metrics = {"step": step} | {name: value for name, value in metrics.items() if math.isfinite(value)}
        # A cause that has stopped gets a 0, or its curve would run on at its last count.
        self.note_causes(line)
        stopped = (name for name, scope in self._causes.items() if name not in line and f"{scope}/failed_rate" in line)
        return line | dict.fromkeys(stopped, 0)
