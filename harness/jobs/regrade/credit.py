"""Gives regraded training groups the fates and advantages that their new rewards lead to. No hook runs."""

from harness.algorithms.advantages import LENGTH_PENALTY, note_length_penalties
from harness.algorithms.algorithm import Algorithm
from harness.config.schema import Config
from harness.rollout.metrics import count_fates, measure_training
from harness.state import Metrics, RolloutState, Status, by_group, has_run
from harness.state.compact import clear_masks, restore_masks

_REJECTED = ("stale", "filtered")
UNSEEN = "unseen_by_filter"
"""The cause of a filtered sample that had failed in the run, and so never came before the run's filters."""


def settle_step(args: Config, samples: list[RolloutState], causes: dict[int, str | None]) -> Metrics:
    """The samples still have their stored fates, and `causes` their stored causes by `id`. Returns the figures."""
    for sample in samples:
        if sample.remove_sample:  # It was measured before its masks were cleared.
            restore_masks(sample)
    for group in by_group(samples):
        for sample in filter(lambda each: each.status != Status.ABORTED, group):
            sample.metadata.pop(LENGTH_PENALTY, None)
        if args.trainer.length_penalty.coef:
            note_length_penalties(args, group)
    measured = measure_training(args, samples)
    for group in by_group(samples):
        _settle_group(args, group, causes)
    for sample in samples:
        if sample.remove_sample:
            clear_masks(sample)
    return measured | count_fates(samples)


def _settle_group(args: Config, group: list[RolloutState], causes: dict[int, str | None]) -> None:
    """What the run's filters and its limit on staleness decided stands."""
    algorithm = Algorithm(args)
    is_stale = any(sample.fate == "stale" for sample in group)
    has_filters = bool(args.dynamic_sampling_filter_path or args.rollout_sample_filter_path)
    was_accepted = any(sample.fate in ("trained", "tied", "masked") for sample in group)
    kept = []
    for sample in group:
        sample.advantage = None
        for branch in sample.branches:
            branch.advantages = None
        if not has_run(sample):
            sample.fate = "failed" if sample.status == Status.FAILED else sample.fate
        elif sample.fate in _REJECTED:
            sample.cause = causes[id(sample)] if sample.fate == "filtered" else sample.cause
        elif is_stale:
            sample.fate = "stale"
        elif has_filters and sample.fate == "failed":
            sample.fate, sample.cause = "filtered", UNSEEN
        else:
            kept.append(sample)
    if not algorithm.admits(kept) or (has_filters and not was_accepted):
        for sample in kept:
            sample.fate = "orphaned"
        return
    for sample in kept:
        sample.remove_sample |= args.trainer.mask_truncated and sample.status == Status.TRUNCATED
    kept.sort(key=lambda sample: sample.episode or 0)  # The failed were stored last, and order decides rounding.
    algorithm.credit(kept)
    for sample, fate in algorithm.fates(kept):
        sample.fate = fate
