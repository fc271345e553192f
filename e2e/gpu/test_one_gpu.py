"""These need neither SGLang nor a download."""

import gc
import random

import pytest
import torch
import transformers

from e2e.conformance import packing_of
from e2e.gpu.shapes import make_gpu_family
from harness.jobs.memory import HEADROOM, plan_memory
from harness.models.gpus import visible_gpus
from harness.models.hardware import Hardware
from harness.train.speed import peak_flops
from harness.train.trainer import Trainer
from tests.families import FAMILIES
from tests.shapes import shape_of
from tests.support import config, make_tiny_model, metrics, open_learner, probe, run_command
from tests.train.test_trainer import gradient, row, step

pytestmark = pytest.mark.gpus(1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("model"), head_dim=64, max_position_embeddings=65536)


def group(shared, own):
    rng = random.Random(0)
    prompt = rng.choices(range(256), k=shared)
    return [row(prompt + rng.choices(range(256), k=own), [0] * shared + [1] * own, advantage=i - 3.5) for i in range(8)]


def cuda_trainer(model, dtype="bfloat16", **settings):
    return Trainer(config(model=model, trainer={"clip_low": 1, "clip_high": 1e9, **settings}), Hardware("cuda", dtype))


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_rows_give_the_gradient_that_they_give_alone(tmp_path, family):
    """FlexAttention with windows and sinks, grouped experts, and recurrent layers."""
    model = make_gpu_family(tmp_path, family)
    assert cuda_trainer(model).packing.name.lower() == packing_of(family)
    _, exact = gradient(cuda_trainer(model, "float32", prefix_tree=False), group(300, 70))

    def error(dtype, **settings):
        return (gradient(cuda_trainer(model, dtype, **settings), group(300, 70))[1] - exact).norm() / exact.norm()

    assert error("float32") <= 1e-3
    # Rounding changes which experts are chosen, so bfloat16's error depends on the family.
    assert error("bfloat16") <= 2 * error("bfloat16", prefix_tree=False)


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3-MoE", "Qwen3.5", "Gemma 3"])
def test_compiled_layers_give_the_same_gradient(tmp_path, family):
    model = make_gpu_family(tmp_path, family)
    trainers = [cuda_trainer(model, "float32", compile=on, activation_checkpointing=on) for on in (True, False)]
    found, expected = (gradient(trainer, group(300, 70))[1] for trainer in trainers)
    assert (found - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("shape", ["Qwen/Qwen3-0.6B", "Qwen/Qwen3-30B-A3B"])
@pytest.mark.parametrize(
    "settings", [{}, {"activation_checkpointing": True, "lora": {"rank": 8}}], ids=["full", "lora"]
)
async def test_a_step_fits_its_plan_and_reports_its_speed(tmp_path, shape, settings):
    model = shape_of(shape, tmp_path, num_hidden_layers=2)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model)).save_pretrained(model)
    planned = plan_memory(config(model=model, trainer=settings), Hardware("cuda", "bfloat16"), visible_gpus()[0]).peak
    gc.collect()
    before = torch.cuda.memory_allocated()
    async with open_learner(model, device="cuda", trainer=settings) as learner:
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            report = await step(learner, [row([first] * 2049) for first in range(16)])
    assert torch.cuda.max_memory_allocated() - before < planned * (1 + HEADROOM)
    assert report["train/tokens_per_s"] > 0 and ("train/mfu" in report) == bool(peak_flops(torch.device("cuda")))


def test_check_passes_on_this_node(model, tmp_path, capsys):
    assert (
        run_command(
            "check", tmp_path, {"model": model, "env": probe({"reward": "parity"}), "sampling": {"max_tokens": 8}}
        )
        == 0
    )
    assert torch.cuda.get_device_name() in capsys.readouterr().out


def test_memory_is_not_quadratic(model):
    trainer = Trainer(config(model=model, trainer={"micro_batch_tokens": 65536}), Hardware("cuda", "bfloat16"))
    torch.cuda.reset_peak_memory_stats()
    trainer.backward(group(32_000, 4000), 0)
    trainer.update()
    assert torch.cuda.max_memory_allocated() < 64_000**2 / 2  # Half of what a dense mask alone would take.


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 5e-2)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_staleness": 1, "trainer": {"lr": 1e-3, "lora": {"rank": 4}, "activation_checkpointing": True}},
    ],
    ids=["plain", "overlapped LoRA"],
)
def test_the_embedded_engine_trains_and_resumes(model, tmp_path, dtype, tolerance, settings):
    base = {
        "model": model,
        "device": "cuda",
        "dtype": dtype,
        "env": probe({"reward": "parity"}, followups=["More"]),
    }
    settings = base | {"sampling": {"max_tokens": 32}, "trainer": {"lr": 1e-3}} | settings
    assert run_command("train", tmp_path, settings, "--steps", "2") == 0
    assert run_command("train", tmp_path, settings, "--steps", "4", "--resume") == 0
    lines = metrics(tmp_path / "run")
    assert [line["train/skipped"] for line in lines] == [0] * 4
    assert lines[2]["train/logprob_gap"] < tolerance
