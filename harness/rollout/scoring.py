"""Decides which rewards can be trusted."""

import math

import numpy as np

from harness.redaction import scrub
from harness.rollout.passk import is_scored
from harness.state import Branch, RolloutState, Status, episodes, fail


def _has_finite_logprobs(branch: Branch) -> bool:
    return bool(np.isfinite(branch.logprobs)[np.asarray(branch.loss_mask) == 1].all())


def check_rewards(group: list[RolloutState], reward_key: str | None) -> None:
    """A missing or non-finite reward fails its sample, and a failed sample fails its episode."""
    for sample in group:
        sample.status = Status(sample.status)
        if sample.status in (Status.FAILED, Status.ABORTED):
            sample.cause = sample.cause or "unknown"
            continue
        if reward_key is not None:
            sample.reward = sample.rewards.get(reward_key)
        if sample.reward is None:
            missing = f"no reward {reward_key!r} among {list(sample.rewards)}" if reward_key else "no reward"
            fail(sample, "missing_reward", missing)
        elif not math.isfinite(sample.reward):
            fail(sample, "non_finite_reward", f"the reward is {sample.reward}")
        elif not all(map(_has_finite_logprobs, sample.branches)):
            fail(sample, "non_finite_logprob", "a trained token's logprob is not finite")
        else:
            sample.reward = float(sample.reward)
    for episode in episodes(group):
        if failed := next((sample for sample in episode if sample.status == Status.FAILED), None):
            for sample in filter(is_scored, episode):
                fail(sample, failed.cause or "unknown", failed.error)


def scrub_errors(group: list[RolloutState]) -> None:
    """An endpoint's error may quote its key."""
    for sample in group:
        if sample.error:
            sample.error = scrub(str(sample.error))
