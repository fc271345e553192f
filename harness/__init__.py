"""Reinforcement learning on agent tasks. Importing this loads neither torch nor Verifiers."""

from harness.adapter.rollout_fn import VerifiersRolloutFn
from harness.algorithms.algorithm import to_train_batch
from harness.config.load import load_config
from harness.errors import ModelMistake
from harness.jobs.api import evaluate, evaluate_async, open_job, train, train_async
from harness.rollout.passk import pass_at_k
from harness.rollout.request import RolloutRequest
from harness.state import Branch, RolloutGroup, RolloutState, Status, drop_failed_for_training
from harness.state.conversations import Conversation
from harness.store.reading import read_rollouts

__all__ = [
    "Branch",
    "Conversation",
    "ModelMistake",
    "RolloutGroup",
    "RolloutRequest",
    "RolloutState",
    "Status",
    "VerifiersRolloutFn",
    "drop_failed_for_training",
    "evaluate",
    "evaluate_async",
    "load_config",
    "open_job",
    "pass_at_k",
    "read_rollouts",
    "to_train_batch",
    "train",
    "train_async",
]
