"""Reinforcement learning on agent tasks. Importing this loads neither torch nor Verifiers."""

from harness.adapter.rollout_fn import VerifiersRolloutFn
from harness.config.load import load_config
from harness.rollout.batch import to_train_batch
from harness.rollout.passk import pass_at_k
from harness.rollout.request import RolloutRequest
from harness.run.store import read_rollouts
from harness.state import Branch, RolloutGroup, RolloutState, Status, drop_failed_for_training

__all__ = [
    "Branch",
    "RolloutGroup",
    "RolloutRequest",
    "RolloutState",
    "Status",
    "VerifiersRolloutFn",
    "drop_failed_for_training",
    "load_config",
    "pass_at_k",
    "read_rollouts",
    "to_train_batch",
]
