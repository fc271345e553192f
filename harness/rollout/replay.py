"""Takes the manager's place, with the batches that an earlier run trained on."""

import asyncio
from pathlib import Path
from typing import Any

from harness.algorithms.batch import rows_of, to_train_batch
from harness.config.schema import Config
from harness.errors import UsageError
from harness.rollout.manager import Rollouts
from harness.rollout.metrics import count_fates
from harness.store import layout


class Replay:
    def __init__(self, args: Config, run: Path) -> None:
        self._run, self._files = run, {part.step: part for part in layout.parts(run) if part.mode == "train"}
        if args.output_dir and args.output_dir.resolve() == run.resolve():
            raise UsageError("a replay needs an output_dir of its own")
        if not self._files:
            raise UsageError(f"{run} holds no training rollouts")
        self.steps = min(args.steps, max(self._files))
        for step in range(1, self.steps + 1):
            if step not in self._files or not self._files[step].tokens.exists():
                raise UsageError(f"step {step} of {run} no longer has its tokens; see keep_token_steps")
        self._metrics = {line["step"]: line for line in layout.read_metrics(run)}
        # The logprobs were taken at that run's temperature, whatever this recipe says.
        sampling = args.sampling.model_copy(update={"temperature": layout.read_config(run)["sampling"]["temperature"]})
        self._args = args.model_copy(update={"sampling": sampling})

    def start(self, step: int, version: int) -> None:
        """Nothing runs ahead."""

    async def collect(self, step: int, version: int) -> Rollouts:
        samples = await asyncio.to_thread(lambda: list(layout.read_part(self._files[step])))
        batch = to_train_batch(self._args, [s for s in samples if s.fate in ("masked", "tied", "trained")])
        measured = {k: v for k, v in self._metrics.get(step, {}).items() if k.startswith("rollout/")}
        return Rollouts(samples=samples, rows=rows_of(batch), metrics=measured | count_fates(samples))

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """The step alone says where a replay is."""

    async def close(self) -> None:
        """Nothing is held open."""
