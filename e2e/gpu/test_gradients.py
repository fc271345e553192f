"""The trainer's gradient on CUDA, against the CPU's with each row alone."""

import functools

import numpy as np
import pytest
import torch

from e2e.conformance import packing_of
from e2e.simulated import is_simulated
from harness.state import ROUTED_EXPERTS
from harness.trainer.packing import pack
from tests.helpers.families import FAMILIES
from tests.helpers.gpu import error, gradient, group, make_gpu_family, make_trainer, on_ranks
from tests.helpers.seeing import make_seeing

pytestmark = pytest.mark.gpus(1)

FLOAT32 = 1e-5 if is_simulated() else 1e-3
"""A card's kernels sum in another order, and some of them in TF32."""
QUICK = ("Qwen3-MoE", "Gemma 3")
ALL = [*FAMILIES, "qwen3_5_moe", "qwen3_vl_moe", "qwen2_5_vl", "idefics3", "smolvlm"]
EACH_FAMILY = [pytest.param(family, marks=[pytest.mark.quick] * (family in QUICK)) for family in ALL]
LORA = {"lora": {"rank": 4}, "kl_coef": 0.1, "activation_checkpointing": True}


def batch():
    """At 330 tokens a pass, two ranks get two passes and one: trees, and a row alone."""
    return [*group(200, 60, 2), *group(200, 60, 2, seed=1), *group(100, 150, 1, seed=2)]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(family):
        return (make_gpu_family if family in FAMILIES else make_seeing)(tmp_path_factory.mktemp("model"), family)

    return make


@functools.cache
def exact(model):
    return gradient(make_trainer(model, "cpu", "float32", prefix_tree=False), batch())


def on_cuda(model, dtype="float32", **settings):
    return gradient(make_trainer(model, "cuda", dtype, micro_batch_tokens=330, **settings), batch())


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_one_rank_gives_the_cpus_gradient(model_of, family, record_property):
    """FlexAttention with windows and sinks, grouped experts, and recurrent layers."""
    model = model_of(family)
    assert make_trainer(model, "cuda", "float32").packing.name.lower() == packing_of(family)
    record_property("error", found := error(on_cuda(model), exact(model)))
    assert found <= FLOAT32


def each_on_cuda(models, settings):
    return [on_cuda(model, **settings) for model in models]


@pytest.mark.parametrize(
    "families", [pytest.param(QUICK, marks=pytest.mark.quick), sorted({*ALL} - {*QUICK})], ids=["two", "the rest"]
)
def test_two_ranks_give_the_cpus_gradient_offline(model_of, families, record_property):
    models = list(map(model_of, families))
    first, _ = on_ranks(2, each_on_cuda, models, {})
    errors = {family: error(found, exact(model)) for family, model, found in zip(families, models, first, strict=True)}
    record_property("error", errors)
    assert max(errors.values()) <= FLOAT32, errors


def test_two_ranks_give_the_cpus_gradient_of_an_adapter_on_experts(model_of):
    models = [model_of("Qwen3-MoE"), model_of("gpt-oss")]
    for model, found in zip(models, on_ranks(2, each_on_cuda, models, LORA)[0], strict=True):
        assert error(found, gradient(make_trainer(model, "cpu", "float32", **LORA), batch())) <= FLOAT32


@pytest.mark.parametrize("family", FAMILIES)
def test_packing_adds_nothing_to_the_rounding_of_bfloat16(model_of, family):
    model = model_of(family)
    packed, alone = (error(on_cuda(model, "bfloat16", prefix_tree=tree), exact(model)) for tree in (True, False))
    assert packed <= 2 * alone


def with_routes(model, rows):
    """Gives each row the experts that the model chooses for it in float32."""
    trainer, chosen = make_trainer(model, "cpu", "float32", prefix_tree=False), []
    for module in trainer.model.modules():
        if type(module).__name__.endswith("TopKRouter"):
            module.register_forward_hook(lambda _, __, output: chosen.append(output[2].numpy() + 1))
    for row in rows:
        with torch.no_grad():
            trainer.score(pack([row]), trainer.scorer)
        row.streams[ROUTED_EXPERTS] = np.pad(np.stack(chosen, 1), ((0, 1), (0, 0), (0, 0))).astype(np.uint8)
        chosen.clear()
    return rows


@pytest.mark.parametrize("family", ["gpt-oss", "Qwen3-MoE"])
def test_with_the_same_experts_a_mixture_rounds_as_a_dense_model_does(model_of, family, record_property):
    """Left to itself, bfloat16 sends a few tokens in a thousand to another expert, and has that model's gradient."""
    model = model_of(family)
    rows = with_routes(model, group(200, 60))
    expected = gradient(make_trainer(model, "cpu", "float32"), rows)
    found = gradient(make_trainer(model, "cuda", "bfloat16", routing_replay=True), rows)
    free = gradient(make_trainer(model, "cuda", "bfloat16"), group(200, 60))
    record_property("error with the same experts, and with its own", [error(found, expected), error(free, expected)])
    assert error(found, expected) < 0.03


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3-MoE", "Qwen3.5", "Gemma 3"])
def test_compiled_layers_give_the_same_gradient(model_of, family):
    model = model_of(family)
    assert error(on_cuda(model, compile=True, activation_checkpointing=True), exact(model)) <= FLOAT32


def test_float32_logits_are_the_same_on_cuda(model_of):
    trainers = [make_trainer(model_of("Qwen3"), on, "bfloat16", {"float32_logits": True}) for on in ("cuda", "cpu")]
    assert error(*(gradient(trainer, batch()) for trainer in trainers)) < 0.05
    with torch.autocast("cuda", torch.bfloat16):
        assert trainers[0].model.lm_head(torch.ones(1, 64, device="cuda")).dtype == torch.float32


def test_the_entropys_gradient_is_the_cpus(model_of, record_property):
    model, bonus = model_of("Qwen3"), {"entropy_coef": 10.0}
    expected = gradient(make_trainer(model, "cpu", "float32", **bonus), batch())
    record_property("error", found := error(on_cuda(model, **bonus), expected))
    assert found <= FLOAT32 < error(exact(model), expected)


@pytest.mark.silicon("only a card's kernels can race")
@pytest.mark.parametrize("family", ["Qwen3", "Qwen3-MoE"])
def test_a_tree_gives_the_same_gradient_twice(tmp_path, family):
    """The vocabulary is large, as torch sums the gradient of a small one in no fixed order."""
    trainer = make_trainer(make_gpu_family(tmp_path, family, vocab_size=32_768), "cuda", "bfloat16")
    np.testing.assert_array_equal(*(gradient(trainer, group(2000, 2000)) for _ in range(2)))


def test_a_teachers_gradient_is_the_cpus(model_of, tmp_path):
    teacher = {"teacher": {"model": make_gpu_family(tmp_path, "Qwen3", num_hidden_layers=1), "coef": 10.0}}
    found, expected = (
        gradient(make_trainer(model_of("Qwen3"), on, "float32", teacher), batch()) for on in ("cuda", "cpu")
    )
    assert error(found, expected) <= FLOAT32 < error(exact(model_of("Qwen3")), expected)
