"""What stops a step that would train wrongly, and the settings that decide its precision."""

import pytest
import torch

from e2e.conformance import open_pair, sample_rows
from harness.errors import RunError
from harness.hardware.devices import Hardware
from harness.trainer.packing import pack
from harness.trainer.trainer import Trainer
from tests.helpers.families import make_family
from tests.helpers.passes import share
from tests.helpers.support import config, make_tiny_model, open_learner, weights
from tests.helpers.trainer import ROWS, gradient, make_trainer, row, step


def without_backward(module):
    """As an inference kernel does, it gives the right numbers, and no way back."""
    module.register_forward_hook(lambda _, __, output: output.detach())


@pytest.mark.parametrize(
    ("settings", "layer", "named"),
    [
        ({}, "self_attn.q_norm", "layers.1.self_attn.q_proj.weight, model.layers.1.self_attn.q_norm.weight took"),
        ({"activation_checkpointing": True}, "mlp.act_fn", "layers.1.mlp.gate_proj.weight took"),
        ({"lora": {"rank": 2}}, "mlp.act_fn", "layers.1.mlp.gate_proj.lora_A"),
    ],
)
async def test_a_parameter_that_got_no_gradient_ends_the_step_by_name(tiny_model, settings, layer, named):
    async with open_learner(tiny_model, trainer=settings) as learner:
        without_backward(learner.rank.trainer.model.get_submodule(f"model.layers.1.{layer}"))
        with pytest.raises(RunError, match=f"{named}.* no gradient"):
            await step(learner, ROWS)
        assert not any(learner.rank.trainer.optimizer.steps.values())


def test_a_layer_that_took_no_part_needs_no_gradient(tiny_model):
    trainer = make_trainer(tiny_model)
    trainer.backward(share(trainer, ROWS), 0)
    trainer.discard_gradient()
    block = trainer.model.model.layers[1]
    block.mlp.forward = torch.zeros_like
    with pytest.raises(RunError, match=r"^model.layers.1.post_attention_layernorm.weight took part"):
        trainer.backward(share(trainer, ROWS), 0)
    assert block.mlp.up_proj.weight.grad is None


def test_the_gradient_of_an_experts_bias_survives_a_long_row_in_bfloat16(tmp_path):
    model = make_family(tmp_path, "gpt-oss")
    found = []
    for dtype in ("float32", "bfloat16"):
        trainer = Trainer(config(model=model, trainer={"clip_low": 1, "clip_high": 1e9}), Hardware("cpu", dtype))
        trainer.backward(share(trainer, [row([7] * 2048)]), 0)
        found.append(trainer.trainable["model.layers.1.mlp.experts.down_proj_bias"].grad)
    assert (found[1] - found[0]).norm() < 0.05 * found[0].norm()


@pytest.mark.parametrize(("settings", "moved"), [({}, 1e-3), ({"eps": 1e3}, 0)])
async def test_adams_epsilon_is_a_setting(tiny_model, settings, moved):
    async with open_learner(tiny_model, trainer={"lr": 1e-3, **settings}) as learner:
        await step(learner, ROWS)
    change = learner.rank.trainer.trainable["lm_head.weight"] - weights(tiny_model)["lm_head.weight"]
    assert change.abs().max().item() == pytest.approx(moved, abs=1e-5)


@pytest.fixture(scope="module")
def large_logits(tmp_path_factory):
    """Its logits are near 60, where bfloat16 counts in quarters, and only their differences matter."""
    from safetensors.torch import save_file

    model = make_tiny_model(tmp_path_factory.mktemp("model"))
    tensors = {name: tensor.clone() for name, tensor in weights(model).items()}
    tensors["model.embed_tokens.weight"][:, 0] = 30
    tensors["lm_head.weight"][:, 0] = 8
    save_file(tensors, f"{model}/model.safetensors", {"format": "pt"})
    return model


def test_float32_logits_take_the_output_layers_rounding_out_of_the_trainer(large_logits):
    def scored(dtype, **settings):
        args = config(model=large_logits, trainer={"clip_low": 1, "clip_high": 1e9}, **settings)
        trainer = Trainer(args, Hardware("cpu", dtype))
        rows = [row(list(range(100)))]
        return trainer.score(pack(rows), trainer.scorer).logprobs.detach(), gradient(trainer, rows)[1]

    exact, rounded, wide = scored("float32"), scored("bfloat16"), scored("bfloat16", float32_logits=True)
    assert (wide[0] - exact[0]).abs().mean() < 0.2 * (rounded[0] - exact[0]).abs().mean()
    assert (wide[1] - exact[1]).norm() < (rounded[1] - exact[1]).norm()
    torch.testing.assert_close(scored("float32", float32_logits=True), exact, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("engine", ["embedded", pytest.param("sglang", marks=pytest.mark.long)])
async def test_with_float32_logits_engine_and_trainer_agree(large_logits, tmp_path, engine):
    """Either side's rounding alone would make a gap of 0.06."""
    settings = {"model": large_logits, "device": "cpu", "dtype": "bfloat16", "engine": {"type": engine}}
    settings["float32_logits"] = True
    async with open_pair(settings, tmp_path) as (serving, learner):
        assert (await learner.measure(await sample_rows(serving, settings)))["train/logprob_gap"] < 0.02
