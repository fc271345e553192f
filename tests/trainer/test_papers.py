"""The trainer against `papers.py`, in value and gradient: on one rank, and on two with a pass each or a shared one."""

import os

import pytest
import torch
import torch.distributed as dist

from harness import to_train_batch
from harness.algorithms.updates import split_into_updates
from harness.hardware.devices import Hardware
from harness.models.loading import load_model
from harness.trainer.packing import Packing
from harness.trainer.sharding import MAIN
from harness.trainer.trainer import Trainer
from tests.helpers import papers
from tests.helpers.forking import Forked, all_finished
from tests.helpers.passes import share
from tests.helpers.support import config, make_tiny_model

pytestmark = pytest.mark.slow

NARROW = {"clip_low": 0.02, "clip_high": 0.02}  # With a weight, only the first update moves the ratio.
TRUNCATED = NARROW | {"importance_weight": "truncated", "importance_max": 1.5}
MASKED = NARROW | {"importance_weight": "masked", "importance_min": 0.6, "importance_max": 1.5}
OWN_LOSS = {"custom_loss_function_path": "tests.helpers.papers.own_loss"}
CASES = {
    "DAPO": {"trainer": {"clip_high": 0.28}},
    "GRPO": {"trainer": {"loss_aggregation": "sequence", "kl_coef": 0.3}},
    "Dr. GRPO": {"trainer": {"loss_aggregation": "constant"}},
    "CISPO": {"trainer": {"loss": "cispo", "clip_low": 1, "clip_high": 0.5}},
    "GSPO": {"trainer": {"loss": "gspo", "loss_aggregation": "sequence"}},
    "truncated weight": {"trainer": TRUNCATED},
    "masked weight": {"trainer": MASKED},
    "sampling replay": {"trainer": {"sampling_replay": True}},
    "entropy bonus": {"trainer": {"entropy_coef": 0.7}},
    "teacher": {"trainer": {}, "teacher": {"coef": 0.7}},
    "own loss": {"trainer": {"loss_aggregation": "sequence"}} | OWN_LOSS,
    "all at once": {
        "trainer": MASKED
        | {"sampling_replay": True, "kl_coef": 0.3, "entropy_coef": 0.7, "loss_aggregation": "sequence"},
        "teacher": {"coef": 0.7},
    },
}


def make_trainer(folder, name, dtype="float32", context=1):
    settings = CASES[name]
    teacher = {"teacher": {"model": f"{folder}/teacher"}} if "teacher" in settings else {}
    usual = {"sampling_replay": False, "micro_batch_tokens": 7, "context_parallel": context}
    args = config(
        **settings
        | {key: settings[key] | value for key, value in teacher.items()}
        | {"trainer": usual | settings["trainer"]},
        model=f"{folder}/model",
        sampling={"temperature": papers.TEMPERATURE, "max_tokens": papers.MAX_TOKENS},
    )
    return Trainer(args, Hardware("cpu", dtype))


def two_updates(folder, name, context=1):
    """Each one's weights, loss and gradient; and the step's figures."""
    trainer = make_trainer(folder, name, context=context)
    assert trainer.packing is Packing.TREES
    samples, _ = papers.make_groups(load_model(f"{folder}/model", torch.float32))
    updates = split_into_updates(to_train_batch(trainer.args, samples).rows, 2)
    trainer.begin_step(1e-2, [share(trainer, rows) for rows in updates[1:]], 0)
    found = []
    for rows in updates:
        weights = {key: MAIN.whole(p).clone() for key, p in trainer.trainable.items()}
        loss = trainer.backward(share(trainer, rows), 0)["train/loss"]
        if not found:
            gaps = trainer.step_gaps()
        trainer.logprob_gap(share(trainer, rows[:1]), 0)  # As in an overlapped run: it must leave no trace.
        found.append((weights, loss, {key: MAIN.whole(p.grad).clone() for key, p in trainer.trainable.items()}))
        trainer.update()
    figures = trainer.end_step()
    assert len(gaps) == 2 and gaps == pytest.approx({key: figures[key] for key in gaps})  # Known before any update.
    return found, figures


def one_of_two(number, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=number, world_size=2)
    found = {name: [two_updates(folder, name, context) for context in (1, 2)] for name in CASES}
    trainer = make_trainer(folder, "teacher", "bfloat16")
    samples, _ = papers.make_groups(load_model(f"{folder}/model", torch.float32))
    found["bfloat16"] = trainer.backward(share(trainer, to_train_batch(trainer.args, samples).rows), 0)
    torch.save(found, folder / f"{number}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    make_tiny_model(folder / "model")
    make_tiny_model(folder / "teacher", "llama", seed=1, hidden_size=32)
    return folder


@pytest.fixture(scope="module")
def two_ranks(folder):
    with Forked(one_of_two, 0, folder) as first, Forked(one_of_two, 1, folder) as second:
        all_finished(first, second)
    return torch.load(folder / "0.pt")


@pytest.mark.parametrize("name", CASES)
def test_two_updates_have_the_papers_loss_and_gradient(folder, two_ranks, name):
    start, policy, teacher = (load_model(f"{folder}/{each}", torch.float32) for each in ("model", "model", "teacher"))
    _, groups = papers.make_groups(start)
    alone, figures = two_updates(folder, name)
    for updates in (alone, *(found for found, _ in two_ranks[name])):
        for half, (weights, loss, gradient) in zip((groups[:2], groups[2:]), updates, strict=True):
            policy.load_state_dict(weights)
            expected = papers.paper_loss(CASES[name], half, policy, start, teacher)
            assert loss == pytest.approx(expected.item(), abs=2e-5)
            expected_gradient = torch.autograd.grad(expected, list(policy.parameters()))
            torch.testing.assert_close(tuple(gradient.values()), expected_gradient, atol=2e-5, rtol=1e-3)
            assert max(each.abs().max() for each in expected_gradient) > 1e-2

    del figures["train/tokens_per_s"]
    for _, found in two_ranks[name]:
        assert {key: found[key] for key in figures} == pytest.approx(figures, abs=1e-3)
    if name == "own loss":
        assert figures["train/seven"] == 7 and 0 < figures["train/positive"] < 1
    else:  # Or the bounds were never met, and so not tested.
        assert 0 < figures["train/clipped_fraction"] < 1
    if "importance_weight" in CASES[name]["trainer"]:
        assert 0 < figures["train/importance_cut_fraction"] < 1


def test_a_sharded_teacher_in_bfloat16(folder, two_ranks):
    trainer = make_trainer(folder, "teacher")
    samples, _ = papers.make_groups(trainer.model)
    exact = trainer.backward(share(trainer, to_train_batch(trainer.args, samples).rows), 0)["train/teacher_kl"]
    assert abs(exact) > 0.1 and two_ranks["bfloat16"]["train/teacher_kl"] == pytest.approx(exact, abs=0.03)
