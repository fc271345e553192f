"""A batch source with the batches that an earlier run trained on."""

import asyncio
from pathlib import Path
from typing import Any

from harness.algorithms.advantages import LENGTH_PENALTY, note_length_penalties
from harness.algorithms.algorithm import Algorithm
from harness.algorithms.batch import Batch
from harness.config.schema import Config, LengthPenaltyConfig
from harness.errors import UsageError
from harness.rollout.metrics import count_fates, measure_training
from harness.rollout.replay_settings import check_same_credit, keeps_advantages, stored_settings
from harness.rollout.source import Position
from harness.state import Metrics, RolloutState, Status, by_group, has_run
from harness.state.compact import clear_masks, restore_masks
from harness.store import layout, parquet
from harness.store.lineage import lineage_of

_ACCEPTED = ("masked", "tied", "trained")


def accepted_of(samples: list[RolloutState]) -> list[RolloutState]:
    """Picks those of a stored step that reached the trainer. One without a baseline is orphaned in such a group."""
    groups = {sample.group_index for sample in samples if sample.fate in _ACCEPTED}
    return [
        each for each in samples if each.fate in _ACCEPTED or (each.fate == "orphaned" and each.group_index in groups)
    ]


class Replay:
    """A replay gives stored groups the credit that its own settings ask for. `args` are from `settings_of_replay`."""

    def __init__(self, args: Config, run: Path) -> None:
        history = lineage_of(run)
        self._parts = {part.step: part for part in history.parts() if part.mode == "train"}
        if args.output_dir and args.output_dir.resolve() == run.resolve():
            raise UsageError("a replay needs an output_dir of its own")
        self.steps = min(args.steps, max(self._parts))
        for step in range(1, self.steps + 1):
            if step not in self._parts or not self._parts[step].tokens.exists():
                raise UsageError(f"step {step} of {run} no longer has its tokens; see keep_token_steps")
        self._args = args
        self._algorithm = Algorithm(args)
        self._metrics = history.metrics(layout.read_metrics)
        self._settings: dict[int, dict[str, Any]] = {}
        """Each step has its own, as a resume or a fork may have changed them."""
        by_file: dict[Path, dict[str, Any]] = {}
        for step in range(1, self.steps + 1):
            folder = self._parts[step].run
            if (file := layout.config_file(folder, step)) not in by_file:
                by_file[file] = stored_settings(folder, step)
                check_same_credit(args, by_file[file], run, step)
            self._settings[step] = by_file[file]

    async def start(self, step: int, version: int) -> None:
        """Nothing runs ahead."""

    async def collect(self, step: int, version: int) -> Batch:
        return await asyncio.to_thread(self._collect, step)

    def _collect(self, step: int) -> Batch:
        samples = list(parquet.read(self._parts[step]))
        measured = {name: value for name, value in self._metrics.get(step, {}).items() if name.startswith("rollout/")}
        stored = self._settings[step]
        if (temperature := stored["sampling"]["temperature"]) != self._args.sampling.temperature:
            for sample in samples:
                sample.metadata.setdefault("sampling_temperature", temperature)
        if self._args.trainer.length_penalty != LengthPenaltyConfig(**stored["trainer"]["length_penalty"]):
            measured = {name: value for name, value in measured.items() if not name.endswith(f"/{LENGTH_PENALTY}")}
            measured |= self._note_length_penalties(list(filter(has_run, samples)))
        accepted = accepted_of(samples)
        if not keeps_advantages(self._args):
            for sample in accepted:
                if self._args.trainer.mask_truncated and sample.status == Status.TRUNCATED:
                    sample.remove_sample = True
                    clear_masks(sample)
            for group in by_group(accepted):
                self._algorithm.credit(group)
        for sample, fate in self._algorithm.fates(accepted):
            sample.fate = fate
        rows = self._algorithm.convert(accepted).rows
        return Batch(step=step, samples=samples, rows=rows, metrics=measured | count_fates(samples))

    def _note_length_penalties(self, samples: list[RolloutState]) -> Metrics:
        for sample in samples:
            sample.metadata.pop(LENGTH_PENALTY, None)
        if not (samples and self._args.trainer.length_penalty.coef):
            return {}
        masked = [sample for sample in samples if sample.fate == "masked"]
        for sample in masked:
            if sample.branches and not sample.turns:
                raise UsageError(
                    "a replay cannot honour another trainer.length_penalty: the run's flagged samples lack turns"
                )
            restore_masks(sample)
        for group in by_group(samples):
            note_length_penalties(self._args, group)
        for sample in masked:
            clear_masks(sample)
        measured = measure_training(self._args, samples)
        return {name: value for name, value in measured.items() if name.endswith(f"/{LENGTH_PENALTY}")}

    def state(self) -> Position:
        return {}

    def restore(self, state: Position) -> None:
        """The step alone says where a replay is."""
