"""The trainer sees what the engine saw."""

import pytest

from e2e import sight
from tests.seeing import KINDS, make_seeing

pytestmark = pytest.mark.slow


def settings_for(model, *, train=False, **trainer):
    vision = {"enabled": True, "train": train}
    return {"model": model, "device": "cpu", "vision": vision, "trainer": {"lr": 3e-3, **trainer}}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_family_agrees_with_the_engine_and_with_transformers(tmp_path, kind):
    await sight.check_training(settings_for(make_seeing(tmp_path / "model", kind)), tmp_path, 1e-3)


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize(("train", "rank"), [(True, 0), (True, 4), (False, 4)], ids=["tower", "both", "lora"])
async def test_the_tower_is_trained_only_if_asked(tmp_path, kind, train, rank):
    settings = settings_for(make_seeing(tmp_path / "model", kind), train=train, lora={"rank": rank})
    await sight.check_training(settings, tmp_path, 1e-3)
