"""Samples, as the trainer takes them."""

from collections.abc import Iterable
from dataclasses import dataclass

from harness.config.schema import Config
from harness.errors import RunError
from harness.state import Branch, RolloutState, Status, by_group


@dataclass(frozen=True)
class Row:
    branch: Branch
    advantage: float
    temperature: float


class TrainBatch:
    """Opaque to users, but for `samples`."""

    def __init__(self, samples: list[RolloutState], rows: list[Row]) -> None:
        self.samples = samples
        self._rows = rows


def rows_of(batch: TrainBatch) -> list[Row]:
    return batch._rows


def fates_in_batch(samples: list[RolloutState]) -> list[tuple[RolloutState, str]]:
    return [
        (sample, "masked" if sample.remove_sample else "trained" if informative else "tied")
        for group in by_group(samples)
        for informative in [any(sample.advantage != 0 for sample in group)]
        for sample in group
    ]


def to_train_batch(args: Config, samples: Iterable[RolloutState]) -> TrainBatch:
    """The batch that trains on `samples`. Flagged samples and tied groups add no tokens to it."""
    samples, rows = list(samples), []
    for sample, fate in fates_in_batch(samples):
        if sample.status in (Status.FAILED, Status.ABORTED):
            raise ValueError(f"sample {sample.index} is {sample.status}, and cannot be trained on")
        for branch in sample.branches if fate == "trained" else ():
            if 1 not in branch.loss_mask:
                continue
            if branch.loss_mask[0]:
                raise ValueError(f"sample {sample.index} trains its first token: a Branch includes the prompt")
            if sample.advantage is None:
                raise ValueError(f"sample {sample.index} has no advantage")
            temperature = sample.metadata.get("sampling_temperature", args.sampling.temperature)
            if not temperature > 0:
                raise RunError(f"sample {sample.index} has the sampling_temperature {temperature}; it must be above 0")
            rows.append(Row(branch, sample.advantage, temperature))
    return TrainBatch(samples, rows)
