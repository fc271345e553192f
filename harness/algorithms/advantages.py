"""Advantage estimators: one agent's rewards within a group, in float64."""

import numpy as np

from harness.state import RolloutState


def dr_grpo(rewards: np.ndarray) -> np.ndarray:
    return rewards - rewards.mean()


def grpo(rewards: np.ndarray) -> np.ndarray:
    return dr_grpo(rewards) / (rewards.std(ddof=1) + 1e-6)


def rloo(rewards: np.ndarray) -> np.ndarray:
    return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)


ESTIMATORS = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}


def set_advantages(group: list[RolloutState], estimator: str) -> None:
    for agent in {sample.agent for sample in group}:
        peers = [sample for sample in group if sample.agent == agent]
        rewards = np.array([sample.reward for sample in peers], dtype=np.float64)
        # The mean of equal floats need not equal them, and GRPO would magnify the difference.
        tied = rewards.min() == rewards.max()
        advantages = np.zeros_like(rewards) if tied else ESTIMATORS[estimator](rewards)
        for sample, advantage in zip(peers, advantages.tolist(), strict=True):
            sample.advantage = advantage
