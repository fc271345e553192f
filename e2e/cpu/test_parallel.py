"""Whole jobs on CPU ranks that divide rows and experts, and a scaled rope, against real SGLang."""

from statistics import fmean

import pytest

from e2e import conformance
from harness.engines.start import open_engine
from harness.errors import UsageError
from tests.helpers.families import make_family
from tests.helpers.forking import finished, start_harness
from tests.helpers.quick_sglang import forking_python
from tests.helpers.support import config, make_tiny_model, metrics, probe, write_recipe

pytestmark = pytest.mark.long

YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}
ON_CPUS = {"gpus_per_server": 0, "gpus_per_rank": 0}
STEPS = 24


@pytest.mark.parametrize(
    "cluster", [{"trainer_ranks": 4}, {"trainer_ranks": 2, "servers": 2, "colocate": True}], ids=["apart", "colocated"]
)
def test_a_job_learns_with_both_kinds(tmp_path, cluster):
    settings = {
        "model": make_family(tmp_path / "model", "Qwen3-MoE"),
        "rope_scaling": YARN,
        "env": probe({"reward": "letters"}, agent={"harness": {"id": "chat"}}, followups=["Again."]),
        "sampling": {"max_tokens": 12},
        "engine": {"type": "sglang"},
        "trainer": {"lr": 5e-3, "context_parallel": 2, "expert_parallel": 2, "offload": True, "routing_replay": True},
        "cluster": cluster | ON_CPUS,
    }
    command = ("train", write_recipe(tmp_path, settings), "--output-dir", tmp_path / "run")
    log = finished(start_harness(*command, "--steps", STEPS)).stderr
    assert "warning" not in log.lower() and "torch/" not in log, log
    other_layout = ("--trainer.context-parallel", 1, "--trainer.expert-parallel", cluster["trainer_ranks"])
    finished(start_harness(*command, "--steps", STEPS + 2, "--resume", *other_layout))
    lines = metrics(tmp_path / "run")
    rewards = [line["rollout/reward_mean"] for line in lines]
    gaps = [line["train/logprob_gap"] for line in lines if not line["train/skipped"]]
    print("reward by step:", *(f"{each:.2f}" for each in rewards), f"; largest gap: {max(gaps):.1e}")
    assert rewards[0] < 0.25 and fmean(rewards[-3:]) > 0.6
    assert len(gaps) > STEPS and max(gaps) < 1e-4
    assert ("backend=gloo" in (tmp_path / "run/logs/sglang-0.log").read_text()) != ("colocate" in cluster)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "qwen3_moe"])
async def test_the_server_the_trainer_and_a_checkpoint_scale_rope_alike(tmp_path, kind, admin_key):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32} if kind == "qwen3_moe" else {}
    model = make_tiny_model(tmp_path / "model", kind, rope_parameters={"rope_theta": 1e6}, **experts)
    with forking_python() as python:
        bench = conformance.Bench("cpu", "float32", 1e-4, python)
        settings = bench.settings(model) | {"rope_scaling": YARN}
        async with conformance.open_pair(settings, tmp_path) as (engine, learner):
            assert 4000 < engine.context_length <= 4096
            rows = await conformance.sample_rows(engine, settings)
            assert (await learner.measure(rows))["train/logprob_gap"] < 1e-4
            await learner.save(tmp_path / "saved")
            assert conformance.gap_to(tmp_path / "saved", rows) < 1e-4 < 1e-2 < conformance.gap_to(model, rows)

            running = {"model": model, "engine": {"urls": list(engine.fleet.routes.urls)}}
            async with open_engine(config(**running, rope_scaling=YARN), None, training=False):
                pass
            with pytest.raises(UsageError, match="must have --json-model-override-args"):
                async with open_engine(config(**running, rope_scaling=YARN | {"factor": 2}), None, training=False):
                    pass
            with pytest.raises(UsageError, match="scales its rope in another way"):
                async with open_engine(config(**running), None, training=True):
                    pass
