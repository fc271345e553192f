"""What the trainer does differently by model family. `e2e/conformance.py` holds each against SGLang."""

import functools
import json
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from harness.hardware.devices import Hardware
from harness.models.loading import load_model
from harness.state import ROUTED_EXPERTS
from harness.trainer import scorer
from harness.trainer import trainer as trainer_module
from harness.trainer.packing import Packing, pack
from harness.trainer.trainer import Trainer
from tests.helpers.families import make_family
from tests.helpers.forking import Forked, finished
from tests.helpers.passes import plan, share
from tests.helpers.support import config, make_tiny_model, open_learner, probe, run_command, weights
from tests.helpers.trainer import ROWS, gradient, make_trainer, plain_logprobs, row, step

LONG_ROWS = [row([*range(20), *[i] * (i - 20)], advantage=i - 25.5) for i in range(22, 30)]


@pytest.mark.parametrize(
    ("kind", "options", "packing"),
    [
        ("mistral", {"sliding_window": 2}, Packing.TREES),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, Packing.ROWS),
        ("gemma2", {"sliding_window": 2, "final_logit_softcapping": 1.0}, Packing.NONE),
        ("mamba", {}, Packing.ROWS),
        ("bloom", {}, Packing.NONE),
    ],
)
def test_a_model_is_packed_as_densely_as_is_exact(tmp_path, caplog, kind, options, packing):
    model = make_tiny_model(tmp_path, kind, **options)
    trainer = make_trainer(model)
    assert trainer.packing is packing and ("row by row" in caplog.text) == (packing is Packing.NONE)
    plain = load_model(model, torch.float32)
    with torch.no_grad():
        gap = torch.cat([(plain_logprobs(plain, each) + 5.5).abs() for each in ROWS]).mean().item()
    assert trainer.backward(share(trainer, ROWS), 0)["train/logprob_gap"] == pytest.approx(gap, abs=1e-4)


def test_the_kernels_of_linear_attention_replace_no_model(tmp_path):
    pytest.importorskip("fla.ops.gated_delta_rule")  # transformers imports it with any hybrid.
    model = load_model(make_tiny_model(tmp_path, "mamba"), torch.float32)
    assert type(model).__module__ == "transformers.models.mamba.modeling_mamba"


def test_a_hybrid_trains_many_rows_in_one_pass(tmp_path):
    trainer = make_trainer(make_family(tmp_path, "Qwen3.5"))
    passes = []
    trainer.scorer.register_forward_hook(lambda *_: passes.append(1))
    trainer.backward(share(trainer, LONG_ROWS), 0)
    assert len(passes) == 1


@pytest.mark.parametrize("family", ["Qwen3.5", "gpt-oss", "Qwen3-MoE"])
def test_checkpointing_changes_no_gradient(tmp_path, family):
    model = make_family(tmp_path, family)
    found, expected = (gradient(make_trainer(model, activation_checkpointing=on), LONG_ROWS)[1] for on in (True, False))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "backend", [pytest.param("aot_eager", marks=pytest.mark.slow), pytest.param("inductor", marks=pytest.mark.long)]
)
def test_compiled_layers_give_the_same_gradient(tmp_path, monkeypatch, backend):
    model = make_family(tmp_path, "Gemma 3")
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counting))
    torch.compiler.reset()
    _, found = gradient(make_trainer(model, compile=True, activation_checkpointing=True), LONG_ROWS)
    torch.testing.assert_close(found, gradient(make_trainer(model), LONG_ROWS)[1], atol=1e-5, rtol=1e-3)
    assert graphs


def test_the_output_layers_gradient_is_summed_in_float32(tiny_model, monkeypatch):
    """Each of the 64 chunks has the same gradient, whose sum bfloat16 would round at every step."""

    def of_the_head(copies):
        trainer = Trainer(config(model=tiny_model), Hardware("cpu", "bfloat16"))
        trainer.backward(share(trainer, [row([1, 2, 3, 4, 5])] * copies), 0)
        return trainer.model.lm_head.weight.grad

    monkeypatch.setitem(scorer.LOGITS_PER_CHUNK, "cpu", 4 * 265)
    assert (of_the_head(64) - of_the_head(1)).norm() < 1e-5 * of_the_head(1).norm()


async def test_a_float32_router_bias_stays_float32(tmp_path):
    model = make_family(tmp_path / "model", "GLM-4 MoE")
    router = {f"model.layers.1.mlp.gate.{name}" for name in ("weight", "e_score_correction_bias")}
    narrowed = {name: tensor if name in router else tensor.bfloat16() for name, tensor in weights(model).items()}
    save_file(narrowed, Path(model, "model.safetensors"), {"format": "pt"})
    async with open_learner(model, dtype="bfloat16") as learner:
        await learner.save(tmp_path / "saved")
        [bucket] = await learner.buckets("bfloat16")
    torch.testing.assert_close(weights(tmp_path / "saved"), narrowed, atol=0, rtol=0)
    assert {name for name, spec in bucket.items() if spec.dtype == "float32"} == router


def test_rows_share_only_tokens_that_were_routed_alike():
    rows = [row([1, 2, 3, 4, 5, last]) for last in (6, 7)]
    for each in rows:
        each.streams[ROUTED_EXPERTS] = np.ones((6, 2, 2), np.uint8)
    assert len(pack(rows).tokens) == 5
    rows[1].streams[ROUTED_EXPERTS][3, 1, 0] = 2
    assert len(pack(rows).tokens) == 5 + 2


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "awq"])
def test_a_quantised_checkpoint_is_refused(tmp_path, capsys, method):
    path = Path(make_tiny_model(tmp_path / "model"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": method}}))
    assert run_command("train", tmp_path, {"model": path.parent, "env": probe()}) == 2
    assert f"is quantised ({method})" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Gemma 3 with vision", "Qwen3.5", "gpt-oss"])
def test_a_job_on_the_embedded_engine_trains_and_resumes(tmp_path, family):
    model = make_family(tmp_path / "model", family)
    settings = {"model": model, "env": probe({"reward": "parity"}), "sampling": {"max_tokens": 4}, "device": "cpu"}
    assert run_command("train", tmp_path, settings, "--steps", "1", "--trainer.lr", "1e-2") == 0
    assert run_command("train", tmp_path, settings, "--steps", "3", "--trainer.lr", "1e-2", "--resume") == 0
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["train/logprob_gap"] < 1e-4 for line in lines] == [True] * 3


def test_flops_are_those_that_torch_counts(tiny_model):
    """But for attention, which it does not count on a CPU: 2 layers of 4 heads of 16, over 1 + 2 + ... + 100 keys."""
    from torch.utils.flop_counter import FlopCounterMode

    trainer = make_trainer(tiny_model)
    [[rows]] = plan([row(list(range(101)))], 999, 1)
    with FlopCounterMode(display=False) as counted:
        trainer.backward(share(trainer, rows), 0)
    products = counted.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert share(trainer, rows)[0].flops == products + 12 * 2 * 4 * 16 * 5050


async def test_a_step_reports_its_speed(tiny_model, monkeypatch):
    monkeypatch.setattr("harness.trainer.trainer.peak_flops", lambda device: 1e12)
    async with open_learner(tiny_model, dtype="bfloat16") as learner:
        metrics = await step(learner, ROWS)
    tree = pack(plan(ROWS, 999, 1)[0][0])
    seconds = len(tree.tokens) / metrics["train/tokens_per_s"]
    [[whole]] = replace(learner.rank.trainer.planner, budget=999).shares(ROWS)
    assert metrics["train/mfu"] == pytest.approx(whole.flops / seconds / 1e12)


def load_as_one_of_eight(model, small_model):
    """Prints how far the process's own memory had risen before Adam's state was made, and after.

    The other ranks are only pretended: loading needs none of them.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def own_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared  # Mapped files are one copy for all ranks.

    def watch():
        while True:
            seen.append(own_bytes())
            time.sleep(0.001)

    class Reporting(trainer_module.Optimizer):
        def __init__(self, *args, **options):
            print(max(seen) - seen[0])
            super().__init__(*args, **options)

    dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    make_trainer(small_model)  # For the imports.
    trainer_module.Optimizer = Reporting
    seen = [own_bytes()]
    threading.Thread(target=watch, daemon=True).start()
    make_trainer(model)
    print(max(seen) - seen[0])


@pytest.mark.slow
def test_a_rank_never_holds_much_more_than_its_shard(tmp_path, tiny_model):
    model = make_tiny_model(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=32, dtype="bfloat16")
    shard = 4 * sum(tensor.numel() for tensor in weights(model).values()) / 8
    loading, with_two_moments = map(int, finished(Forked(load_as_one_of_eight, model, tiny_model)).stdout.split())
    assert loading < 2 * shard and with_two_moments < 4 * shard
