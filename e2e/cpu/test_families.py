"""The conformance suite, with SGLang's CPU build."""

from dataclasses import replace

import pytest

from e2e import conformance
from e2e.conformance import ADAPTER_TARGETS, FLAGS_ON_A_CPU, LORA, MIXTURES, ONLY_LOADED_ON_A_CPU, Bench
from harness.algorithms.batch import Batch
from harness.engines.sglang import fleet
from harness.errors import EngineError
from tests.helpers.families import FAMILIES, make_family
from tests.helpers.quick_sglang import forking_python
from tests.helpers.trainer import ROWS

pytestmark = pytest.mark.slow

FEWEST_OF_EACH_FUSION = ["q_proj", "v_proj", "gate_proj"]
MARKS = dict.fromkeys((*ONLY_LOADED_ON_A_CPU, "GLM-4", "Gemma 3 with vision", "Qwen3-VL"), pytest.mark.long)


@pytest.fixture(scope="module")
def bench():
    with forking_python() as python:
        yield Bench("cpu", "float32", 1e-4, python)


@pytest.fixture(scope="module", params=[pytest.param(family, marks=MARKS.get(family, ())) for family in FAMILIES])
def served(request, bench, tmp_path_factory):
    family = request.param
    model = make_family(tmp_path_factory.mktemp("model"), family)
    with replace(bench, flags=FLAGS_ON_A_CPU.get(family, {})).server(model, tmp_path_factory.mktemp("server")) as url:
        yield family, model, url


@pytest.mark.usefixtures("no_warnings")
@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("transfer", ["disk", "broadcast"])
async def test_a_family_trains(bench, served, admin_key, tmp_path, transfer, lora):
    family, model, url = served
    settings = bench.settings(model, {"urls": [url], "weight_transfer": transfer}, lora=lora)
    await conformance.check_training(bench, family, settings, tmp_path, samples=family not in ONLY_LOADED_ON_A_CPU)


@pytest.mark.parametrize("served", ["Qwen3-MoE"], indirect=True)
@pytest.mark.parametrize(
    ("left_out", "served_as"),
    [
        ("model.layers.1.mlp.experts.3.up_proj.weight", "layers.1.mlp.experts.w13_weight"),
        ("model.layers.0.mlp.gate.weight", "layers.0.mlp.gate.weight"),
        ("model.embed_tokens.weight", "embed_tokens"),
        ("model.layers.0.self_attn.k_norm.weight", "layers.0.self_attn.k_norm"),
        ("lm_head.weight", "lm_head"),
    ],
)
async def test_the_proof_finds_one_tensor_left_out(
    bench, served, admin_key, tmp_path, monkeypatch, left_out, served_as
):
    _, model, url = served
    monkeypatch.setattr(fleet, "HEALTH_INTERVAL_S", 60)  # Or the server would be mended.
    monkeypatch.setattr(fleet, "REFUSAL_RETRY_S", 0)
    settings = bench.settings(model, {"urls": [url], "weight_transfer": "broadcast"})
    async with conformance.open_pair(settings, tmp_path) as (engine, learner):
        await learner.step(Batch(step=1, samples=[], rows=ROWS))
        for bucket in engine.fleet._transfer._buckets:
            bucket.pop(left_out, None)
        with pytest.raises(EngineError, match=rf"holds other weights: 1 of \d+ checksums differ \(.*{served_as}"):
            await engine.publish(learner)


@pytest.mark.usefixtures("no_warnings")
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *(pytest.param(*case, marks=pytest.mark.long) for case in ADAPTER_TARGETS.items()),
        ("Qwen3", FEWEST_OF_EACH_FUSION),
    ],
    ids=str,
)
async def test_only_the_adapter_is_sent(bench, tmp_path, family, targets):
    model = make_family(tmp_path / "model", family)
    settings = bench.settings(model, lora=LORA | {"target_modules": targets})
    await conformance.check_training(bench, family, settings, tmp_path)


@pytest.mark.usefixtures("no_warnings")
@pytest.mark.parametrize("family", MIXTURES)
async def test_the_trainer_uses_the_experts_that_the_engine_chose(bench, tmp_path, family):
    await conformance.check_routing_replay(bench, make_family(tmp_path / "model", family), tmp_path)


async def test_a_server_and_the_trainer_take_turns(bench, tiny_model, tmp_path, no_warnings):
    async def is_held(engine):
        assert engine.fleet.routes.updating and engine.fleet.servers[0]._has_released_memory

    await conformance.check_turns(bench, tiny_model, tmp_path, is_held)
