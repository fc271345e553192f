"""FSDP2 on two CPU ranks, against one process."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from harness.algorithms import losses
from harness.hardware.devices import Hardware
from harness.models.loading import load_model
from harness.trainer.rank import Rank
from harness.trainer.sharding import MAIN
from tests.helpers.families import FAMILIES, make_family
from tests.helpers.forking import Forked, all_finished
from tests.helpers.passes import plan, share
from tests.helpers.published import files_in, make_published, tensors_in
from tests.helpers.seeing import make_seeing
from tests.helpers.support import config, make_tiny_model, weights
from tests.helpers.trainer import ROWS, row

pytestmark = pytest.mark.slow

BATCHES = {
    "shared prefixes": ROWS,
    "5 micro-batches against 1": [row([9] * 41), *(row([i] * 9, advantage=i - 2.5) for i in range(5))],
    "one sample in all": ROWS[:1],
}
LORA = {"lora": {"rank": 3}, "kl_coef": 0.1, "activation_checkpointing": True}
SETTINGS = {"full": {}, "lora": LORA, "Qwen3-MoE": LORA, "Gemma 3 with vision": {}, "Qwen3.5": {"kl_coef": 0.1}}
"""One that is named after a family has a model of that family."""


def make_rank(model, name):
    args = config(
        model=f"{model}-{name}" if name in FAMILIES else model,
        trainer={"lr": 1e-3, "micro_batch_tokens": 8, **SETTINGS[name]},
    )
    return Rank(args, Hardware("cpu", "float32"))


def step(rank):
    # The long row reaches every expert. Of one that is never chosen, Adam would magnify the rounding errors.
    rank.trainer.backward(share(rank.trainer, [*ROWS, row(list(range(60)))]), 0)
    rank.trainer.clip_gradient()
    rank.trainer.update()


def gradients(rank):
    found = {}
    for name, rows in BATCHES.items():
        report = rank.trainer.backward(share(rank.trainer, rows), 0)
        found[name] = (
            report,
            {key: MAIN.whole(p.grad) for key, p in rank.trainer.trainable.items() if p.grad is not None},
        )
        rank.trainer.optimizer.zero_grad()
    return found


def one_of_two(number, folder, model):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=number, world_size=2)
    for name in SETTINGS:
        rank = make_rank(model, name)
        torch.save(gradients(rank), folder / f"{name}-{number}.pt")
        step(rank)
        rank.save(folder / f"{name}-1", 1)
        rank.rescue(folder / f"{name}-rescued", 1)
        assert rank.stage(1)
        step(rank)
        with ThreadPoolExecutor() as thread:
            writing = thread.submit(rank.save_staged, folder / f"{name}-staged")
            step(rank)
            writing.result()
        rank = make_rank(model, name)
        dist.barrier()
        rank.load(folder / f"{name}-1")
        step(rank)
        rank.save(folder / f"{name}-2", 2)
    with mock.patch("harness.trainer.checkpoint.available_memory", lambda: 2**40 * number):
        assert not rank.stage(2)  # One rank's host lacks the memory.
    published = make_rank(f"{model}-published", "full")
    step(published)
    published.save(folder / "published", 1)
    make_rank(f"{model}-one-fused-expert", "full")
    sharded = make_rank(f"{model}-one-expert", "full").trainer.model
    torch.save(
        {key: MAIN.whole(each) for key, each in sharded.state_dict().items()}, folder / f"one-expert-{number}.pt"
    )
    # Here a token's loss is its advantage.
    losses.LOSSES["clipped"] = losses.Loss(
        lambda tokens, _: losses.TokenLosses(tokens.advantages + 0 * tokens.logprobs)
    )
    uneven = [row([1, 2, 3, 4], [0, 0, 0, 1], advantage=4), row([5, 6, 7, 8], advantage=0)]
    assert list(map(len, plan(uneven, 8, 2))) == [1, 1]
    fresh = make_rank(model, "full").trainer
    (folder / "mean.json").write_text(json.dumps(fresh.backward(share(fresh, uneven), 0)))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model = make_tiny_model(folder / "model", tie_word_embeddings=True)
    for name in SETTINGS.keys() & FAMILIES:
        make_family(f"{model}-{name}", name)
    make_published(f"{model}-published")
    make_family(f"{model}-one-expert", "Qwen3-MoE", num_experts=1, num_experts_per_tok=1)
    make_seeing(f"{model}-one-fused-expert", "qwen3_vl_moe", num_experts=1, num_experts_per_tok=1)
    with Forked(one_of_two, 0, folder, model) as first, Forked(one_of_two, 1, folder, model) as second:
        all_finished(first, second)
    return folder, model


@pytest.mark.parametrize("name", SETTINGS)
def test_two_ranks_give_the_gradient_of_one_process(two_ranks, name):
    folder, model = two_ranks
    found = torch.load(folder / f"{name}-1.pt")
    for batch, (report, expected) in gradients(make_rank(model, name)).items():
        assert found[batch][0] == pytest.approx(report, abs=1e-5)
        torch.testing.assert_close(found[batch][1], expected, atol=1e-5, rtol=1e-4)


def test_a_rank_that_gets_no_expert_loads_the_model(two_ranks):
    folder, model = two_ranks
    found = torch.load(folder / "one-expert-1.pt")
    torch.testing.assert_close(found, load_model(f"{model}-one-expert", torch.float32).state_dict(), atol=0, rtol=0)


def test_two_ranks_write_the_files_and_tensors_of_one(two_ranks, tmp_path):
    folder, model = two_ranks
    rank = make_rank(f"{model}-published", "full")
    step(rank)
    rank.save(tmp_path, 1)
    torch.testing.assert_close(tensors_in(folder / "published"), tensors_in(tmp_path), atol=1e-4, rtol=0)
    one, two = ({name for name in files_in(each) if "trainer" not in name} for each in (tmp_path, folder / "published"))
    assert one == two


def test_the_loss_is_a_mean_over_all_ranks_tokens(two_ranks):
    assert json.loads((two_ranks[0] / "mean.json").read_text())["train/loss"] == 1.0


@pytest.mark.parametrize("name", SETTINGS)
def test_a_checkpoint_from_two_ranks_resumes_on_one(two_ranks, tmp_path, name):
    folder, model = two_ranks
    rank = make_rank(model, name)
    assert rank.load(folder / f"{name}-1") == 1
    step(rank)
    rank.save(tmp_path, 2)
    torch.testing.assert_close(weights(tmp_path), weights(folder / f"{name}-2"), atol=1e-5, rtol=0)
    earlier = weights(folder / f"{name}-1")
    assert (
        max((tensor - earlier[key]).abs().max() for key, tensor in weights(tmp_path).items() if "up_proj" in key) > 1e-4
    )


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("way", ["rescued", "staged"])
def test_a_save_beside_other_work_has_the_same_tensors(two_ranks, name, way):
    def tensors(folder):
        return {path.relative_to(folder): load_file(path) for path in folder.rglob("*.safetensors")}

    beside, saved = (tensors(two_ranks[0] / f"{name}-{how}") for how in (way, "1"))
    assert len(saved) >= 3
    torch.testing.assert_close(beside, saved, atol=0, rtol=0)
