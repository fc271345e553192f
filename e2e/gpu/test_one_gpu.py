"""These need neither SGLang nor a download."""

import gc
import shutil

import pytest
import torch
import transformers

from e2e.simulated import is_simulated
from harness.hardware.devices import Hardware
from harness.trainer.memory_plan import plan_memory
from harness.trainer.speed import peak_flops
from tests.helpers import vision_checks
from tests.helpers.gpu import error
from tests.helpers.seeing import KINDS, make_seeing
from tests.helpers.shapes import shape_of
from tests.helpers.support import config, make_tiny_model, metrics, open_learner, probe, run_command, weights
from tests.helpers.trainer import row, step

pytestmark = pytest.mark.gpus(1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("model"), head_dim=64, max_position_embeddings=65536)


@pytest.mark.silicon("it computes with real widths, and reports a speed")
@pytest.mark.parametrize("shape", ["Qwen/Qwen3-0.6B", "Qwen/Qwen3-30B-A3B"])
@pytest.mark.parametrize(
    "settings", [{}, {"activation_checkpointing": True, "lora": {"rank": 8}}], ids=["full", "lora"]
)
async def test_a_step_fits_its_plan_and_reports_its_speed(tmp_path, shape, settings, record_property):
    model = shape_of(shape, tmp_path, num_hidden_layers=2)
    shaped = transformers.AutoConfig.from_pretrained(model)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(shaped).save_pretrained(model)
    planned = plan_memory(config(model=model, trainer=settings), Hardware("cuda", "bfloat16"), None).peak
    gc.collect()
    before = torch.cuda.memory_allocated()
    async with open_learner(model, device="cuda", trainer=settings) as learner:
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            report = await step(learner, [row([first] * 2049) for first in range(16)])
    record_property("peak over plan", share := (torch.cuda.max_memory_allocated() - before) / planned)
    assert share < 1.1
    assert report["train/tokens_per_s"] > 0 and ("train/mfu" in report) == bool(peak_flops(torch.device("cuda")))


def test_check_passes_on_this_node(model, tmp_path, capsys):
    assert (
        run_command(
            "check", tmp_path, {"model": model, "env": probe({"reward": "parity"}), "sampling": {"max_tokens": 8}}
        )
        == 0
    )
    assert torch.cuda.get_device_name() in capsys.readouterr().out


OVERLAPPED_LORA = {"max_staleness": 1, "trainer": {"lr": 1e-3, "lora": {"rank": 4}, "activation_checkpointing": True}}


@pytest.mark.parametrize(
    ("dtype", "tolerance", "settings"),
    [
        pytest.param("float32", 1e-3, {}, id="float32"),
        pytest.param("bfloat16", 5e-2, {}, id="bfloat16", marks=pytest.mark.quick),
        pytest.param("float32", 1e-3, OVERLAPPED_LORA, id="float32, overlapped LoRA"),
        pytest.param("bfloat16", 5e-2, OVERLAPPED_LORA, id="bfloat16, overlapped LoRA"),
    ],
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


@pytest.mark.parametrize("kind", KINDS)
async def test_the_embedded_engine_sees_what_the_trainer_sees(tmp_path, kind):
    settings = {"model": make_seeing(tmp_path / "model", kind), "device": "cuda", "dtype": "float32"}
    settings |= {"vision": {"enabled": True, "train": True}, "trainer": {"lr": 3e-3}}
    await vision_checks.check_training(settings, tmp_path, 1e-3)


@pytest.mark.parametrize("prefix_tree", [True, False], ids=["trees", "rows"])
def test_a_step_is_rebuilt_in_bfloat16(tmp_path, prefix_tree, record_property):
    """cuDNN sums the gradient of a row that goes alone in no fixed order, which the rebuild's checks must allow."""
    model = make_tiny_model(tmp_path / "model", head_dim=64, max_position_embeddings=65536)
    words = 1 if is_simulated() else 800
    settings = {"model": model, "device": "cuda", "steps": 8, "checkpoint_interval": 7, "sampling": {"max_tokens": 8}}
    settings |= {"env": probe({"reward": "parity"}, taskset={"prompt": "Task " * words}), "rollout_workers": 0}
    settings["trainer"] = {"lr": 1e-3, "prefix_tree": prefix_tree}
    assert run_command("train", tmp_path, settings) == 0
    trained = weights(shutil.move(tmp_path / "run/checkpoints/step-7", tmp_path))
    assert run_command("train", tmp_path / "fork", settings, f"--resume-from={tmp_path}/run:7") == 0
    start, rebuilt = weights(model), weights(tmp_path / "fork/run/checkpoints/step-7")
    moved = [torch.cat([(each[name].float() - start[name]).flatten() for name in start]) for each in (rebuilt, trained)]
    record_property("error", found := error(*moved))
    assert found < 0.1
