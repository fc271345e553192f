"""The conformance suite, with SGLang's CUDA build. $SGLANG_PYTHON names an environment other than the cached one."""

import os
from dataclasses import replace

import pytest
import torch

from e2e import conformance, sight
from e2e.conformance import ADAPTER_TARGETS, LORA, MIXTURES, Bench
from e2e.gpu.shapes import make_gpu_family
from harness.engines.sglang.needs import nccl_variables
from tests.families import FAMILIES

pytestmark = [pytest.mark.gpus(1), pytest.mark.usefixtures("no_warnings")]

BENCH = Bench("cuda", "bfloat16", 5e-2, os.environ.get("SGLANG_PYTHON"), {"max_total_tokens": 16_384})


@pytest.fixture(autouse=True)
def one_nccl(monkeypatch):
    for name, value in nccl_variables({}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    """On the last GPU, as a broadcast needs one that is not the trainer's."""
    model = make_gpu_family(tmp_path_factory.mktemp("model"), request.param)
    flags = BENCH.flags | {"base_gpu_id": torch.cuda.device_count() - 1, "mem_fraction_static": 0.3}
    with replace(BENCH, flags=flags).server(model, tmp_path_factory.mktemp("server")) as url:
        yield request.param, model, url


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("transfer", ["disk", pytest.param("broadcast", marks=pytest.mark.gpus(2))])
async def test_a_family_trains(served, admin_key, tmp_path, transfer, lora):
    family, model, url = served
    settings = BENCH.settings(model, {"urls": [url], "weight_transfer": transfer}, lora=lora)
    await conformance.check_training(BENCH, family, settings, tmp_path)


@pytest.mark.parametrize("family", ADAPTER_TARGETS)
async def test_only_the_adapter_is_sent(tmp_path, family):
    model = make_gpu_family(tmp_path / "model", family)
    settings = BENCH.settings(model, lora=LORA | {"target_modules": ADAPTER_TARGETS[family]})
    await conformance.check_training(BENCH, family, settings, tmp_path)


@pytest.mark.parametrize("family", MIXTURES)
async def test_the_trainer_uses_the_experts_that_the_engine_chose(tmp_path, family):
    await conformance.check_routing_replay(BENCH, make_gpu_family(tmp_path / "model", family), tmp_path)


@pytest.mark.parametrize("train", [False, True], ids=["frozen", "tower"])
async def test_sglang_sees_what_the_trainer_sees(tmp_path, train):
    settings = BENCH.settings(make_gpu_family(tmp_path / "model", "Qwen3-VL"), lr=3e-3) | {"vision": {"train": train}}
    await sight.check_training(settings, tmp_path, 3 * BENCH.tolerance)  # It bounds each token, and not their mean.


async def test_a_server_really_gives_up_its_memory(tmp_path):
    free_before = torch.cuda.mem_get_info()[0]

    async def is_released(engine):
        assert torch.cuda.mem_get_info()[0] > 0.85 * free_before  # The server has been given 35% of it.

    model = make_gpu_family(tmp_path / "model", "Qwen3")
    await conformance.check_turns(replace(BENCH, flags={}), model, tmp_path, is_released)
