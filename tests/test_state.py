import numpy as np
import pytest

from harness import Branch, RolloutState, Status, drop_failed_for_training


def test_train_drops_failures_and_eval_keeps_them():
    samples = [RolloutState(status=s) for s in (Status.COMPLETED, Status.FAILED, Status.TRUNCATED)]
    assert drop_failed_for_training(samples, "train") == [samples[0], samples[2]]
    assert drop_failed_for_training(samples, "eval") == samples
    assert drop_failed_for_training([samples[1]] * 3, "train") == []
    with pytest.raises(ValueError, match="training"):
        drop_failed_for_training(samples, "training")


def test_a_branch_takes_any_sequences_and_sums_past_255():
    branch = Branch(range(300), np.ones(300, bool), np.full(300, -0.5), (2,) * 300)
    assert sum(branch.loss_mask) == 300
    assert branch == Branch(list(range(300)), [1] * 300, [-0.5] * 300, [2] * 300)
    assert branch.tokens.itemsize == branch.logprobs.itemsize == 4


@pytest.mark.parametrize("fields", [([1, 2], [0], [0, 0]), ([1], [1], [0], [0, 0]), ([1, 2, 3], [1, 2, 0], [0, 0, 0])])
def test_a_misaligned_branch_is_refused(fields):
    with pytest.raises(ValueError, match="Branch"):
        Branch(*fields)
