"""FSDP2 on two CPU ranks, against one process."""

import json
import os

import pytest
import torch
import torch.distributed as dist

from harness.algorithms import losses
from harness.train import trainer
from harness.train.rank import Rank
from harness.train.trainer import whole
from tests.support import config, make_tiny_model, weights
from tests.train.test_trainer import ROWS, row

BATCHES = {
    "shared prefixes": ROWS,
    "5 micro-batches against 1": [row([9] * 41), *(row([i] * 9, advantage=i - 2.5) for i in range(5))],
    "one sample in all": ROWS[:1],
}
SETTINGS = {"full": {}, "lora": {"lora": {"rank": 3}, "kl_coef": 0.1, "activation_checkpointing": True}}


def make_rank(model, name):
    return Rank(config(model=model, device="cpu", trainer={"lr": 1e-3, "micro_batch_tokens": 8, **SETTINGS[name]}))


def gradients(rank):
    found = {}
    for name, rows in BATCHES.items():
        report = rank._trainer.backward(rows)
        found[name] = report, {key: whole(p.grad) for key, p in rank._trainer.trainable.items()}
        rank._trainer.optimizer.zero_grad()
    return found


def one_of_two(number, folder, model):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=number, world_size=2)
    for name in SETTINGS:
        rank = make_rank(model, name)
        torch.save(gradients(rank), folder / f"{name}-{number}.pt")
        rank.step(ROWS)
        rank.save(folder / f"{name}-1")
        rank = make_rank(model, name)
        dist.barrier()
        rank.load(folder / f"{name}-1")
        rank.step(ROWS)
        rank.save(folder / f"{name}-2")
    # Here a token's loss is its advantage.
    losses.LOSSES["clipped"] = lambda new, old, advantages, *_: (advantages + 0 * new, new > 0)
    uneven = [row([1, 2, 3, 4], [0, 0, 0, 1], advantage=4), row([5, 6, 7, 8], advantage=0)]
    assert [len(share) for share in trainer.plan(uneven, 8, 2, share=True)] == [1, 1]
    (folder / "mean.json").write_text(json.dumps(make_rank(model, "full").measure(uneven)))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model = make_tiny_model(folder / "model", tie_word_embeddings=True)
    torch.multiprocessing.spawn(one_of_two, (folder, model), nprocs=2)
    return folder, model


@pytest.mark.parametrize("name", SETTINGS)
def test_two_ranks_give_the_gradient_of_one_process(two_ranks, name):
    folder, model = two_ranks
    found = torch.load(folder / f"{name}-1.pt")
    for batch, (report, expected) in gradients(make_rank(model, name)).items():
        assert found[batch][0] == pytest.approx(report, abs=1e-5)
        torch.testing.assert_close(found[batch][1], expected, atol=1e-5, rtol=1e-4)


def test_the_loss_is_a_mean_over_all_ranks_tokens(two_ranks):
    assert json.loads((two_ranks[0] / "mean.json").read_text())["train/loss"] == 1.0


@pytest.mark.parametrize("name", SETTINGS)
def test_a_checkpoint_from_two_ranks_resumes_on_one(two_ranks, tmp_path, name):
    folder, model = two_ranks
    rank = make_rank(model, name)
    rank.load(folder / f"{name}-1")
    rank.step(ROWS)
    rank.save(tmp_path)
    assert rank.version() == 2
    torch.testing.assert_close(weights(tmp_path), weights(folder / f"{name}-2"), atol=1e-5, rtol=0)
    assert not torch.allclose(
        *(weights(f)["model.layers.0.mlp.up_proj.weight"] for f in (tmp_path, folder / f"{name}-1")),
        atol=1e-4,
    )
