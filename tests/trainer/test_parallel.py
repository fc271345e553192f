"""Context and expert parallelism over gloo, against one process."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from harness.errors import UsageError
from harness.hardware.devices import Hardware
from harness.trainer.architecture import choose_packing
from harness.trainer.checkpoint import training_state
from harness.trainer.degrees import Degrees, check_degrees
from harness.trainer.planner import Planner
from harness.trainer.rank import Rank
from tests.helpers import trainer
from tests.helpers.families import FAMILIES, make_family
from tests.helpers.gpu import group
from tests.helpers.layouts import (
    ALL_FAMILIES,
    LAYOUTS,
    Case,
    check_same,
    each_two_steps,
    on_cpu_ranks,
    routed_to,
    step,
    two_steps,
    whole,
)
from tests.helpers.seeing import make_seeing
from tests.helpers.support import config, make_tiny_model, weights
from tests.helpers.trainer import row

pytestmark = pytest.mark.slow

ROWS = [*group(20, 9, 2), *group(13, 6, 2, seed=1), *group(30, 27, 1, seed=2), row([5, 6])]
"""At 40 tokens a pass: two trees, a row that is too long, and one with fewer tokens than ranks."""
LORA = {"lora": {"rank": 3}, "kl_coef": 0.1, "activation_checkpointing": True}
RELEASED = Path(__file__).with_name("format-2-mixture")
"""Written by b513e96 on two ranks: a checkpoint, and the weights after the next step."""
RECURRENT = {"Qwen3.5", "qwen3_5_moe"}
MIXTURES = {"Qwen3-MoE", "GLM-4 MoE", "gpt-oss", "qwen3_5_moe", "qwen3_vl_moe"}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(family, **shape):
        return (make_family if family in FAMILIES else make_seeing)(tmp_path_factory.mktemp("model"), family, **shape)

    return make


def worst_error(pairs):
    [ranks] = {degrees.ranks for _, degrees in pairs}
    found = on_cpu_ranks(ranks, each_two_steps, pairs)
    return max(check_same(each, two_steps(case)) for (case, _), each in zip(pairs, found, strict=True))


@pytest.mark.long
@pytest.mark.parametrize("ranks", LAYOUTS)
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_each_layout_that_a_family_allows_trains_as_one_rank(model_of, family, ranks, record_property):
    case = Case(model_of(family), ROWS, 40)
    allowed = [degrees for degrees in LAYOUTS[ranks] if case.allows(degrees)]
    assert allowed == [
        degrees
        for degrees in LAYOUTS[ranks]
        if (degrees.expert == 1 or family in MIXTURES) and (degrees.context == 1 or family not in RECURRENT)
    ]
    record_property("error", worst_error([(case, degrees) for degrees in allowed or [Degrees(ranks)]]))


@pytest.mark.long
def test_four_ranks_train_as_one(model_of):
    """With windows and sinks, an adapter on the experts, experts that no token reaches, and uneven shards."""
    mixture = model_of("Qwen3-MoE")
    replayed = Case(mixture, routed_to(ROWS, [0, 1]), 40, {"routing_replay": True, "offload": True})
    worst_error(
        [
            (Case(model_of("gpt-oss"), ROWS, 40), Degrees(4, 4, 2)),
            (Case(mixture, ROWS, 40, LORA), Degrees(4, 2, 2)),
            (replayed, Degrees(4, 2, 4)),
            (Case(model_of("Qwen3-MoE", num_experts=6), ROWS, 40), Degrees(4, 1, 2)),
        ]
    )


@pytest.mark.long
def test_rarer_shapes_train_as_one_rank(model_of, tmp_path):
    mixture = model_of("Qwen3-MoE")
    teacher = {"teacher": {"model": model_of("gpt-oss")}}
    worst_error(
        [
            (Case(model_of("Qwen3-MoE", num_experts=2), ROWS, 40), Degrees(4, 1, 2)),  # Two ranks hold no expert.
            (Case(model_of("gpt-oss"), ROWS, 40, LORA), Degrees(4, 1, 4)),
            (Case(mixture, ROWS, 40, {"lora": {"rank": 2, "target_modules": ["down_proj"]}}), Degrees(4, 1, 2)),
            (Case(mixture, ROWS, 40, {"lora": {"rank": 2, "target_modules": ["q_proj"]}}), Degrees(4, 2, 4)),
            (Case(mixture, ROWS, 40, {"kl_coef": 0.1}, teacher), Degrees(4, 2, 2)),
            (Case(mixture, ROWS, 40, {"prefix_tree": False}), Degrees(4, 1, 4)),
            (Case(mixture, ROWS[-1:], 40, {"entropy_coef": 0.1}), Degrees(4, 2, 4)),
        ]
    )
    six_heads = model_of("Qwen3", num_attention_heads=6)  # Three ranks divide its two heads of keys.
    worst_error([(Case(six_heads, ROWS, 42), Degrees(3, 3))])


def save_and_resume(case, layouts, folder):
    """Each layout saves in all three ways. Then each resumes from every other's checkpoint, and one rank's."""
    for number, degrees in enumerate(layouts):
        rank = replace(case, trainer=case.trainer | {"offload": number == 0}).rank(degrees)
        step(rank.trainer, case.rows)
        rank.save(folder / f"{number}-saved", 1)
        rank.rescue(folder / f"{number}-rescued", 1)
        assert rank.stage(1)
        step(rank.trainer, case.rows)
        rank.save_staged(folder / f"{number}-staged")
    dist.barrier()
    ranks = {degrees: case.rank(degrees) for degrees in layouts}
    folders = sorted(folder.iterdir())
    return {(degrees, each.name): resumed(case, ranks[degrees], each) for degrees in layouts for each in folders}


def resumed(case, rank, folder):
    """Returns the state as it was loaded, and the weights after one more step."""
    assert rank.load(folder) == 1
    loaded = whole(training_state(rank.trainer))
    step(rank.trainer, case.rows)
    return loaded, whole(rank.trainer.trainable)


@pytest.mark.parametrize(
    ("experts", "settings", "layouts"),
    [
        (6, {}, [Degrees(4, 2, 2)]),
        pytest.param(4, {}, [Degrees(4, 2, 2), Degrees(4, 1, 4), Degrees(4, 4), Degrees(4)], marks=pytest.mark.long),
        pytest.param(2, {}, [Degrees(4, 1, 2), Degrees(4)], marks=pytest.mark.long),
        pytest.param(4, LORA, [Degrees(2, 2, 2), Degrees(2)], marks=pytest.mark.long),
    ],
)
def test_a_checkpoint_of_any_layout_resumes_in_any_other(model_of, tmp_path, experts, settings, layouts):
    case = Case(model_of("Qwen3-MoE", num_experts=experts), ROWS, 40, settings)
    alone = case.rank(Degrees())
    step(alone.trainer, ROWS)
    alone.save(tmp_path / "alone", 1)
    step(alone.trainer, ROWS)
    found = on_cpu_ranks(layouts[0].ranks, save_and_resume, case, layouts, tmp_path)
    on_one = {saved.name: resumed(case, case.rank(Degrees()), saved) for saved in tmp_path.iterdir()}
    assert len(found) == len(layouts) * len(on_one) == len(layouts) * (1 + 3 * len(layouts))
    for (_, name), (loaded, trained) in found.items():
        torch.testing.assert_close(loaded, on_one[name][0], atol=0, rtol=0)
        for each in (trained, on_one[name][1]):
            torch.testing.assert_close(each, whole(alone.trainer.trainable), atol=1e-5, rtol=0)
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "alone"), atol=1e-5, rtol=0)


def goes_on_from_the_release(degrees, folder):
    saved = RELEASED / "step-1"
    divided = {"context_parallel": degrees.context, "expert_parallel": degrees.expert, "offload": True}
    rank = Rank(config(model=str(saved), trainer={"lr": 1e-3} | divided), Hardware("cpu", "float32"))
    assert rank.load(saved) == 1
    step(rank.trainer, trainer.ROWS)
    rank.save(folder, 2)


def test_a_checkpoint_of_the_last_release_goes_on_divided_as_it_went_on_there(tmp_path):
    on_cpu_ranks(2, goes_on_from_the_release, Degrees(2, 2, 2), tmp_path)
    torch.testing.assert_close(weights(tmp_path), load_file(RELEASED / "step-2.safetensors"), atol=1e-5, rtol=0)


def test_ranks_that_share_experts_recompute_together():
    rows = [row([1] * 30), *(row([first] * 9) for first in range(2, 5))]

    def recomputed(degrees):
        return [[each.recompute for each in passes] for passes in Planner(8, degrees).shares(rows)]

    assert recomputed(Degrees(2)) == [[True, False], [False, False]]
    assert recomputed(Degrees(2, expert=2)) == [[True, False], [True, False]]


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "message"),
    [
        ("Qwen3", 4, {"context_parallel": 3}, "context_parallel = 3 must divide cluster.trainer_ranks, which is 4"),
        ("Qwen3-MoE", 1, {"expert_parallel": 2}, "expert_parallel = 2 must divide cluster.trainer_ranks, which is 1"),
        ("Qwen3", 8, {"context_parallel": 8}, "must divide the 4 attention heads"),
        ("Qwen3", 2, {"context_parallel": 2, "prefix_tree": False}, "needs trainer.prefix_tree"),
        ("Qwen3.5", 2, {"context_parallel": 2}, "cannot divide the linear_attention layers"),
        ("Qwen3", 2, {"expert_parallel": 2}, "needs a mixture of experts"),
        ("Qwen3-MoE", 3, {"expert_parallel": 3}, "must divide the 4 experts"),
    ],
)
def test_what_cannot_be_divided_is_refused_by_name(model_of, family, ranks, settings, message):
    args = config(model=model_of(family), trainer=settings)
    with pytest.raises(UsageError, match=message):
        check_degrees(args, Degrees.of(args, ranks))


def test_a_teacher_must_allow_the_division_too(model_of):
    args = config(model=model_of("Qwen3"), teacher={"model": model_of("Qwen3.5")}, trainer={"context_parallel": 2})
    with pytest.raises(UsageError, match="linear_attention"):
        check_degrees(args, Degrees.of(args, 2))


def test_attention_that_takes_no_mask_is_not_divided(tmp_path):
    args = config(model=make_tiny_model(tmp_path, "gemma2"), trainer={"context_parallel": 2})
    with pytest.raises(UsageError, match=r"context_parallel cannot divide .* takes no custom mask"):
        choose_packing(args, torch.device("cpu"))
