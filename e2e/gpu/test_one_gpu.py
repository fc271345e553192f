"""These need neither SGLang nor a download."""

import random

import pytest
import torch

from harness.models.hardware import Hardware
from harness.train.trainer import Trainer
from tests.support import config, make_tiny_model, metrics, probe, run_command
from tests.train.test_trainer import gradient, row

pytestmark = pytest.mark.gpus(1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("model"), head_dim=64, max_position_embeddings=65536)


def group(shared, own):
    rng = random.Random(0)
    prompt = rng.choices(range(256), k=shared)
    return [row(prompt + rng.choices(range(256), k=own), [0] * shared + [1] * own, advantage=i - 3.5) for i in range(8)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 5e-2)])
def test_flex_attention_gives_the_gradient_of_the_rows(model, dtype, tolerance):
    def trainer(**settings):
        args = config(model=model, trainer={"clip_low": 1, "clip_high": 1e9, **settings})
        return Trainer(args, Hardware("cuda", dtype))

    tree = trainer()
    assert tree.shares_prefixes
    (_, found), (_, expected) = (
        gradient(tree, group(300, 70)),
        gradient(trainer(prefix_tree=False), group(300, 70)),
    )
    assert (found - expected).norm() <= tolerance * expected.norm()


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
