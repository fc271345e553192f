"""The shapes of the recipes' models, as their published configs give them. No weights go with them."""

import json
import shutil
from pathlib import Path

from harness.testing import stub_model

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
SHAPES = {
    "Qwen/Qwen3-0.6B": _QWEN3
    | {
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-8B": _QWEN3 | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288},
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


def shape_of(name, folder, **changes):
    """A model folder with that config, and the stub tokenizer."""
    shutil.copytree(stub_model(), folder, dirs_exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return str(folder)
