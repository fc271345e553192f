import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import RolloutState, Status, pass_at_k
from harness.rollout.passk import confidence_interval


def groups(*rewards):
    return [RolloutState(group_index=g, reward=r) for g, group in enumerate(rewards) for r in group]


def test_one_pass_in_four():
    assert pass_at_k(groups([1, 0, 0, 0]), 4) == {"pass@1": 0.25, "pass@2": 0.5, "pass@4": 1.0}


def test_a_short_group_is_left_out():
    assert pass_at_k(groups([1] * 4, [1] * 3), 4) == {"pass@1": 1.0, "pass@2": 1.0, "pass@4": 1.0}
    assert pass_at_k(groups([1] * 3), 4) == pass_at_k([], 4) == {}


def test_a_failure_is_a_miss_whatever_its_reward():
    samples = groups([1, 1, 0, float("inf")])
    samples[1].status = Status.FAILED
    assert pass_at_k(samples, 4)["pass@1"] == 0.25


def test_episodes_count_once_by_their_mean():
    rewards = {0: [0.7, 0.7, 0.7], 1: [1, 0]}
    samples = [RolloutState(group_index=0, episode=e, reward=r) for e in rewards for r in rewards[e]]
    assert pass_at_k(samples, 2, threshold=0.7) == {"pass@1": 0.5, "pass@2": 1.0}


def test_samples_without_a_group_index_go_by_position():
    assert pass_at_k([RolloutState(reward=r) for r in (1, 1, 0, 0, 1)], 2) == {"pass@1": 0.5, "pass@2": 0.5}


@given(st.lists(st.booleans(), min_size=1, max_size=7))
def test_it_is_the_share_of_subsets_with_a_pass(passes):
    found = pass_at_k(groups(list(map(float, passes))), len(passes))
    assert f"pass@{len(passes)}" in found
    for name, value in found.items():
        subsets = list(itertools.combinations(passes, int(name[5:])))
        assert value == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_the_interval_is_wilsons():
    assert confidence_interval([1] * 5 + [0] * 5) == pytest.approx((0.2366, 0.7634), abs=1e-4)
