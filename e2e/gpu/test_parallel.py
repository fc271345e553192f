"""Context and expert parallelism and offloading over NCCL, against one rank; and servers on the ranks' own cards."""

import functools
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from e2e.simulated import is_simulated
from e2e.simulated.sglang import engine_python
from harness.engines.sglang.install import find_python
from harness.hardware.devices import Hardware
from harness.trainer.checkpoint import training_state
from harness.trainer.degrees import Degrees
from harness.trainer.rank import Rank
from harness.trainer.sharding import local
from tests.helpers.families import FAMILIES
from tests.helpers.gpu import error, group, make_gpu_family, on_ranks
from tests.helpers.jobs import run_main_job
from tests.helpers.layouts import (
    ALL_FAMILIES,
    LAYOUTS,
    Case,
    check_same,
    each_two_steps,
    routed_to,
    step,
    two_steps,
    whole,
)
from tests.helpers.seeing import make_seeing

pytestmark = [pytest.mark.gpus(1), pytest.mark.spread]

FLOAT32 = 1e-5 if is_simulated() else 1e-3
ROWS = [*group(100, 30, 2), *group(60, 40, 2, seed=1), *group(100, 150, 1, seed=2)]
LORA = {"lora": {"rank": 4}, "kl_coef": 0.1, "activation_checkpointing": True}


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("model")
        return Case((make_gpu_family if family in FAMILIES else make_seeing)(folder, family), ROWS, 200)

    return make


def worst_error(ranks, pairs):
    found = on_ranks(ranks, each_two_steps, pairs, "cuda")[-1]
    return max(check_same(each, two_steps(case), FLOAT32) for (case, _), each in zip(pairs, found, strict=True))


@pytest.mark.parametrize("ranks", LAYOUTS)
@pytest.mark.parametrize("part", range(3))
def test_each_layout_that_a_family_allows_trains_as_one_cpu_rank(case_of, ranks, part, record_property):
    cases = map(case_of, ALL_FAMILIES[part::3])
    pairs = [(case, degrees) for case in cases for degrees in LAYOUTS[ranks] if case.allows(degrees)]
    record_property("error", worst_error(ranks, pairs))


def test_an_adapter_compiled_layers_and_offloading_go_with_both_kinds(case_of):
    settings = (LORA, {"compile": True, "activation_checkpointing": True, "offload": True})
    cases = [replace(case_of("Qwen3-MoE"), trainer=each) for each in settings]
    found = on_ranks(2, each_two_steps, [(case, Degrees(2, 2, 2)) for case in cases], "cuda")[-1]
    for case, each in zip(cases, found, strict=True):
        check_same(each, two_steps(replace(case, trainer=case.trainer | {"compile": False})), FLOAT32)


def in_bfloat16(case, degrees):
    trainer = Rank(case.args(degrees), Hardware("cuda", "bfloat16")).trainer
    return np.concatenate([each.flatten() for each in step(trainer, case.rows)[1].values()])


@pytest.mark.parametrize("experts", [[1, 2], [0, 1]], ids=["of both ranks", "of one rank"])
def test_dividing_adds_nothing_to_the_rounding_of_bfloat16(case_of, experts):
    """The experts are given, as any rounding would send a few tokens to others. The row leaves no padding to route."""
    rows = routed_to(group(100, 413, 1), experts)
    case = replace(case_of("Qwen3-MoE"), rows=rows, trainer={"routing_replay": True})
    exact = np.concatenate([each.flatten() for each in two_steps(case)["steps"][0][1].values()])
    divided = on_ranks(2, in_bfloat16, case, Degrees(2, 2, 2))[-1]
    assert error(divided, exact) <= 2 * error(in_bfloat16(case, Degrees()), exact)


def with_and_without_offloading(case, folder):
    """Each takes a step and saves, and then resumes from the other's checkpoint for a second."""
    ranks = [replace(case, trainer={"offload": offload}).rank(Degrees(2, 2, 2), "cuda") for offload in (True, False)]
    for number, rank in enumerate(ranks):
        step(rank.trainer, ROWS)
        rank.save(folder / f"{number}-saved", 1)
        assert rank.stage(1)
        step(rank.trainer, ROWS)
        rank.save_staged(folder / f"{number}-staged")
    torch.distributed.barrier()
    states = [whole(training_state(rank.trainer)) for rank in ranks]
    for way in ("saved", "staged"):
        for number, rank in enumerate(ranks):
            rank.load(folder / f"{1 - number}-{way}")
            step(rank.trainer, ROWS)
            states.append(whole(training_state(rank.trainer)))
    moments = (rank.trainer.optimizer.moments.values() for rank in ranks)
    return states, [{local(each).device.type for pair in pairs for each in pair} for pairs in moments]


def test_offloaded_moments_stay_on_the_host_and_change_no_bit(case_of, tmp_path):
    (first, *others), devices = on_ranks(2, with_and_without_offloading, case_of("Qwen3-MoE"), tmp_path)[-1]
    assert devices == [{"cpu"}, {"cuda"}]
    torch.testing.assert_close(others, [first] * 5, atol=0 if is_simulated() else 1e-5, rtol=0)


@pytest.mark.gpus(2)
def test_colocated_servers_have_the_ranks_cards(tmp_path, monkeypatch):
    """Ray has only these two, and they are not the machine's first."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())[-2:])))
    with engine_python() as python:
        noting = tmp_path / "python"
        noting.write_text(
            f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $*" >>{tmp_path}/started\n'
            f'exec {find_python(python and Path(python), "cuda")} "$@"\n'
        )
        noting.chmod(0o700)
        recipe = {
            "model": make_gpu_family(tmp_path / "model", "Qwen3-MoE"),
            "engine": {"type": "sglang", "python": noting},
            "trainer": {"routing_replay": True, "context_parallel": 2, "expert_parallel": 2, "offload": True},
            "cluster": {"colocate": True, "trainer_ranks": 2, "servers": 2},
        }
        run_main_job(recipe, "localhost", tmp_path, tolerance=5e-2, lr=1e-2)
    started = sorted(line for line in (tmp_path / "started").read_text().splitlines() if "--model-path" in line)
    assert ",".join(line.split()[0] for line in started) == os.environ["CUDA_VISIBLE_DEVICES"]
    assert all("--enable-memory-saver" in line and "--mem-fraction-static 0.8" in line for line in started)
