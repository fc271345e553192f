import functools
import math
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask, create_mask

from harness.errors import UsageError
from harness.models.loading import load_model
from harness.trainer import attention, scorer
from harness.trainer.packing import Packing, pack
from tests.helpers.families import make_family
from tests.helpers.passes import plan
from tests.helpers.support import make_tiny_model, open_learner, weights
from tests.helpers.trainer import ROWS, forests, gradient, make_trainer, plain_logprobs, row, step, trained_and_saved


@pytest.fixture(scope="module", params=["Llama 3", "Qwen3", "Gemma 3", "gpt-oss", "Qwen3.5"])
def pair(request, tmp_path_factory):
    model = make_family(tmp_path_factory.mktemp("model"), request.param)
    with mock.patch.object(attention, "CPU_QUERIES", 7):  # So that small trees are chunked too.
        yield make_trainer(model, clip_low=1, clip_high=1e9), load_model(model, torch.float32)


@pytest.mark.slow
@given(rows=forests(), budget=st.integers(4, 80))
def test_a_tree_gives_the_logprobs_and_gradients_of_its_rows(pair, rows, budget):
    trainer, plain = pair
    trainer.budget = budget
    assert trainer.packing is not Packing.NONE
    for batch in plan(rows, budget, 1, trainer.packing)[0]:
        tree = pack(batch, trainer.packing)
        assert len(tree.tokens) <= budget or len(batch) == 1
        expected = torch.cat([plain_logprobs(plain, each) for each in batch])
        torch.testing.assert_close(trainer.score(tree, trainer.scorer)[0], expected, atol=1e-4, rtol=0)
    loss = torch.cat(
        [-(plain_logprobs(plain, each) + 5.5).exp() * float(each.streams["advantages"]) for each in rows]
    ).mean()
    expected = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(plain.parameters()))])
    report, found = gradient(trainer, rows)
    assert report["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_shared_token_is_packed_once():
    [[batch]] = plan([row([*range(50), i, i]) for i in range(8)], 100, 1)
    assert len(pack(batch).tokens) == 50 + 8


def test_ranks_are_balanced_by_tokens():
    rows = [row([i] * (n + 1)) for i, n in enumerate([40, 10, 10, 10, 10])]
    assert [sum(len(pack(batch).tokens) for batch in share) for share in plan(rows, 1000, 2)] == [
        40,
        40,
    ]


@given(
    st.lists(st.tuples(st.integers(0, 400), st.integers(1, 200)), min_size=1, max_size=5),
    st.none() | st.integers(1, 500),
)
def test_the_block_mask_is_the_dense_mask(shapes, window):
    rows = [row([0] * (1 + shared) + [i + 1] * own) for i, (shared, own) in enumerate(shapes)]
    tree = pack(plan(rows, 10**6, 1)[0][0])
    ends = torch.from_numpy(tree.ends)
    positions = torch.from_numpy(np.pad(tree.positions, (0, -len(ends) % attention.BLOCK)))
    ends = torch.cat([ends, torch.arange(len(ends), len(ends) + -len(ends) % attention.BLOCK) + 1])
    blocks, size = attention.TreeBlocks.of(ends, positions, window).block_mask(), attention.BLOCK
    fine = create_mask(blocks.mask_mod, 1, 1, len(ends), len(ends), device="cpu")[0, 0]
    rebuilt = torch.zeros_like(fine)
    for q in range(len(ends) // size):
        for count, indices, whole in (
            (blocks.kv_num_blocks, blocks.kv_indices, False),
            (blocks.full_kv_num_blocks, blocks.full_kv_indices, True),
        ):
            for k in indices[0, 0, q, : count[0, 0, q]]:
                cell = slice(q * size, (q + 1) * size), slice(k * size, (k + 1) * size)
                rebuilt[cell] = whole or fine[cell]
    by_keys = BlockMask.from_kv_blocks(
        blocks.kv_num_blocks, blocks.kv_indices, blocks.full_kv_num_blocks, blocks.full_kv_indices
    )
    for name in ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"):  # The backward pass reads these.
        assert torch.equal(getattr(blocks, name), getattr(by_keys, name))
    index = torch.arange(len(ends))
    is_near = positions[:, None] - positions < (window or len(ends))
    assert torch.equal(rebuilt, (index <= index[:, None]) & (index[:, None] < ends) & is_near)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_flex_path_gives_the_same_logprobs_as_far_as_a_cpu_can_show(pair, monkeypatch):
    """Forward only, and not compiled."""
    trainer, _ = pair
    tree = pack(plan([row([*range(150), i, i, i]) for i in range(5)], 999, 1)[0][0], trainer.packing)
    with torch.no_grad():
        expected = trainer.score(tree, trainer.scorer)
        monkeypatch.setattr(attention, "_compiled_flex", lambda: attention._flex)
        monkeypatch.setattr(trainer.scorer, "attention", attention.flex_tree_attention)
        monkeypatch.setattr(trainer.scorer, "padded_to", 4 * attention.BLOCK)
        torch.testing.assert_close(trainer.score(tree, trainer.scorer), expected, atol=1e-4, rtol=0)


def test_chunks_and_checkpointing_change_nothing(tiny_model, monkeypatch):
    _, expected = gradient(make_trainer(tiny_model), ROWS)
    monkeypatch.setitem(scorer.LOGITS_PER_CHUNK, "cpu", 2 * 265)
    trainer, sizes = make_trainer(tiny_model, activation_checkpointing=True), []
    trainer.model.lm_head.register_forward_hook(lambda _, hidden, logits: sizes.append(len(logits)))
    torch.testing.assert_close(gradient(trainer, ROWS)[1], expected)
    assert max(sizes) == 2


async def test_a_row_as_long_as_the_context_trains(tiny_model):
    async with open_learner(tiny_model, trainer={"micro_batch_tokens": 64}) as learner:
        assert (await step(learner, [row([i % 200 for i in range(2048)])]))["train/tokens"] == 2047


def test_logits_2_and_0_at_temperature_half(tiny_model, monkeypatch):
    trainer = make_trainer(tiny_model)
    monkeypatch.setattr(scorer, "logits_of", lambda *_: torch.tensor([[2.0, 0.0]]))
    logprobs = trainer.score(pack([row([1, 0], temperature=0.5)]), trainer.scorer).logprobs
    assert logprobs.item() == pytest.approx(-0.01815, abs=1e-5)


def test_a_log_ratio_of_200_on_a_masked_token_changes_nothing(tiny_model):
    trainer, mask = make_trainer(tiny_model), [0, 1, 0, 1]
    calm, wild = row([1, 2, 3, 4], mask), row([1, 2, 3, 4], mask)
    wild.branch.logprobs[2] = -200
    (report, expected), (same, found) = gradient(trainer, [calm]), gradient(trainer, [wild])
    assert report == same and torch.equal(found, expected)


async def test_the_gap_covers_only_tokens_of_the_current_version(tiny_model):
    async with open_learner(tiny_model) as learner:
        assert "train/logprob_gap" in await step(learner, ROWS)
        assert "train/logprob_gap" not in await step(learner, ROWS)


async def test_a_gradient_that_is_not_finite_skips_the_update(tiny_model):
    async with open_learner(tiny_model, trainer={"lr": 0.1}) as learner:
        assert (await step(learner, [row([1, 2, 3], logprob=math.nan)]))["train/skipped"] == 1
        assert learner.version == 0
        assert all(torch.equal(p, weights(tiny_model)[name]) for name, p in learner.rank.trainer.trainable.items())
        assert (await step(learner, ROWS))["train/skipped"] == 0


async def test_gradients_are_clipped(tiny_model):
    async with open_learner(tiny_model, trainer={"max_grad_norm": 1e-3}) as learner:
        assert (await step(learner, ROWS))["train/grad_norm"] > 0.1
    moments = torch.cat([first.flatten() for first, _ in learner.rank.trainer.optimizer.moments.values()])
    assert moments.norm().item() == pytest.approx(0.1 * 1e-3, rel=1e-3)


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
async def test_kl_is_to_the_starting_model(tiny_model, lora):
    async with open_learner(tiny_model, trainer={"kl_coef": 0.1, "lr": 1e-2, "lora": lora}) as learner:
        assert (await step(learner, ROWS))["train/kl"] == pytest.approx(0, abs=1e-9)
        assert (await step(learner, ROWS))["train/kl"] > 1e-3


async def test_bfloat16_keeps_float32_master_weights(tiny_model, tmp_path):
    trainer = await trained_and_saved(tiny_model, tmp_path, dtype="bfloat16", trainer={"lr": 1e-6})
    name = "model.norm.weight"  # All ones, where bfloat16 would round such a step away.
    assert weights(tmp_path)[name].dtype == torch.bfloat16
    assert not torch.equal(trainer.trainable[name], weights(tiny_model)[name])


async def test_a_lora_run_exports_its_adapter_and_a_merged_model(tiny_model, tmp_path):
    trainer = await trained_and_saved(tiny_model, tmp_path, trainer={"lr": 1e-2, "lora": {"rank": 4}})
    with torch.no_grad():
        trained = plain_logprobs(trainer.model, ROWS[0])
        load = functools.partial(load_model, dtype=torch.float32)
        assert not torch.allclose(plain_logprobs(load(tiny_model), ROWS[0]), trained, atol=1e-2)
        for model in (
            load(str(tmp_path)),
            peft.PeftModel.from_pretrained(load(tiny_model), tmp_path / "adapter"),
        ):
            torch.testing.assert_close(plain_logprobs(model, ROWS[0]), trained, atol=1e-4, rtol=0)
    async with open_learner(tiny_model) as without_adapter:
        with pytest.raises(UsageError, match="lora"):
            await without_adapter.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt2", {}), ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32})],
)
async def test_other_architectures_train_and_save_under_their_own_names(tmp_path, kind, options):
    model = make_tiny_model(tmp_path / "model", kind, **options)
    trainer = await trained_and_saved(model, tmp_path / "saved", trainer={"lr": 1e-2})
    assert weights(tmp_path / "saved").keys() == weights(model).keys()
    saved = load_model(str(tmp_path / "saved"), torch.float32)
    torch.testing.assert_close(plain_logprobs(saved, ROWS[0]), plain_logprobs(trainer.model, ROWS[0]))


def test_micro_batches_are_cut_between_rollouts_and_not_within_one():
    """Each turn is a row of its own, as when reasoning is dropped. Four rows would fill a micro-batch."""
    rows = [row([1] * 5 + [number] * (10 * turn) + [99] * 6) for number in (2, 3, 4) for turn in (1, 2, 3)]
    [batches] = plan(rows, 75, 1)
    assert [len({each.branch.tokens[5] for each in batch}) for batch in batches] == [1, 1, 1]
