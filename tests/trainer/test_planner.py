"""Rows are divided among the ranks by their FLOPs, and a rank is sent no others."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import RolloutState, to_train_batch
from harness.adapter.token_log import TokenLog
from harness.engines.protocol import Generation
from harness.state import ROUTED_EXPERTS
from harness.trainer.degrees import Degrees
from harness.trainer.flops import FlopCounter
from harness.trainer.planner import Planner
from tests.helpers.support import config
from tests.helpers.trainer import row

ARGS = config(trainer={"routing_replay": True})


def rewriting(rng, turns, size):
    """Each turn is a branch, as its history lacks the first half of every earlier reply."""
    log = TokenLog()
    history, routes = [1, 2, 3], np.ones((3, 4, 2), np.uint8)
    for _ in range(turns):
        reply = rng.integers(0, 200, 2 * size).tolist()
        routed = rng.integers(1, 9, (2 * size, 4, 2), np.uint8)
        streams = {ROUTED_EXPERTS: np.concatenate([routes, routed])}
        log.record(history, Generation(reply, [-1.0] * len(reply), [0] * len(reply), streams=streams))
        history, routes = [*history, *reply[size:]], np.concatenate([routes, routed[size:]])
    return RolloutState(branches=log.branches, reward=1.0, advantage=1.0, group_index=0)


def rows_of(turns, size, seed=0):
    rng = np.random.default_rng(seed)
    return to_train_batch(ARGS, [rewriting(rng, count, size) for count in turns]).rows


def contents(row):
    branch = row.branch
    fields = (branch.tokens, branch.loss_mask, branch.logprobs, branch.versions, row.streams[ROUTED_EXPERTS])
    return row.sequence, *(np.asarray(each).tobytes() for each in fields)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 5), st.integers(4, 80), st.integers(1, 4))
def test_each_row_arrives_once_and_unchanged(turns, size, budget, ranks):
    shares = pickle.loads(pickle.dumps(Planner(budget, Degrees(ranks)).shares(rows_of(turns, size))))
    assert len(shares) == ranks and len(set(map(len, shares))) == 1
    arrived = [contents(row) for share in shares for one in share if not one.is_filler for row in one.rows]
    assert sorted(arrived) == sorted(map(contents, rows_of(turns, size)))


def test_a_pass_travels_without_the_rest_of_its_sample():
    rows = rows_of([20], 200)
    first = min((one for [one] in Planner(1, Degrees(len(rows))).shares(rows)), key=lambda one: one.flops)
    assert len(first.rows) == 1 and len(pickle.dumps(first)) < len(pickle.dumps(rows)) / 10


def test_passes_are_made_even_where_that_costs_nothing():
    [passes] = Planner(100).shares([row([1] * 10 + [number] * 30) for number in range(2, 6)])
    assert [len(one.rows) for one in passes] == [2, 2]  # Three would fit in the first.


def test_passes_of_equal_tokens_are_paired_by_their_flops():
    long = [row([number] * 64) for number in range(2)]
    short = [row([number] * 8) for number in range(10, 28)]
    flops = FlopCounter(per_pair=1, full_layers=1)
    first, second = Planner(64, Degrees(2), flops=flops).shares([long[0], *short, long[1]])
    assert [len(share[0].rows) for share in (first, second)] == [1, 1] and first[0].flops > 3 * first[1].flops


@pytest.mark.parametrize(("start", "end", "window"), [(0, 9, 4), (3, 9, 4), (5, 9, 20)])
def test_attention_is_counted_pair_by_pair(start, end, window):
    counter = FlopCounter(per_token=0, per_pair=1, full_layers=2, sliding_layers=3, window=window)
    assert counter.of(start, end, 0) == sum(2 * (at + 1) + 3 * min(at + 1, window) for at in range(start, end))
