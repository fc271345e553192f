"""A checkpoint is the starting model's folder with new weights. `e2e/cpu/test_readers.py` has others read it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from harness.hardware.devices import Hardware
from harness.models import side_files
from harness.models.loading import load_model
from harness.models.rope import rope_overrides, with_overrides
from harness.trainer import checkpoint, model_writer
from harness.trainer.packing import pack
from harness.trainer.rank import Rank
from harness.trainer.sharding import RankGroup
from tests.helpers.families import make_family
from tests.helpers.passes import share
from tests.helpers.published import (
    END_OF_TEXT,
    END_OF_TURN,
    KEPT,
    STALE,
    YARN,
    edit_json,
    files_in,
    in_shards,
    make_base_model,
    make_published,
    tensors_in,
    write_files,
)
from tests.helpers.support import config, make_tiny_model, weights
from tests.helpers.trainer import ROWS, plain_logprobs

OURS = ("trainer/", "adapter/")
LORA = {"lora": {"rank": 2}}


def trained_rank(model, dtype="float32", trainer=None, **settings):
    rank = Rank(config(model=str(model), trainer={"lr": 1e-2, **(trainer or {})}, **settings), Hardware("cpu", dtype))
    rank.trainer.backward(share(rank.trainer, ROWS), 0)
    rank.trainer.update()
    return rank


def settings_in(folder):
    """Returns its files, but for those of weights and of a resume."""
    return {
        name: data for name, data in files_in(folder).items() if not (name.startswith(OURS) or "safetensors" in name)
    }


def layout_of(folder):
    return {
        file: {name: (tensor.shape, tensor.dtype) for name, tensor in held.items()}
        for file, held in tensors_in(folder).items()
    }


def all_tensors(folder):
    return {name: tensor for held in tensors_in(folder).values() for name, tensor in held.items()}


@torch.no_grad()
def assert_loads_as_trained(folder, rank):
    ours = rank.trainer.score(pack(ROWS[:1], rank.trainer.packing), rank.trainer.scorer).logprobs
    torch.testing.assert_close(plain_logprobs(load_model(str(folder), torch.float32), ROWS[0]), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("trainer", [{}, LORA], ids=["full", "lora"])
def test_it_has_the_sources_files_and_every_tensor(tmp_path, trainer):
    source, saved = make_published(tmp_path / "model"), tmp_path / "saved"
    rank = trained_rank(source, trainer=trainer)
    rank.save(saved, 1)
    assert settings_in(saved) == {name: data for name, data in settings_in(source).items() if name not in STALE}
    assert KEPT.keys() <= files_in(saved).keys() and files_in(saved).keys().isdisjoint(STALE)
    assert layout_of(saved) == layout_of(source)
    new, old = (json.loads(Path(each, "model.safetensors.index.json").read_text()) for each in (saved, source))
    assert new == old
    new, old = all_tensors(saved), all_tensors(source)
    assert all(new[name].equal(old[name]) for name in ("mtp.fc.weight", "mtp.steps"))
    assert new["lm_head.weight"].equal(new["model.embed_tokens.weight"])
    assert not new["model.layers.0.mlp.up_proj.weight"].equal(old["model.layers.0.mlp.up_proj.weight"])
    assert len({path.stat().st_mode for path in saved.iterdir() if path.is_file()}) == 1
    assert_loads_as_trained(saved, rank)


@pytest.mark.parametrize("family", ["Qwen3.5", "Gemma 3 with vision", "GLM-4 MoE"])
def test_towers_and_experts_keep_their_names_and_files(tmp_path, family):
    source, saved = make_family(tmp_path / "model", family), tmp_path / "saved"
    further_layer = {"model.layers.2.mlp.experts.0.up_proj.weight": torch.randn(32, 64)}  # As GLM stores its MTP head.
    in_shards(source, weights(source) | further_layer)
    rank = trained_rank(source)
    rank.save(saved, 1)
    assert layout_of(saved) == layout_of(source) and settings_in(saved) == settings_in(source)
    new, old = all_tensors(saved), all_tensors(source)
    assert all(new[name].equal(old[name]) for name in old if "vis" in name or name in further_layer)
    assert_loads_as_trained(saved, rank)


def without_prefix(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def under_the_heads_name(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("renamed", [without_prefix, under_the_heads_name])
def test_names_that_transformers_translates_stay_the_sources(tmp_path, renamed):
    source = make_tiny_model(
        tmp_path / "model", "qwen3_moe", tie_word_embeddings=True, num_experts=8, moe_intermediate_size=8
    )
    save_file(renamed(weights(source)), tmp_path / "renamed", {"format": "pt"})
    (tmp_path / "renamed").replace(Path(source, "model.safetensors"))
    rank = trained_rank(source)
    rank.save(tmp_path / "saved", 1)
    assert layout_of(tmp_path / "saved") == layout_of(source)
    assert_loads_as_trained(tmp_path / "saved", rank)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_pickled_weights_become_safetensors(tmp_path, is_sharded):
    source = Path(make_tiny_model(tmp_path / "model"))
    in_shards(source, weights(source) | {"v_head.weight": torch.ones(2)}, count=1 + is_sharded)
    expected = layout_of(source)
    index = source / "model.safetensors.index.json"
    for file, held in tensors_in(source).items():
        torch.save(held, source / (f"pytorch_{Path(file).stem}.bin" if is_sharded else "pytorch_model.bin"))
        (source / file).unlink()
    if is_sharded:
        text = index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        (source / "pytorch_model.bin.index.json").write_text(text)
    index.unlink()
    rank = trained_rank(source)
    rank.save(tmp_path / "saved", 1)
    assert list(layout_of(tmp_path / "saved").values()) == list(expected.values())
    assert not list((tmp_path / "saved").glob("*.bin*"))
    assert_loads_as_trained(tmp_path / "saved", rank)


def test_a_part_that_no_index_lists_comes_along_but_no_old_copy(tmp_path):
    source = Path(make_tiny_model(tmp_path / "model"))
    save_file({"mtp.weight": torch.ones(2)}, source / "mtp.safetensors")
    save_file({"model.norm.weight": torch.ones(64)}, source / "model-00002-of-00002.safetensors")
    save_file({f"ema.{name}": tensor for name, tensor in weights(source).items()}, source / "ema.safetensors")
    trained_rank(source).save(tmp_path / "saved", 1)
    assert {path.name for path in tmp_path.glob("saved/*.safetensors")} == {"model.safetensors", "mtp.safetensors"}


def test_a_checkpoint_as_the_source_passes_on_nothing_of_its_run(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    trained_rank(make_published(tmp_path / "model"), trainer=LORA).save(first, 1)
    write_files(first, {"run_state.json": "{}", "trainer/left-over.json": "{}"})
    trained_rank(first).save(second, 1)
    assert settings_in(second) == {name: data for name, data in settings_in(first).items() if name != "run_state.json"}
    assert not (second / "adapter").exists() and not (second / "trainer/left-over.json").exists()
    assert layout_of(second) == layout_of(first)


def test_runs_and_data_in_the_sources_folder_stay_there(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(side_files, "MAX_BYTES", 20_000)
    source = Path(make_tiny_model(tmp_path / "model"))
    expected = settings_in(source)
    write_files(source, {"runs/this/logs/a.log": "", "evals/old/run.json": "{}", "data.jsonl": " " * 20_001})
    trained_rank(source, output_dir=source / "runs/this").save(tmp_path / "saved", 1)
    assert settings_in(tmp_path / "saved") == expected and "will lack 'data.jsonl'" in caplog.text


@pytest.mark.parametrize("trainer", [{}, LORA], ids=["full", "lora"])
def test_the_source_may_be_overwritten_and_removed_in_mid_run(tmp_path, trainer):
    source = Path(make_published(tmp_path / "model"))
    rank = trained_rank(source, trainer=trainer)
    rank.save(tmp_path / "before", 1)
    for name, data in files_in(source).items():
        with (source / name).open("r+b") as file:  # In place, as whatever has mapped the file sees that.
            file.write(bytes(len(data)))
    rank.save(tmp_path / "overwritten", 1)
    shutil.rmtree(source)
    assert rank.stage(1)
    rank.save_staged(tmp_path / "removed")
    rank.exporter.save_model(tmp_path / "update", "float32")
    for later in (tmp_path / "overwritten", tmp_path / "removed"):
        assert settings_in(later) == settings_in(tmp_path / "before")
        torch.testing.assert_close(tensors_in(later), tensors_in(tmp_path / "before"), atol=0, rtol=0)


def test_another_dtype_is_written_in_the_sources_spelling(tmp_path):
    source = make_published(tmp_path / "model", dtype="bfloat16")
    trained_rank(source, "float32").save(tmp_path / "wide", 1)
    trained_rank(tmp_path / "wide", "bfloat16").save(tmp_path / "narrow", 1)
    first, wide, narrow = (
        json.loads((tmp_path / each / "config.json").read_text()) for each in ("model", "wide", "narrow")
    )
    assert wide == first | {"torch_dtype": "float32"} and narrow == first
    assert all_tensors(tmp_path / "wide")["model.norm.weight"].dtype == torch.float32
    assert layout_of(tmp_path / "narrow") == layout_of(source)


@pytest.mark.parametrize(
    ("spelling", "written"),
    [
        ({"rope_theta": 1e6, "rope_scaling": None}, {"rope_scaling": YARN}),
        ({"rope_theta": 1e6}, {"rope_scaling": YARN}),
        ({"rope_parameters": {"rope_theta": 1e6}}, {"rope_parameters": YARN | {"rope_theta": 1e6}}),
        (
            {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": None},
            {"rope_parameters": YARN | {"rope_theta": 1e6}, "rope_scaling": YARN, "rope_theta": 1e6},
        ),
        ({"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 16}}, {}),
    ],
)
def test_our_rope_scaling_is_written_in_the_sources_spelling(tmp_path, spelling, written):
    source = {"model_type": "qwen3", "max_position_embeddings": 512} | spelling
    (tmp_path / "config.json").write_text(json.dumps(source))
    overrides = rope_overrides(config(model=str(tmp_path), rope_scaling=YARN))
    assert with_overrides(source, overrides) == source | written | {"max_position_embeddings": 2048}


def test_an_update_holds_each_trained_tensor_once_and_no_other(tmp_path):
    rank = trained_rank(make_published(tmp_path / "model"))
    rank.exporter.save_model(tmp_path / "update", "bfloat16")
    names = [name for held in tensors_in(tmp_path / "update").values() for name in held]
    assert sorted(names) == sorted(rank.exporter.specs("bfloat16")) and "lm_head.weight" not in names
    assert settings_in(tmp_path / "update").keys() == {"config.json"}


def test_an_update_gathers_each_tensor_once_however_its_experts_are_stored(tmp_path, monkeypatch):
    source = make_family(tmp_path / "model", "Qwen3-MoE")
    in_shards(source, weights(source))
    rank = trained_rank(source)
    gathered = []
    monkeypatch.setattr(RankGroup, "whole", lambda _, tensor: gathered.append(tensor) or tensor)
    rank.exporter.save_model(tmp_path / "update", "float32")
    assert len(gathered) == len(rank.trainer.trainable)
    assert_loads_as_trained(tmp_path / "update", rank)


def test_a_save_in_the_background_asks_for_the_memory_that_it_takes(tmp_path, monkeypatch):
    rank = trained_rank(make_published(tmp_path / "model"))
    gathered = []

    def measuring(tensors, *args):
        gathered.append(sum(tensor.nbytes for name, tensor in tensors.items() if not name.startswith("mtp.")))
        save_file(tensors, *args)

    monkeypatch.setattr(model_writer, "save_file", measuring)
    rank.save(tmp_path / "saved", 1)
    needed = max(gathered) + sum(tensor.nbytes for tensor in checkpoint.training_state(rank.trainer).values())
    for spare, is_staged in ((8, True), (-8, False)):
        monkeypatch.setattr(checkpoint, "available_memory", lambda: needed / checkpoint.STAGING_SHARE + spare)  # noqa: B023
        assert rank.stage(1) == is_staged


@pytest.mark.parametrize("generation", [{"eos_token_id": END_OF_TEXT, "top_k": 20}, None], ids=["file", "no file"])
def test_a_base_models_checkpoint_stops_at_the_end_of_a_turn_too(tmp_path, generation):
    source, saved = Path(make_base_model(tmp_path / "model")), tmp_path / "saved"
    edit_json(source / "generation_config.json", do_sample=True, **generation or {})
    if not generation:
        (source / "generation_config.json").unlink()
    trained_rank(source).save(saved, 1)
    read = load_model(str(saved), torch.float32).generation_config
    assert read.eos_token_id == [END_OF_TEXT, END_OF_TURN] and (not generation or read.top_k == 20)
    assert {name for name, _ in settings_in(saved).items() - settings_in(source).items()} == {"generation_config.json"}


def test_a_model_without_a_chat_format_is_saved_as_it_is(tmp_path):
    source = make_base_model(tmp_path / "model")
    edit_json(Path(source, "tokenizer_config.json"), chat_template=...)
    trained_rank(source).save(tmp_path / "saved", 1)
    assert settings_in(tmp_path / "saved") == settings_in(source)
