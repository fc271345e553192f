"""Tiny models in folders as their makers publish them, and what transformers of any release reads there."""

import json
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.helpers.support import make_tiny_model, weights

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
END_OF_TEXT, END_OF_TURN = 256, 258
KEPT = {
    "LICENSE": "Apache",
    "NOTICE": "Notice",
    "README.md": "# Tiny",
    ".gitattributes": "*.safetensors filter=lfs",
    "modeling_tiny.py": "from .layers.mlp import Mlp",
    "layers/mlp.py": "class Mlp: ...",
    "additional_chat_templates/tool_use.md": "How",
    "video_preprocessor_config.json": "{}",
    "vocab.tiktoken": "IQ== 0",
}
STALE = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack", "tiny-q4.gguf"),
    *("consolidated.safetensors", "original/consolidated.00.pth", "original/params.json", "onnx/model.onnx"),
    *("onnx/config.json", "trainer_state.json", "optimizer.pt", ".env", ".git/config", "recipe.toml"),
)


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    table = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in table.items() if value is not ...}))


def write_files(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def tensors_in(folder):
    """Returns each file's tensors."""
    return {path.name: load_file(path) for path in sorted(Path(folder).glob("model*.safetensors"))}


def in_shards(folder, tensors, count=3):
    """Deals the tensors out in turn, so that every module is divided among the files."""
    Path(folder, "model.safetensors").unlink()
    places = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        held = {name: tensors[name].clone() for name in places if places[name] == file}
        save_file(held, Path(folder, file), {"format": "pt"})
    index = {"metadata": {"total_size": sum(each.nbytes for each in tensors.values())}, "weight_map": places}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))


def in_the_old_spelling(folder, rope_scaling=None, dtype="float32"):
    """Rewrites the config as transformers 4 wrote it."""
    spelt = {"rope_theta": 1e6, "rope_scaling": rope_scaling, "torch_dtype": dtype, "transformers_version": "4.51.0"}
    edit_json(Path(folder, "config.json"), rope_parameters=..., dtype=..., layer_types=..., **spelt)


def make_published(folder, rope_scaling=YARN, dtype="float32"):
    """A Qwen3 of 2025, in shards. It stores both of its tied tensors, and a head that transformers does not load."""
    make_tiny_model(folder, tie_word_embeddings=True)
    in_the_old_spelling(folder, rope_scaling, dtype)
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in weights(folder).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors |= {"mtp.fc.weight": torch.randn(8, 8).bfloat16(), "mtp.steps": torch.arange(3)}
    in_shards(folder, tensors)
    write_files(folder, KEPT | dict.fromkeys(STALE, "stale"))
    return str(folder)


def make_base_model(folder):
    """Like Qwen's base models, it has the chat template, and its files name only the end of a text."""
    make_tiny_model(folder, eos_token_id=END_OF_TEXT)
    in_the_old_spelling(folder)
    edit_json(Path(folder, "tokenizer_config.json"), eos_token="<|endoftext|>")
    return str(folder)


def read_by(python, *folders):
    """Returns what the transformers of that interpreter makes of each folder."""
    command = [python, "-I", Path(__file__).with_name("read_model.py"), *folders]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]
