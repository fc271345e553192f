import json
from contextlib import nullcontext

import pytest

from e2e import conformance
from harness.engines.sglang.rope import check_rope, rope_flags
from harness.errors import UsageError
from harness.models.rope import context_limit, rope_overrides
from tests.helpers.support import config, make_tiny_model

YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}


def with_config(folder, scaling=YARN, engine=None, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3", "max_position_embeddings": 1500} | keys))
    return config(model=str(folder), rope_scaling=scaling, engine=engine or {})


async def test_the_embedded_engine_the_trainer_and_a_checkpoint_scale_alike(tmp_path):
    model = make_tiny_model(tmp_path / "model", rope_parameters={"rope_theta": 1e6})
    settings = {"model": model, "device": "cpu", "rope_scaling": YARN}
    async with conformance.open_pair(settings, None) as (engine, learner):
        assert engine.context_length == context_limit(config(**settings)) == 4096
        rows = await conformance.sample_rows(engine, settings)
        assert (await learner.measure(rows))["train/logprob_gap"] < 1e-4
        await learner.save(tmp_path / "saved")
    assert conformance.gap_to(tmp_path / "saved", rows) < 1e-4 < 1e-2 < conformance.gap_to(model, rows)
    assert rope_overrides(config(**settings | {"model": str(tmp_path / "saved")})) == rope_overrides(config(**settings))


@pytest.mark.parametrize(
    "keys",
    [{"rope_theta": 1e6, "rope_scaling": None}, {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}}],
)
def test_the_models_theta_stays_however_its_config_has_it(tmp_path, keys):
    assert rope_overrides(with_config(tmp_path, **keys))["rope_parameters"]["rope_theta"] == 1e6


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"model_type": "llama"}, "is for the families"), ({"rope_scaling": {"type": "linear"}}, "a scaling of its own")],
)
def test_a_model_that_it_does_not_suit_is_refused(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        rope_overrides(with_config(tmp_path, **keys))


@pytest.mark.parametrize("spelt", [dict, json.dumps])
def test_a_servers_other_overrides_stay(tmp_path, spelt):
    args = with_config(tmp_path, engine={"args": {"json_model_override_args": spelt({"other": 1})}})
    assert rope_flags(args) == {"json_model_override_args": {"other": 1} | rope_overrides(args)}


SCALED = {"rope_scaling": YARN | {"type": "yarn"}}


@pytest.mark.parametrize(
    ("model", "scaling", "served", "flag", "is_same"),
    [
        ("base", YARN, "base", SCALED, True),
        ("base", YARN, "scaled", {}, True),
        ("base", YARN, "base", {}, False),
        ("base", YARN, "unseen", {}, False),
        ("base", YARN | {"factor": 2}, "base", SCALED, False),
        ("scaled", YARN, "base", {}, False),
        ("scaled", YARN, "base", SCALED, True),
        ("scaled", None, "base", {}, False),
        ("scaled", None, "base", SCALED, True),
        ("base", None, "scaled", {}, False),
        ("base", None, "base", {"text_config": SCALED}, False),
        ("base", None, "base", {"rope_theta": 5}, False),
        ("base", None, "unseen", {"other": 1}, True),
    ],
)
def test_a_server_with_another_rope_than_the_trainers_is_refused(tmp_path, model, scaling, served, flag, is_same):
    jobs = {name: with_config(tmp_path / name, scaling, **keys) for name, keys in (("base", {}), ("scaled", SCALED))}
    info = {"model_path": str(tmp_path / served), "json_model_override_args": json.dumps(flag)}
    with nullcontext() if is_same else pytest.raises(UsageError, match="rope"):
        check_rope(jobs[model], "the server", info)
