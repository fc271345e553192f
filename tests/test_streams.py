"""A stream goes from an engine or a maker to the loss and the store, through code that does not know its name."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given

from harness import Branch, RolloutState, read_rollouts, to_train_batch
from harness.adapter.token_log import TokenLog
from harness.algorithms.batch import Row
from harness.algorithms.losses import LOSSES, Loss, TokenLosses, clipped
from harness.algorithms.streams import Stream
from harness.engines.protocol import Generation
from harness.errors import RunError
from harness.state import set_stream
from harness.trainer.packing import Packing, filler, pack
from tests.helpers.passes import plan
from tests.helpers.support import config, metrics, probe, run_command, sample, weights
from tests.helpers.trainer import forests, gradient, make_trainer, row
from tests.helpers.training import train


@given(forests())
def test_packing_keeps_a_stream_with_its_tokens(rows):
    def described(each):
        tokens = np.asarray(each.branch.tokens)
        return Row(each.branch, {**each.streams, "pairs": np.stack([tokens, np.arange(len(tokens))], 1)})

    for batch in plan(list(map(described, rows)), 30, 1, Packing.TREES)[0]:
        tree = pack(batch)
        assert tree.streams["pairs"].tolist() == np.stack([tree.targets, tree.positions[tree.sources] + 1], 1).tolist()
        assert tree.input_streams["pairs"].tolist() == np.stack([tree.tokens, tree.positions], 1).tolist()
        assert pack(filler(batch[0])).streams["pairs"].tolist() == tree.streams["pairs"][:1].tolist()


def test_an_engines_stream_follows_its_tokens_through_the_turns():
    def reply(tokens, **streams):
        return Generation(tokens, [0.0] * len(tokens), [0] * len(tokens), "stop", streams)

    log = TokenLog()
    log.record([1, 2], reply([3], sampled=np.array([30])))
    log.record([1, 2, 3, 4], reply([5, 6], sampled=np.array([50, 60]), routed=np.full((3, 2), 7)))
    log.record([1, 2, 3, 4, 5, 6, 7], reply([8]))
    [branch] = log.branches
    assert branch.streams["sampled"].tolist() == [0, 0, 30, 0, 50, 60, 0, 0]
    assert branch.streams["routed"].tolist() == [[0, 0]] * 3 + [[7, 7]] * 3 + [[0, 0]] * 2


def test_a_branch_holds_its_streams_apart_from_its_copies_and_through_transport():
    plain = Branch([1, 2], [0, 1], [0, -1])
    marked = copy.copy(plain)
    set_stream(marked, "a", [0.5, 1])
    assert not plain.streams and marked != plain and pickle.loads(pickle.dumps(marked)) == marked
    for bad in ([1], 1.0, ["a", "b"]):
        with pytest.raises(ValueError, match="each of 2 tokens"):
            set_stream(plain, "a", bad)


def test_a_branchs_own_advantages_give_the_gradient_of_its_tokens_one_by_one(tiny_model):
    tokens, values = [1, 2, 3, 4, 5], [0, 1.0, 1, 0, -1]
    branch = row(tokens).branch
    set_stream(branch, "advantages", values)
    rows = to_train_batch(config(), [RolloutState(advantage=9, branches=[branch])]).rows
    one_by_one = [row(tokens, [int(i == j) for j in range(5)], values[i]) for i in range(1, 5)]
    trainer = make_trainer(tiny_model, clip_low=1, clip_high=1e9)
    torch.testing.assert_close(gradient(trainer, rows)[1], gradient(trainer, one_by_one)[1])


def weighted(tokens, config):
    weight = tokens.streams["weight"]
    return TokenLosses(clipped(tokens, config).values * weight, {"weight": weight})


def group_size_on_the_last_token(group, sample, branch):
    return [0] * (len(branch.tokens) - 1) + [len(group)]


@pytest.fixture
def made(monkeypatch):
    """Flags for a loss with a stream that is made from the whole group."""
    monkeypatch.setitem(LOSSES, "cispo", Loss(weighted, (Stream("weight", group_size_on_the_last_token),)))
    return ["--trainer.loss=cispo"]


def final_weights(folder):
    return weights(folder / "run/checkpoints/step-3")


def test_a_loss_gets_its_stream_and_a_replay_gets_the_stored_one(scripted, tmp_path, monkeypatch, made):
    assert train(tmp_path / "a", scripted, *made) == 0
    for line in metrics(tmp_path / "a/run"):
        assert line["train/weight"] == pytest.approx(8 * line["fate/trained"] / line["train/tokens"])
    stored = next(each for each in read_rollouts(tmp_path / "a/run") if each.fate == "trained").branches[0]
    assert stored.streams["weight"].tolist() == group_size_on_the_last_token([None] * 8, None, stored)

    monkeypatch.setitem(LOSSES, "cispo", Loss(weighted, (Stream("weight"),)))
    assert train(tmp_path / "b", scripted, *made, f"--load-debug-rollout-data={tmp_path}/a/run") == 0
    torch.testing.assert_close(final_weights(tmp_path / "a"), final_weights(tmp_path / "b"), atol=0, rtol=0)
    with pytest.raises(RunError, match="lacks the stream 'weight'"):
        to_train_batch(config(trainer={"loss": "cispo"}), [sample(1, advantage=1)])


def test_a_stream_is_made_after_an_advantage_hook_in_a_replay_and_in_a_check(scripted, tmp_path, hook, made):
    def credit(args, groups):
        for each in (each for group in groups for each in group):
            each.advantage = each.reward - 0.5

    settings = scripted | {"custom_reward_post_process_path": hook(credit)}
    assert train(tmp_path / "hooked", settings, *made) == train(tmp_path / "plain", settings) == 0
    assert train(tmp_path / "replay", settings, *made, f"--load-debug-rollout-data={tmp_path}/plain/run") == 0
    torch.testing.assert_close(final_weights(tmp_path / "hooked"), final_weights(tmp_path / "replay"), atol=0, rtol=0)
    embedded = {"model": scripted["model"], "env": probe({"reward": "parity"}), "sampling": {"max_tokens": 4}}
    assert run_command("check", tmp_path / "check", embedded, "--device=cpu", *made) == 0


def test_a_converter_that_loses_a_stream_is_named(scripted, tmp_path, hook, capsys):
    def credit(args, groups):
        for each in (each for group in groups for each in group):
            each.advantage = 1
            set_stream(each.branches[0], "advantages", each.branches[0].loss_mask)

    def convert(args, samples):
        copies = [dataclasses.replace(s, branches=[dataclasses.replace(s.branches[0])]) for s in samples]
        return to_train_batch(args, copies)

    hooks = {
        "custom_reward_post_process_path": hook(credit),
        "custom_convert_samples_to_train_data_path": hook(convert),
    }
    assert train(tmp_path, scripted | hooks) == 1
    assert "lost the stream 'advantages'" in capsys.readouterr().err
