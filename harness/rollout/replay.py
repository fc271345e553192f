"""A batch source with the batches that an earlier run trained on."""

import asyncio
import logging
from pathlib import Path

from harness.algorithms.algorithm import Algorithm
from harness.algorithms.batch import Batch
from harness.config.schema import Config
from harness.errors import UsageError
from harness.rollout.metrics import count_fates
from harness.rollout.source import Position
from harness.store import layout, parquet

log = logging.getLogger(__name__)

_ACCEPTED = ("masked", "tied", "trained")


class Replay:
    def __init__(self, args: Config, run: Path) -> None:
        self._parts = {part.step: part for part in layout.parts(run) if part.mode == "train"}
        if args.output_dir and args.output_dir.resolve() == run.resolve():
            raise UsageError("a replay needs an output_dir of its own")
        if not self._parts:
            raise UsageError(f"{run} holds no training rollouts")
        self.steps = min(args.steps, max(self._parts))
        for step in range(1, self.steps + 1):
            if step not in self._parts or not self._parts[step].tokens.exists():
                raise UsageError(f"step {step} of {run} no longer has its tokens; see keep_token_steps")
        self._algorithm = Algorithm(args)
        self._metrics = {line["step"]: line for line in layout.read_metrics(run)}
        stored = layout.read_config(run)
        if stored.get("sft", {}).get("data"):
            raise UsageError(f"{run} is a run of `harness sft`, whose tokens were not sampled")
        if any(map(stored.get("teacher", {}).get, ("model", "urls"))) and not args.teacher.is_set:
            log.warning("%s was trained with a teacher, and this replay has none", run)
        # The logprobs were taken at that run's temperature, whatever this recipe says.
        self._temperature = stored["sampling"]["temperature"]

    async def start(self, step: int, version: int) -> None:
        """Nothing runs ahead."""

    async def collect(self, step: int, version: int) -> Batch:
        samples = await asyncio.to_thread(lambda: list(parquet.read(self._parts[step])))
        accepted = [sample for sample in samples if sample.fate in _ACCEPTED]
        rows = self._algorithm.convert(accepted, self._temperature).rows
        measured = {name: value for name, value in self._metrics.get(step, {}).items() if name.startswith("rollout/")}
        return Batch(step=step, samples=samples, rows=rows, metrics=measured | count_fates(samples))

    def state(self) -> Position:
        return {}

    def restore(self, state: Position) -> None:
        """The step alone says where a replay is."""
