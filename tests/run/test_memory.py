"""The memory plan, and what `harness check` says of a GPU node. The node's programs are stand-ins."""

import gc
import json
import os
import re
from pathlib import Path

import pytest
import torch

from harness.errors import RunError, UsageError
from harness.hardware.cuda_report import CudaReport
from harness.hardware.devices import Hardware, takes_turns
from harness.hardware.gpus import visible_gpus
from harness.jobs.check import node
from harness.trainer import memory_trace
from harness.trainer.attention import causal_attention
from harness.trainer.memory_changes import changed, least_change
from harness.trainer.memory_plan import plan_memory
from harness.trainer.trainer import Trainer
from tests.helpers.families import FAMILIES, make_family
from tests.helpers.passes import share
from tests.helpers.shapes import H100, H200, RECIPES, card, recipe_with_shapes, shape_of
from tests.helpers.support import config, make_tiny_model, probe, run_command
from tests.helpers.trainer import row

DOCS = Path(__file__).parents[2] / "docs/reference/memory-plan.md"
LONG = pytest.mark.long
UNLIKE = ("one-gpu", "distillation", "8xh200")
"""Of the recipes that are quickly traced, these differ the most."""
CUDA = Hardware("cuda", "bfloat16")


@pytest.fixture
def program(tmp_path_factory, monkeypatch):
    """Puts a program that prints `text` on the PATH."""
    folder = tmp_path_factory.mktemp("bin")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    for variable in ("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CXX"):
        monkeypatch.delenv(variable, raising=False)

    def write(name, text):
        (folder / name).write_text(f"#!/bin/sh\ncat <<'END'\n{text}\nEND\n")
        (folder / name).chmod(0o700)

    write(
        "nvidia-smi", "0, GPU-aa, NVIDIA H200, 580.95.05, 143771, 143171\n1, GPU-bb, NVIDIA H200, 580.95.05, 143771, 9"
    )
    write("c++", "c++ (Debian) 12.2.0")
    write("nvcc", "Cuda compilation tools, release 13.0, V13.0.88")
    return write


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [pytest.param(path, id=path.stem, marks=[LONG] * (path.stem not in UNLIKE)) for path in RECIPES]
)
def test_a_recipe_fits_its_card_as_it_is(recipe, tmp_path):
    args = recipe_with_shapes(recipe, tmp_path)
    plan = plan_memory(args, CUDA, H200 if args.cluster else H100)
    assert not plan.is_fitted and not plan.risk
    [documented] = [line for line in DOCS.read_text().splitlines() if line.startswith(f"| `{recipe.name}` |")]
    figures = (plan.state, plan.peak, max(plan.reserved, plan.reserved_for_longest_row), plan.room)
    assert documented.endswith("".join(f"| {size / 1e9:.0f} GB " for size in figures) + "|")


@pytest.mark.parametrize("family", ["Qwen3", "Gemma 3", "Qwen3-MoE"])
@pytest.mark.parametrize("settings", [{}, {"activation_checkpointing": True, "lora": {"rank": 4}, "kl_coef": 0.1}])
def test_the_trace_is_near_what_real_tensors_take(tmp_path, monkeypatch, family, settings):
    """The CPU's attention has masks, which are no part of a GPU's plan."""
    args = config(model=make_family(tmp_path, family), trainer={"micro_batch_tokens": 512, **settings})
    hardware = Hardware("cpu", "bfloat16")
    planned = plan_memory(args, hardware, None).peak
    trainer = Trainer(args, hardware)
    trainer.scorer.attention = lambda *_: causal_attention
    weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
    weights += 2 * sum(parameter.nbytes for parameter in trainer.trainable.values())  # Adam's moments.
    gc.collect()  # An earlier test's tensors, freed during the profile, would be taken off the peak.
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(2):
            trainer.backward(share(trainer, [row([first] * 513) for first in (1, 2)]), 0)
            trainer.update()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    real = (
        torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).cumsum(0).max()
    )
    assert planned == pytest.approx(weights + int(real), rel=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_can_be_traced(tmp_path, family):
    args = config(model=make_family(tmp_path, family))
    with memory_trace.tracing(args, CUDA, 2) as tracer:
        assert 0 < tracer.activations(4096, recompute=True) < tracer.activations(4096, recompute=False)


@LONG
def test_an_8b_model_at_the_defaults_is_refused_on_one_h200_before_it_loads(tmp_path, program, capsys, monkeypatch):
    monkeypatch.setattr("harness.hardware.gpus.available_memory", lambda: 10**12)
    settings = {"model": shape_of("Qwen/Qwen3-8B", tmp_path / "model"), "env": probe(), "device": "cuda"}
    assert run_command("train", tmp_path, settings) == 2
    said = capsys.readouterr().err
    assert "needs at least 131.1 GB on each GPU" in said and "it would fit with trainer.offload = true, or with" in said


def test_a_job_is_fitted_by_checkpointing_and_then_by_smaller_passes(tmp_path):
    model = shape_of("Qwen/Qwen3-0.6B", tmp_path, num_hidden_layers=4, vocab_size=265)
    args = config(model=model, engine={"context_length": 16_384})

    def fitted(mib):
        plan = plan_memory(args, CUDA, card("small card", mib))
        trainer = plan.trainer_args(args).trainer
        assert plan.peak < plan.reserved <= plan.room
        return trainer.activation_checkpointing, trainer.micro_batch_tokens, bool(plan.risk)

    assert [fitted(mib) for mib in (16_000, 7000, 4000)] == [
        (False, 16_384, False),
        (True, 16_384, False),
        (True, 8192, True),
    ]
    with pytest.raises(UsageError, match="needs at least"):
        fitted(2000)


def small(tmp_path, name="Qwen/Qwen3-30B-A3B", trainer=None, context=1024, **cluster):
    """Returns a job on a cluster, with two layers of the model and a small vocabulary."""
    model = shape_of(name, tmp_path / name, num_hidden_layers=2, vocab_size=265)
    trainer = {"micro_batch_tokens": 1024, "activation_checkpointing": True} | (trainer or {})
    return config(model=model, engine={"type": "sglang", "context_length": context}, trainer=trainer, cluster=cluster)


@LONG
def test_the_plan_knows_each_way_to_divide_a_job(tmp_path):
    def plan(trainer=None, **cluster):
        return plan_memory(small(tmp_path, trainer=trainer, context=32_768, trainer_ranks=4, **cluster), CUDA, H200)

    plain, offloaded = plan(), plan({"offload": True})
    assert offloaded.state == pytest.approx(plain.state / 2, rel=1e-3)
    assert offloaded.on_the_host - plain.on_the_host == 4 * (plain.state - offloaded.state)
    assert plan({"expert_parallel": 4}).peak - plain.state < (plain.peak - plain.state) / 2
    assert plan({"context_parallel": 4}).reserved_for_longest_row < plain.reserved_for_longest_row
    colocated = plan(colocate=True, servers=4)
    assert colocated.room < plain.room and colocated.server_share == 0.8
    assert colocated.on_the_host == 5 * plain.on_the_host


def applied(args, message):
    """Returns the config with the first change that the message names."""
    named = re.search("it would fit with (.*?)(, or |$)", message)[1]
    return changed(args, {key: json.loads(value) for key, value in re.findall(r"(\S+) = (\S+)", named)}), named


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mib", "host_gb", "job", "least"),
    [
        (6500, 100, {}, "trainer.offload = true"),
        (7000, 2, {}, "cluster.trainer_ranks = 2"),
        pytest.param(
            6500, 100, {"context": 16_384}, "cluster.trainer_ranks = 4 and trainer.context_parallel = 4", marks=LONG
        ),
        (13_000, 2, {"trainer": {"offload": True}}, "trainer.offload = false"),
        pytest.param(
            9000, 100, {"name": "Qwen/Qwen3-30B-A3B", "trainer_ranks": 4}, "trainer.expert_parallel = 4", marks=LONG
        ),
        pytest.param(10_000, 100, {"context": 40_960, "trainer_ranks": 4}, "trainer.context_parallel = 4", marks=LONG),
    ],
)
def test_a_job_that_does_not_fit_is_told_the_least_change(tmp_path, mib, host_gb, job, least):
    args, host = small(tmp_path, **{"name": "Qwen/Qwen3-8B"} | job), card("small card", mib, host_gb)
    try:
        message = plan_memory(args, CUDA, host).risk
    except UsageError as error:
        message = str(error)
    mended, named = applied(args, message)
    assert named == least and not plan_memory(mended, CUDA, host).risk


def test_the_gpus_that_a_job_has_are_tried_before_more(tmp_path):
    args = changed(small(tmp_path, trainer_ranks=2, servers=2), {"max_staleness": 1})
    found = least_change(args, lambda other: other.cluster.trainer_ranks >= 4, 8, may_add_gpus=True)
    assert (
        found == "cluster.colocate = true and cluster.trainer_ranks = 4 and cluster.servers = 4 and max_staleness = 0"
    )
    assert least_change(args, lambda other: other.cluster.trainer_ranks >= 8, 8, may_add_gpus=False) is None
    broadcasting = changed(args, {"engine.weight_transfer": "broadcast"})
    assert least_change(broadcasting, lambda other: other.cluster.trainer_ranks >= 4, 8, may_add_gpus=False) is None


def test_the_least_degree_is_named_and_none_beyond_a_node(tmp_path):
    args = small(tmp_path, trainer_ranks=16)
    found = [
        least_change(args, lambda other, n=n: other.trainer.expert_parallel >= n, 8, may_add_gpus=False)
        for n in (2, 16)
    ]
    assert found == ["trainer.expert_parallel = 2", None]


def test_a_change_that_cannot_be_traced_does_not_hide_the_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.trainer.trainer.Adapter", None)
    with pytest.raises(UsageError, match=r"it would fit with trainer\.offload = true$"):
        plan_memory(small(tmp_path, "Qwen/Qwen3-8B"), CUDA, card("small card", 6500))


def test_a_server_gets_most_of_a_gpu_only_if_it_takes_turns(tmp_path):
    model = shape_of("Qwen/Qwen3-0.6B", tmp_path, num_hidden_layers=1)
    turns, beside = (config(model=model, device="cuda", engine={"type": "sglang"}, max_staleness=n) for n in (0, 1))
    assert takes_turns(turns) and not takes_turns(beside)
    plans = [plan_memory(args, CUDA, H100) for args in (turns, beside)]
    assert [plan.server_share for plan in plans] == [0.8, 0.35]
    assert [round(plan.room / H100.gpu.total, 1) for plan in plans] == [0.9, 0.5]
    with pytest.raises(UsageError, match="mem_fraction_static must be below"):
        plan_memory(
            config(model=model, device="cuda", engine={"type": "sglang", "args": {"mem_fraction_static": 0.9}}),
            CUDA,
            H100,
        )


@pytest.mark.parametrize("spelling", ["tp_size", "tensor_parallel_size"])
def test_a_server_on_several_gpus_needs_only_its_share_of_the_weights(tmp_path, spelling):
    model = shape_of("Qwen/Qwen3-0.6B", tmp_path, num_hidden_layers=1)

    def plan(**flags):
        engine = {"type": "sglang", "args": {"mem_fraction_static": 0.003, **flags}}
        return plan_memory(config(model=model, device="cuda", engine=engine), CUDA, H100)

    assert plan(**{spelling: 2}).server_share == 0.003
    with pytest.raises(UsageError, match="its weights take"):
        plan()


def test_tracing_leaves_the_process_as_it_was(tmp_path):
    args = config(
        model=make_tiny_model(tmp_path),
        trainer={"lora": {"rank": 2}},
        engine={"type": "sglang"},
        cluster={"trainer_ranks": 2},
    )
    before = torch.get_rng_state()
    plan_memory(args, CUDA, H200)
    assert torch.equal(before, torch.get_rng_state()) and not torch.distributed.is_initialized()


@pytest.mark.parametrize(("chosen", "free"), [(None, [143_171, 9]), ("1,0", [9, 143_171]), ("GPU-bb", [9]), ("", [])])
def test_only_visible_gpus_count(program, monkeypatch, chosen, free):
    if chosen is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert [gpu.free / 2**20 for gpu in visible_gpus()] == free


@pytest.fixture
def cuda_node(program, tiny_model, monkeypatch):
    def make(trainers_nccl="2.30.7"):
        program("python", '["2.15.0", "13.2", "2.30.7"]')
        monkeypatch.setattr(node, "cuda_report", lambda: CudaReport("2.14.1", "13.0", trainers_nccl))
        python = Path(os.environ["PATH"].split(os.pathsep)[0], "python")
        return node.Node(config(model=tiny_model, engine={"type": "sglang", "python": python}, cluster={}))

    return make


def test_a_sound_node_is_described(cuda_node):
    sound = cuda_node()
    assert "SGLang has torch 2.15.0, CUDA 13.2, NCCL 2.30.7" in sound.versions()
    assert sound.driver() == "580.95.05, with 2 x NVIDIA H200; free of 151 GB: 150, 0"
    assert sound.compiler() == "c++ (Debian) 12.2.0; nvcc 13.0"
    assert sound.network() == "NCCL uses lo, with NCCL_CUMEM_ENABLE=0 NCCL_NVLS_ENABLE=0 TORCH_DIST_USE_NCCL2=0"


def test_each_fault_of_a_node_is_named(cuda_node, program, monkeypatch):
    faulty = cuda_node(trainers_nccl="2.29.7")
    program("nvidia-smi", "0, GPU-aa, NVIDIA H200, 570.1, 143771, 143171")
    program("nvcc", "release 12.4")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "no-such")
    faults = {"versions": "one NCCL", "driver": "needs 580", "compiler": "for CUDA 12.4", "network": "no-such"}
    for name, message in faults.items():
        with pytest.raises(RunError, match=message):
            getattr(faulty, name)()


def test_check_prints_the_node_and_the_plan(program, tiny_model, tmp_path, capsys):
    run_command("check", tmp_path, {"model": tiny_model, "env": probe(), "device": "cuda"})
    lines = {line.split()[1]: line for line in capsys.readouterr().out.splitlines()}
    assert lines.keys() >= {"versions", "driver", "compiler", "network"}
    assert lines["memory"].startswith("ok") and "peaks at" in lines["memory"] and "NVIDIA H200" in lines["memory"]


def test_a_machine_without_a_gpu_gets_the_plan_and_installs_nothing(program, tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("harness.engines.sglang.install.install", None)
    settings = {"model": tiny_model, "env": probe(), "device": "cuda", "engine": {"type": "sglang"}}
    run_command("check", tmp_path, settings)
    lines = {line.split()[1]: line for line in capsys.readouterr().out.splitlines()}
    assert [lines[name].split()[0] for name in ("driver", "memory", "engine")] == ["FAIL", "ok", "skip"]
