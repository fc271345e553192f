"""Images, with SGLang's CPU build and with a real model."""

import asyncio
import subprocess
from statistics import fmean

import pytest
from card_zoom.drawing import close_up, table

from e2e.conformance import Bench, open_pair
from harness import RolloutState, read_rollouts
from harness.adapter.token_log import TokenLog
from harness.algorithms.algorithm import Algorithm
from harness.algorithms.batch import Batch
from harness.algorithms.streams import TEACHER_LOGPROBS
from harness.engines.sglang import fleet
from harness.engines.sglang.teacher import ServedTeacher
from harness.errors import EngineError
from tests.helpers import vision_checks
from tests.helpers.passes import share
from tests.helpers.quick_sglang import forking_python
from tests.helpers.seeing import SMOLVLM, make_seeing, part, text
from tests.helpers.support import HARNESS, config, metrics

pytestmark = pytest.mark.slow

PASSES = "eval/card-zoom/pass@1"


@pytest.fixture(scope="module")
def bench():
    with forking_python() as python:
        yield Bench("cpu", "float32", 1e-3, python)


@pytest.fixture(scope="module")
def served(bench, tmp_path_factory):
    model = make_seeing(tmp_path_factory.mktemp("model"))
    with bench.server(model, tmp_path_factory.mktemp("server")) as url:
        yield model, url


@pytest.mark.usefixtures("no_warnings", "admin_key")
@pytest.mark.parametrize(
    ("transfer", "train", "rank"), [("disk", False, 0), ("disk", True, 4), ("broadcast", True, 0)], ids=str
)
async def test_sglang_sees_what_the_trainer_sees(bench, served, tmp_path, transfer, train, rank):
    model, url = served
    settings = bench.settings(model, {"urls": [url], "weight_transfer": transfer}, lr=3e-3, lora={"rank": rank})
    await vision_checks.check_training(settings | {"vision": {"train": train}}, tmp_path, bench.tolerance)


async def test_a_request_with_images_outlives_an_update_of_the_tower(bench, served, admin_key, tmp_path):
    model, url = served
    settings = bench.settings(model, {"urls": [url]}, lr=3e-3) | {"vision": {"train": True}}
    async with open_pair(settings, tmp_path) as (engine, learner):
        rows = await vision_checks.sample_rows(engine, settings)
        await learner.step(Batch(step=1, samples=[], rows=rows))
        branch = rows[0].branch
        prompt = list(branch.tokens)[:-1]
        sampling = {"max_tokens": 600, "temperature": 0, "pictures": branch.pictures}
        running = asyncio.create_task(engine.generate(prompt, sampling))
        await engine.generate(prompt, sampling | {"max_tokens": 2})
        await engine.publish(learner)
        tokens = TokenLog()
        tokens.record(prompt, reply := await running, branch.pictures)
        assert set(reply.versions) == {0, 1}
        witnessed = Algorithm(config(**settings)).rows_to_score(RolloutState(branches=tokens.branches))
        trainer = learner.rank.trainer
        assert trainer.logprob_gap(share(trainer, list(witnessed)), 1)["train/logprob_gap"] < 1e-4


async def test_a_served_teacher_sees_the_images(bench, served, admin_key, tmp_path):
    model, url = served
    settings = bench.settings(model, {"urls": [url]})
    async with open_pair(settings, tmp_path) as (engine, _):
        branches = [row.branch for row in await vision_checks.sample_rows(engine, settings)]
        teacher = ServedTeacher(config(model=model, teacher={"urls": [url]}))
        await teacher.connect()
        await teacher.score([RolloutState(branches=branches)])
        await teacher.close()
    for branch in branches:
        assert branch.streams[TEACHER_LOGPROBS].tolist() == pytest.approx(list(branch.logprobs), abs=1e-4)


async def test_the_proof_finds_a_tensor_of_the_tower_left_out(bench, served, admin_key, tmp_path, monkeypatch):
    model, url = served
    monkeypatch.setattr(fleet, "HEALTH_INTERVAL_S", 60)  # Or the server would be mended.
    monkeypatch.setattr(fleet, "REFUSAL_RETRY_S", 0)
    settings = bench.settings(model, {"urls": [url], "weight_transfer": "broadcast"}) | {"vision": {"train": True}}
    async with open_pair(settings, tmp_path) as (engine, learner):
        await learner.step(Batch(step=1, samples=[], rows=await vision_checks.sample_rows(engine, settings)))
        for bucket in engine.fleet._transfer._buckets:
            for name in [name for name in bucket if "1.attn.qkv.weight" in name]:
                del bucket[name]
        with pytest.raises(EngineError, match=r"1 of \d+ checksums differ \(.*visual.blocks.1.attn.qkv"):
            await engine.publish(learner)


@pytest.mark.long
@pytest.mark.usefixtures("no_warnings")
@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen2_5_vl"])
async def test_qwens_other_families_on_sglang(bench, tmp_path, kind):
    settings = bench.settings(make_seeing(tmp_path / "model", kind), lr=3e-3, routing_replay=kind.endswith("moe"))
    await vision_checks.check_training(settings | {"vision": {"train": True}}, tmp_path, bench.tolerance)


@pytest.mark.long
async def test_smolvlm_on_the_embedded_engine(tmp_path):
    settings = {"model": SMOLVLM, "device": "cpu", "vision": {"image_tokens": 64}}
    cards = [table(colour, 0) for colour in ("red", "blue")]
    later = [[text("And these?"), part(close_up("12")), part(cards[0])], [part(cards[1])]]
    env = vision_checks.gallery(*([part(card), text("Which colour?")] for card in cards), later=later)
    async with open_pair(settings, tmp_path) as (engine, learner):
        rows = await vision_checks.sample_rows(engine, settings, env, n=1)
        assert vision_checks.worst_gap(learner, rows) < 1e-3
        assert vision_checks.worst_gap(learner, vision_checks.with_first_images_swapped(rows)) > 0.1


@pytest.mark.long
def test_smolvlm_learns_to_look_twice_and_needs_its_eyes_for_it(tmp_path):
    run = tmp_path / "run"
    subprocess.run([*HARNESS, "train", "card-zoom", "--output-dir", run], check=True)
    before, *_, after = (line[PASSES] for line in metrics(run) if PASSES in line)
    assert after >= before + 0.3
    assert max(line.get("train/logprob_gap", 0) for line in metrics(run)) < 1e-3
    [checkpoint] = run.glob("checkpoints/*")
    blanked = ["--model", checkpoint, "--env.taskset.blank", "true", "--output-dir", tmp_path / "blank"]
    subprocess.run([*HARNESS, "eval", "card-zoom", *blanked], check=True)
    samples = list(read_rollouts(tmp_path / "blank"))
    # By chance, one colour in 6 is right, and then one number in 128.
    assert len(samples) == 96 and all(sample.reward is not None for sample in samples)
    assert fmean(sample.reward == 1 for sample in samples) < 0.03
    assert fmean(sample.rewards["looked"] for sample in samples) < 2 / 6
