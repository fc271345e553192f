import numpy as np
import pytest
import torch

from harness.models import loading
from harness.models.cpu_linear import OneDnnLinear, TransposedLinear, replace_linear
from tests.helpers.support import make_tiny_model
from tests.helpers.trainer import gradient, make_trainer, row

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def with_operators(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, {event.name for event in profile.events()}


@pytest.mark.parametrize("settings", [{}, {"activation_checkpointing": True}, {"lora": {"rank": 4}}], ids=str)
def test_onednn_gives_the_trainer_the_same_gradient(tmp_path, monkeypatch, settings):
    model = make_tiny_model(tmp_path, hidden_size=256, intermediate_size=256)
    rows = [row(tokens) for tokens in np.random.default_rng(0).integers(0, 250, (2, 100)).tolist()]

    def gradient_when(is_faster):
        monkeypatch.setattr(loading, "faster_linear", lambda: OneDnnLinear if is_faster else None)
        trainer = make_trainer(model, **settings)
        (_, found), operators = with_operators(lambda: gradient(trainer, rows))
        assert ("aten::mkldnn_linear_backward" in operators) == is_faster
        return found

    plain = gradient_when(False)
    assert (gradient_when(True) - plain).norm() / plain.norm() < 1e-5


@pytest.mark.parametrize(
    ("shape", "dtype", "is_onednn"),
    [
        ((2, 3, 256), torch.float32, True),
        ((256,), torch.float32, False),
        ((0, 256), torch.float32, False),
        ((2, 3, 256), torch.bfloat16, False),
    ],
)
@torch.inference_mode()
def test_a_layer_takes_any_input_and_follows_its_weights(shape, dtype, is_onednn):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 300, dtype=dtype)
    replace_linear(layer, OneDnnLinear)
    rows = torch.randn(shape, dtype=dtype)
    layer(rows)
    layer.weight.mul_(2)
    found, operators = with_operators(lambda: layer(rows))
    assert ("aten::mkldnn_linear" in operators) == is_onednn
    torch.testing.assert_close(found, torch.nn.functional.linear(rows, layer.weight, layer.bias))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("shape", "is_transposed"), [((2, 8, 256), True), ((256,), False), ((1, 512, 256), False)])
@torch.inference_mode()
def test_a_transposed_product_gives_the_same_rows(shape, is_transposed, bias):
    layer = torch.nn.Linear(256, 300, bias)
    replace_linear(layer, TransposedLinear)
    rows = torch.randn(shape)
    found, operators = with_operators(lambda: layer(rows))
    assert ("aten::linear" not in operators) == is_transposed and found.is_contiguous()
    torch.testing.assert_close(found, torch.nn.functional.linear(rows, layer.weight, layer.bias))
