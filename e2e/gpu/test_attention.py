"""Attention on CUDA stays fused, is compiled once for all sizes, and its kernels are right."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from harness.hardware.devices import Hardware
from harness.models.trees import Layer, masked_attention
from harness.trainer import attention
from harness.trainer.packing import pack
from tests.helpers.gpu import WeightlessTrainer, error, group, make_gpu_family, make_trainer, on_ranks
from tests.helpers.passes import share
from tests.helpers.support import config

pytestmark = [pytest.mark.gpus(1), pytest.mark.filterwarnings("error:flex_attention called without")]


def graphs_after_each_step(trainer):
    torch._dynamo.reset()
    counters.clear()
    counts = []
    for step, (trained, scored) in enumerate([(30, 150), (150, 30), (300, 300), (150, 30), (40, 150)]):
        trainer.backward(share(trainer, group(100 + step, trained, seed=step)), 0)
        trainer.logprob_gap(share(trainer, group(90, scored, seed=step)), 0)
        counts.append(counters["stats"]["unique_graphs"])
    return counts


@pytest.mark.quick
def test_a_student_and_a_teacher_of_another_shape_compile_only_in_the_first_step(tmp_path):
    """The student's attention has a graph with gradients and one without, the teacher's one, and the softmax two."""
    model = make_gpu_family(tmp_path / "model", "Gemma 3", head_dim=16, num_attention_heads=2, num_key_value_heads=1)
    teacher = make_gpu_family(tmp_path / "teacher", "Gemma 3", head_dim=32, num_attention_heads=2)
    trainer = make_trainer(model, "cuda", "bfloat16", {"teacher": {"model": teacher}})
    assert graphs_after_each_step(trainer) == [5] * 5


def test_compiled_layers_share_their_graphs(tmp_path):
    def graphs(layers):
        model = make_gpu_family(tmp_path / str(layers), "Qwen3", head_dim=16, num_hidden_layers=layers)
        return graphs_after_each_step(make_trainer(model, "cuda", "bfloat16", compile=True))

    few = graphs(2)
    assert graphs(4) == few and few[-1] == few[1]


def test_attention_that_cannot_be_compiled_ends_the_step(tiny_model, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(attention, "MAX_GRAPHS", 1)
    trainer = make_trainer(tiny_model, "cuda", "bfloat16")
    trainer.backward(share(trainer, group(20, 20)), 0)
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        trainer.logprob_gap(share(trainer, group(20, 20)), 0)


class FusedSizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name().startswith("aten::_scaled_dot_product") and "backward" not in operator.name():
            self.sizes.add(args[0].shape[2])
        return operator(*args, **kwargs or {})


def test_rows_that_go_alone_reach_the_causal_kernel_in_few_sizes(tmp_path):
    trainer = make_trainer(make_gpu_family(tmp_path, "Qwen3"), "cuda", "bfloat16")
    # torch compiles nothing under a dispatch mode, and the fused softmax refuses to fall back unasked.
    with torch.compiler.set_stance("force_eager"), FusedSizes() as seen:
        for own in (30, 100, 400, 600, 700):
            trainer.backward(share(trainer, group(10, own, size=1)), 0)
    assert seen.sizes == {512, 1024}


def kernel_errors(window, has_sinks):
    """Of the output and of each gradient, at two sizes."""
    torch.manual_seed(0)
    errors = []
    for shared, own, size in ((270, 50, 512), (300, 150, 1024)):
        tree = pack(group(shared, own))
        ends = torch.from_numpy(np.append(tree.ends, np.arange(len(tree.ends), size) + 1))
        positions = torch.from_numpy(np.pad(tree.positions, (0, size - len(tree.ends))))
        index = torch.arange(size)
        sees = (index <= index[:, None]) & (index[:, None] < ends) & (positions[:, None] - positions < (window or size))
        inputs = [*(torch.randn(1, size, heads, 16).transpose(1, 2) for heads in (2, 1, 1)), torch.randn(2)]
        weights = torch.randn(1, 2, size, 16)
        results = []
        for device in ("cuda", "cpu"):
            *tensors, sinks = (each.to(device, copy=True).requires_grad_() for each in inputs)
            layer = Layer(None, 0.25, window, sinks if has_sinks else None)
            if device == "cuda":
                output = attention.flex_tree_attention(ends.cuda(), positions.cuda())(layer, *tensors)
            else:
                output = masked_attention(layer, *tensors, sees)
            gradients = torch.autograd.grad(output, tensors + [sinks] * has_sinks, weights.to(device))
            results.append([each.detach().cpu().numpy() for each in (output, *gradients)])
        errors += map(error, *results)
    return errors, counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (200, True)], ids=["full", "window and sinks"])
def test_inductors_kernels_are_masked_attention(window, has_sinks, record_property):
    [(errors, graphs)] = on_ranks(1, kernel_errors, window, has_sinks, kernels="interpreted")
    record_property("error", max(errors))
    assert max(errors) < 1e-5 and graphs == 1


def peak_of_attention(heads, key_heads, width, window, has_sinks, dtype):
    size = 32_768
    tensors = [
        torch.zeros(1, size, count, width, dtype=dtype, device="cuda").transpose(1, 2).requires_grad_()
        for count in (heads, key_heads, key_heads)
    ]
    layer = Layer(None, width**-0.5, window, torch.zeros(heads).cuda().requires_grad_() if has_sinks else None)
    attend = attention.flex_tree_attention(torch.full((size,), size).cuda(), torch.arange(size).cuda())
    attend(layer, *tensors).sum().backward()
    return torch.cuda.max_memory_allocated() / tensors[0].nbytes


PUBLISHED_HEADS = {
    "Qwen3": (32, 8, 128, None, False, torch.bfloat16),
    "Qwen3 in float32": (32, 8, 128, None, False, torch.float32),
    "Gemma 3 and Qwen3.5": (8, 4, 256, 1024, False, torch.bfloat16),
    "gpt-oss": (64, 8, 64, 128, True, torch.bfloat16),
}


@pytest.mark.parametrize("heads", PUBLISHED_HEADS)
def test_the_kernels_for_real_heads_fit_a_card_in_linear_memory(heads):
    """A dense matrix of scores would take 128 times the queries' memory, or more."""
    assert on_ranks(1, peak_of_attention, *PUBLISHED_HEADS[heads], kernels="shapes")[0] < 12


def peak_of_a_long_pass(model, dtype, shared, own, size):
    trainer = WeightlessTrainer(config(model=model, trainer={"micro_batch_tokens": 65_536}), Hardware("cuda", dtype))
    trainer.backward(share(trainer, group(shared, own, size)), 0)
    trainer.update()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(
    "case", [("bfloat16", 32_000, 4000, 8), ("float32", 32_000, 32_000, 1)], ids=["a tree", "a row in float32"]
)
def test_memory_is_not_quadratic(tmp_path, case):
    [peak] = on_ranks(1, peak_of_a_long_pass, make_gpu_family(tmp_path, "Qwen3"), *case, kernels="shapes")
    assert peak < 64_000**2 / 2  # Half of what a dense mask alone would take.
