"""A damaged checkpoint is refused by the name of the file, before any of it is loaded."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from harness.errors import UsageError
from harness.hardware.devices import Hardware
from harness.trainer import checkpoint
from harness.trainer.rank import Rank
from tests.helpers.passes import share
from tests.helpers.support import config
from tests.helpers.trainer import ROWS

TWO_RANKS = Path(__file__).parents[1] / "run/format-1-resume/two-ranks/checkpoints/step-2"


def make_rank(model):
    return Rank(config(model=str(model), trainer={"lr": 1e-2}), Hardware("cpu", "float32"))


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    rank = make_rank(tiny_model)
    rank.trainer.backward(share(rank.trainer, ROWS), 0)
    rank.trainer.update()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "FILE_BYTES", 2**19)
        rank.save(folder, 1)
    return folder


@pytest.fixture(scope="module")
def rank(tiny_model):
    return make_rank(tiny_model)


def refusal(rank, folder):
    before = {name: tensor.clone() for name, tensor in checkpoint.training_state(rank.trainer).items()}
    with pytest.raises(UsageError) as caught:
        rank.do(lambda rank: rank.load(folder))
    torch.testing.assert_close(checkpoint.training_state(rank.trainer), before, atol=0, rtol=0)
    return str(caught.value)


def without_a_tensor(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({name: tensor.clone() for name, tensor in list(load_file(path).items())[1:]}, path, metadata)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *(pytest.param(file, DAMAGE[kind], id=f"{kind} {file}") for kind in DAMAGE for file in ("*.json", "shard-*")),
        pytest.param("shard-*", without_a_tensor, id="a tensor is missing"),
        pytest.param("*.json", lambda path: path.write_text(json.dumps({"version": 1})), id="a key is missing"),
    ],
)
def test_a_damaged_file_is_named(whole, rank, tmp_path, pattern, damage):
    shutil.copytree(whole, tmp_path, dirs_exist_ok=True)
    assert len(list(tmp_path.glob("trainer/shard-*"))) > 1
    damage(path := max(tmp_path.glob(f"trainer/{pattern}")))
    assert str(path) in refusal(rank, tmp_path)


def test_an_emptied_folder(rank, tmp_path):
    assert f"{tmp_path}/trainer/state.json is missing" in refusal(rank, tmp_path)


@pytest.mark.parametrize("number", [1, 2])
def test_a_ranks_file_is_missing_from_a_checkpoint_of_the_first_release(tmp_path, number):
    shutil.copytree(TWO_RANKS, tmp_path, dirs_exist_ok=True)
    rank = make_rank(tmp_path)
    (tmp_path / f"trainer/shard-0000{number}-model-00001-of-00001.safetensors").unlink()
    assert f"{tmp_path}/trainer/shard-*-model-00001-of-00001.safetensors" in refusal(rank, tmp_path)


def test_a_cut_model_file_is_named_but_costs_no_training(whole, tiny_model, tmp_path, caplog):
    shutil.copytree(whole, tmp_path, dirs_exist_ok=True)
    DAMAGE["cut"](tmp_path / "model.safetensors")
    rank = make_rank(tiny_model)
    assert rank.load(tmp_path) == 1 and f"{tmp_path}/model.safetensors" in caplog.text
    assert rank.trainer.model.lm_head.weight.equal(load_file(whole / "model.safetensors")["lm_head.weight"])
