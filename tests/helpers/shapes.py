"""The recipes, their cards, and the shapes of their models as the published configs give them."""

import json
import shutil
from pathlib import Path

from harness import load_config
from harness.hardware.gpus import Gpu, Host
from harness.testing import stub_model

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.toml"))


def card(name, mib, host_gb=1500):
    """Returns a node with eight of them."""
    gpu = Gpu(name=name, driver="580.95.05", total=mib * 2**20, free=(mib - 600) * 2**20)
    return Host(gpu=gpu, gpus=8, memory=host_gb * 10**9)


H100 = card("NVIDIA H100 80GB HBM3", 81_559)
H200 = card("NVIDIA H200", 143_771)

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
_8B = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288}
SHAPES = {
    "Qwen/Qwen3-0.6B": _QWEN3
    | {
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-8B": _QWEN3 | _8B,
    "Qwen/Qwen3-32B": _QWEN3
    | {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25_600, "num_attention_heads": 64},
    "Qwen/Qwen3-VL-8B-Instruct": {
        "model_type": "qwen3_vl",
        "text_config": _QWEN3 | _8B | {"model_type": "qwen3_vl_text", "max_position_embeddings": 262_144},
        "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
        "tie_word_embeddings": False,
    },
    "Qwen/Qwen3-30B-A3B": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


def recipe_with_shapes(recipe, folder):
    """The recipe's config for CUDA, with models that have no weights."""
    named = load_config(recipe)
    teacher = {"model": shape_of(named.teacher.model, folder / "teacher")} if named.teacher.model else {}
    return load_config(recipe, model=shape_of(named.model, folder / "model"), teacher=teacher, device="cuda")


def shape_of(name, folder, **changes):
    """A model folder with that config, and the stub tokenizer."""
    shutil.copytree(stub_model(vision="vision_config" in SHAPES[name]), folder, dirs_exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return str(folder)
