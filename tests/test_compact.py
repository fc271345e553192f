"""A history that is rewritten at every turn costs as much as its distinct tokens, and reads as if it were whole."""

import asyncio
import copy
import dataclasses
import gc
import itertools
import pickle
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import Branch, read_rollouts
from harness.adapter.token_log import TokenLog
from harness.engines.protocol import Generation
from harness.rollout.hooks import Hooks
from harness.rollout.manager import RolloutManager
from harness.state.compact import compact_all, fill, trained_count
from harness.state.prefixes import PrefixTree, shared_length
from harness.store import layout
from harness.testing import ScriptedPolicy
from harness.trainer.packing import pack
from harness.workers.caller import RolloutCaller
from tests.helpers.passes import plan
from tests.helpers.store import with_streams, write
from tests.helpers.support import config, probe, task_source

sequences = st.lists(st.lists(st.sampled_from([0, 1, 256]), max_size=8), min_size=1, max_size=10)


@given(sequences)
def test_a_tree_holds_each_prefix_once_and_walks_neighbours_together(lists):
    tree = PrefixTree()
    arrays = [np.array(each, np.int32) for each in lists]
    compact = [tree.add(each) for each in arrays]
    assert [np.asarray(each).tolist() for each in compact] == lists
    distinct = len({tuple(each[: i + 1]) for each in lists for i in range(len(each))})
    assert sum(len(own) for _, _, own in tree.pieces) == 4 * distinct
    order = list(tree.depth_first())
    assert sorted(order) == list(range(len(lists)))
    shared = sum(shared_length(arrays[a], arrays[b]) for a, b in itertools.pairwise(order))
    assert sum(map(len, lists)) - shared == distinct


@given(st.lists(with_streams(), max_size=4))
def test_a_folded_branch_is_the_branch_that_it_was(branches):
    compact = copy.deepcopy(branches)
    compact_all(compact)
    for copier in (copy.copy, copy.deepcopy, lambda branch: pickle.loads(pickle.dumps(branch))):
        assert list(map(copier, compact)) == branches
    assert list(map(trained_count, compact)) == [sum(branch.loss_mask) for branch in branches]
    assert list(map(repr, compact)) == list(map(repr, branches))
    assert list(map(dataclasses.asdict, compact)) == list(map(dataclasses.asdict, branches))


def test_what_a_hook_changes_in_a_folded_branch_holds_and_reaches_no_other():
    def made():
        return [Branch([1, 2, 3, i], [0, 0, 1, 1], [0, 0, -1, -2]) for i in range(3)]

    compact, plain = made(), made()
    compact_all(compact)
    for branches in (compact, plain):
        branches[0].tokens[0] = 9
        branches[0].loss_mask[1] = 1
        fill(branches[1], "versions", 7)
    assert compact == plain and trained_count(compact[0]) == 3 and list(compact[1].versions) == [7] * 4
    assert compact[1].advantages is None and not hasattr(compact[1], "rewards")


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.booleans()), max_size=8))
def test_a_log_that_returns_to_folded_branches_trains_each_token_once_after_its_prompt(turns):
    log = TokenLog()
    histories = [[5]]
    sampled = []
    for number, (which, cut, is_rewritten) in enumerate(turns):
        earlier = histories[which % len(histories)]
        prompt = [*(earlier[: 1 + cut] if is_rewritten else earlier), 6]
        routes = np.array([[token % 200] for token in (*prompt, 100 + number)], np.uint8)
        span = log.record(prompt, Generation([100 + number], [-1.0 - number], [number], streams={"routes": routes}))
        assert (span.prompt().tolist(), span.reply()) == (prompt, [100 + number])
        histories.append([*prompt, 100 + number])
        sampled.append((histories[-1], -1.0 - number, number))
    trained = [
        (list(b.tokens[: i + 1]), b.logprobs[i], b.versions[i])
        for b in log.branches
        for i in np.flatnonzero(b.loss_mask)
    ]
    assert sorted(trained) == sorted(sampled)
    assert all(b.streams["routes"][:, 0].tolist() == list(b.tokens) for b in log.branches)


class Routing(ScriptedPolicy):
    async def _generate(self, tokens, sampling, affinity):
        reply = await super()._generate(tokens, sampling, affinity)
        self.prompts.clear()
        reply.streams["routes"] = np.array([*tokens, *reply.tokens], np.int16)[:, None]
        return reply


async def costs(turns, folder, credit_path):
    """Of a step whose template drops each turn's reasoning, from the first token to the trainer's trees."""
    env = probe({"reward": "parity"}, followups=["Go on"] * (turns - 1), agent={"max_turns": turns})
    args = config(env=env, n_samples_per_prompt=2, rollout_batch_size=1, custom_reward_post_process_path=credit_path)
    worker = RolloutCaller(args)
    worker.engine = Routing(args, lambda prompt, seed: f"<think>why {seed % 9}</think>a{seed % 10}")
    batch = await RolloutManager(args, Hooks(args), task_source(args), worker).collect(1, 0)
    await worker.close()
    assert [sum(map(trained_count, sample.branches)) for sample in batch.samples] == [10 * turns] * 2
    assert len(batch.rows) == 2 * turns
    found = {}

    def peak_of(name, work):
        gc.collect()
        tracemalloc.start()
        result = work()
        found[name] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    peak_of("packing", lambda: [pack(rows) for rows in plan(batch.rows, 10**6, 1)[0]])
    await asyncio.to_thread(peak_of, "writing", lambda: write(folder, [batch.samples]))
    found["pickled"] = len(pickle.dumps((batch.samples, batch.rows)))  # After all that has read them.
    found["unpacked"] = pq.read_table(layout.Part(folder, 1, "train").tokens).nbytes
    assert peak_of("reading", lambda: list(read_rollouts(folder))) == batch.samples
    return found


def credit(args, groups):
    for sample in groups[0]:
        sample.advantage = 1.0


@pytest.mark.slow
async def test_300_turns_cost_four_times_as_much_as_75_and_not_sixteen(tmp_path, hook):
    few = await costs(75, tmp_path / "few", hook(credit))
    many = await costs(300, tmp_path / "many", hook(credit))
    assert all(many[name] < 4.5 * few[name] for name in many), (few, many)
