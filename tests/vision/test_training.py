"""The trainer sees what the engine saw."""

import os
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from e2e.conformance import open_pair
from harness import Branch
from harness.engines.embedded import decoders
from harness.engines.start import open_engine
from harness.errors import RunError, UsageError
from harness.hardware.devices import Hardware
from harness.jobs.logprob_probe import find_probe_rows
from harness.models.loading import load_model
from harness.models.vision.tower import Tower
from harness.trainer.packing import pack
from harness.trainer.sharding import MAIN
from harness.trainer.tally import Tally
from harness.trainer.trainer import Trainer
from tests.helpers import vision_checks
from tests.helpers.forking import Forked, all_finished
from tests.helpers.passes import plan, share
from tests.helpers.seeing import KINDS, make_seeing, stock_logprobs
from tests.helpers.support import config
from tests.helpers.trainer import row

pytestmark = pytest.mark.slow


def settings_for(model, *, train=False, **trainer):
    vision = {"enabled": True, "train": train}
    return {"model": model, "device": "cpu", "vision": vision, "trainer": {"lr": 3e-3, **trainer}}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_family_agrees_with_the_engine_and_with_transformers(tmp_path, kind):
    await vision_checks.check_training(settings_for(make_seeing(tmp_path / "model", kind)), tmp_path, 1e-3)


async def test_a_tower_layer_with_no_backward_pass_ends_the_step(tmp_path):
    """Its weights have a gradient of zeros all the same."""
    settings = settings_for(make_seeing(tmp_path / "model"), train=True)
    async with open_pair(settings, tmp_path) as (engine, learner):
        block = learner.rank.trainer.model.model.visual.blocks[1]
        block.mlp.act_fn.register_forward_hook(lambda _, __, output: output.detach())
        with pytest.raises(RunError, match=r"visual.blocks.1.mlp.linear_fc1.weight.* no gradient"):
            await learner.measure(await vision_checks.sample_rows(engine, settings))


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize(("train", "rank"), [(True, 0), (True, 4), (False, 4)], ids=["tower", "both", "lora"])
async def test_the_tower_is_trained_only_if_asked(tmp_path, kind, train, rank):
    settings = settings_for(make_seeing(tmp_path / "model", kind), train=train, lora={"rank": rank})
    await vision_checks.check_training(settings, tmp_path, 1e-3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_seeing(tmp_path_factory.mktemp("model"))


@pytest.fixture
async def rows(model):
    async with open_engine(config(**settings_for(model))) as engine:
        return await vision_checks.sample_rows(engine, settings_for(model), n=3)


def trainer_for(model, **settings):
    return Trainer(config(**settings_for(model, **settings)), Hardware("cpu", "float32"))


@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 40}, {"prefix_tree": False}], ids=str)
def test_the_gradient_is_that_of_transformers_on_each_row_alone(model, rows, settings):
    trainer = trainer_for(model, train=True, **settings)
    trainer.backward(share(trainer, rows), 0)
    plain = load_model(model, torch.float32)
    gains = [float(row.streams["advantages"]) * stock_logprobs(plain, row.branch) for row in rows]
    (-torch.cat(gains).mean()).backward()
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close({name: p.grad for name, p in trainer.trainable.items()}, expected, atol=1e-5, rtol=1e-3)


async def test_a_frozen_tower_runs_once_for_each_distinct_image(model, monkeypatch):
    runs = []
    run = Tower._run
    monkeypatch.setattr(Tower, "_run", lambda tower, arrays: runs.append(tower) or run(tower, arrays))
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 5)  # So that images are cut too.
    settings = settings_for(model, micro_batch_tokens=40, kl_coef=0.1, lora={"rank": 2})
    async with open_pair(settings, None) as (engine, learner):
        rows = await vision_checks.sample_rows(engine, settings, n=4)
        assert (await learner.measure(rows))["train/logprob_gap"] < 1e-4
    assert list(Counter(runs).values()) == [5, 5]


def test_rows_share_an_image_only_if_it_is_the_same(rows):
    [[batch]] = plan(rows, 10**6, 1)
    starts = [
        shown.picture for shown in pack(batch).pictures.shown if shown.picture.start == rows[0].branch.pictures[0].start
    ]
    assert len(starts) == len(set(starts)) == 2


def test_a_branch_that_has_lost_its_images_is_not_trained(model, rows):
    branch = rows[0].branch
    copied = replace(rows[0], branch=Branch(branch.tokens, branch.loss_mask, branch.logprobs))
    trainer = trainer_for(model)
    with pytest.raises(RunError, match="keep `pictures`"):
        trainer.backward(share(trainer, [copied]), 0)


def test_a_teacher_sees_the_images_too(model, rows):
    args = config(**settings_for(model), teacher={"model": model})
    trainer = Trainer(args, Hardware("cpu", "float32"))
    tree = pack(plan(rows, 10**6, 1)[0][0])
    tokens = trainer.forward(tree, 0, None, Tally())
    assert not tokens.teacher_log_ratios.any()


def test_lora_that_would_miss_the_tower_is_refused(model):
    with pytest.raises(UsageError, match="names no layer of the vision tower"):
        trainer_for(model, train=True, lora={"rank": 2, "target_modules": ["q_proj"]})


async def test_a_probe_for_an_overlapped_run_has_its_images(model, rows):
    settings = settings_for(model)
    async with open_pair(settings, None) as (engine, learner):
        [probe] = await find_probe_rows(config(**settings), SimpleNamespace(waiting=list), engine, rows)
        assert len(probe.branch.pictures) == 1 and vision_checks.worst_gap(learner, [probe]) < 1e-4


RANKS = {"frozen": {}, "trained": {"train": True}, "lora": {"train": True, "lora": {"rank": 2}}}


def gradients(model, rows, name, context=1):
    trainer = trainer_for(model, micro_batch_tokens=60, context_parallel=context, **RANKS[name])
    trainer.backward(share(trainer, rows), 0)
    return {key: MAIN.whole(parameter.grad) for key, parameter in trainer.trainable.items()}


def one_of_two(number, folder, model, rows):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=number, world_size=2)
    found = [{name: gradients(model, rows, name, context) for name in RANKS} for context in (1, 2)]
    torch.save(found, folder / f"{number}.pt")
    dist.destroy_process_group()


def test_ranks_with_other_images_or_none_or_a_part_of_each_give_the_gradient_of_one_process(model, rows, tmp_path):
    rows = [rows[0], rows[-1], row([9] * 70)]
    with Forked(one_of_two, 0, tmp_path, model, rows) as first, Forked(one_of_two, 1, tmp_path, model, rows) as second:
        all_finished(first, second)
    expected = {name: gradients(model, rows, name) for name in RANKS}
    torch.testing.assert_close(torch.load(tmp_path / "1.pt"), [expected] * 2, atol=1e-5, rtol=1e-4)
