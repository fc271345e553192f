"""The algorithm: the manager asks it about groups, and each trainer rank asks it for the loss."""

from collections.abc import Iterable, Iterator

import numpy as np

from harness.algorithms.advantages import set_advantages
from harness.algorithms.batch import Row, TrainBatch
from harness.algorithms.losses import LOSSES, TokenLosses, Tokens, kl
from harness.algorithms.streams import ADVANTAGES, TEMPERATURES, Stream
from harness.config.schema import Config
from harness.errors import RunError
from harness.folding import tail
from harness.state import ROUTED_EXPERTS, RolloutState, Status, by_group, episodes


class Algorithm:
    """Policy gradients with each group as its own baseline. It keeps no state, so every process builds its own."""

    def __init__(self, args: Config) -> None:
        self._config = args.trainer
        self._temperature = args.sampling.temperature
        self._loss = LOSSES[args.trainer.loss]
        self._streams = [*self._loss.streams, *([Stream(ROUTED_EXPERTS)] if args.trainer.routing_replay else [])]
        self.needs_reference = args.trainer.kl_coef > 0
        """Whether the loss reads the starting model's logprobs."""

    def admits(self, group: list[RolloutState]) -> bool:
        """Whether enough is left of a group, without its failures, to learn from."""
        return len(episodes(group)) >= 2

    def credit(self, group: list[RolloutState]) -> None:
        set_advantages(group, self._config.advantage)

    def fates(self, samples: list[RolloutState]) -> Iterator[tuple[RolloutState, str]]:
        """Of samples that have their credit. Only a "trained" one adds tokens to the batch."""
        for group in by_group(samples):
            tied = all(sample.advantage == 0 for sample in group)
            for sample in group:
                if sample.remove_sample:
                    yield sample, "masked"
                else:
                    yield sample, "tied" if tied else "trained"

    def convert(self, samples: list[RolloutState], temperature: float | None = None) -> TrainBatch:
        """`temperature` is that of samples which name none, if it was not the run's."""
        groups = {group[0].group_index: group for group in by_group(samples)}
        rows: list[Row] = []
        for sample, fate in self.fates(samples):
            if sample.status in (Status.FAILED, Status.ABORTED):
                raise ValueError(f"sample {sample.index} is {sample.status}, and cannot be trained on")
            if fate == "trained":
                rows += self._rows(groups[sample.group_index], sample, temperature or self._temperature)
        return TrainBatch(samples, rows)

    def _rows(self, group: list[RolloutState], sample: RolloutState, temperature: float) -> Iterator[Row]:
        """One for each branch with a trained token."""
        temperature = sample.metadata.get("sampling_temperature", temperature)
        for branch in sample.branches:
            start, loss_mask, _, _ = tail(branch)
            if 1 not in loss_mask:
                continue
            if start == 0 and loss_mask[0]:
                raise ValueError(f"sample {sample.index} trains its first token: a Branch includes the prompt")
            if sample.advantage is None:
                raise ValueError(f"sample {sample.index} has no advantage")
            if not temperature > 0:
                raise RunError(f"sample {sample.index} has the sampling_temperature {temperature}; it must be above 0")
            streams = {
                ADVANTAGES: np.array(sample.advantage, np.float32),
                TEMPERATURES: np.array(temperature, np.float32),
            }
            if ADVANTAGES in branch.streams:  # Credit token by token.
                streams[ADVANTAGES] = Stream(ADVANTAGES).of(group, sample, branch)
            for stream in self._streams:
                streams[stream.name] = stream.of(group, sample, branch)
            yield Row(branch, streams)

    def loss(self, tokens: Tokens) -> TokenLosses:
        losses = self._loss.compute(tokens, self._config)
        if tokens.reference_logprobs is None:
            return losses
        divergence = kl(tokens.logprobs, tokens.reference_logprobs)
        return TokenLosses(losses.values + self._config.kl_coef * divergence, {**losses.metrics, "kl": divergence})


def to_train_batch(args: Config, samples: Iterable[RolloutState]) -> TrainBatch:
    """The batch that trains on `samples`. Flagged samples and tied groups add no tokens to it."""
    return Algorithm(args).convert(list(samples))
