"""A model's config and tokenizer, by hub name or folder, without importing torch."""

import functools
import json
from pathlib import Path
from typing import Any

from harness.errors import UsageError, describe


@functools.cache
def _hub_folder(model: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        disable_progress_bars()
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt", "*.model"]))
    except Exception as error:
        reason = describe(error)[:160]
        raise UsageError(f"model {model!r} is neither a folder nor found on the hub ({reason})") from None


def model_folder(model: str) -> Path:
    return Path(model) if Path(model).is_dir() else _hub_folder(model)


def model_config(model: str, name: str = "config.json") -> dict[str, Any]:
    path = model_folder(model) / name
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    return config | config.get("text_config", {})


def eos_token_ids(model: str) -> set[int]:
    """The ids at which SGLang ends a reply by itself."""
    found = [model_config(model, name).get("eos_token_id") for name in ("config.json", "generation_config.json")]
    found.append(load_tokenizer(model).eos_token_id)
    return {i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids])}


def vocab_size(model: str) -> int:
    return model_config(model).get("vocab_size") or len(load_tokenizer(model))


@functools.cache
def load_tokenizer(model: str) -> Any:
    import transformers

    folder = model_folder(model)
    # AutoTokenizer imports torch, and is needed only to convert an older format.
    plain = (folder / "tokenizer.json").is_file()
    if not plain and not (folder / "tokenizer_config.json").is_file():
        raise UsageError(f"model {model!r} has no tokenizer files")
    try:
        loader = transformers.PreTrainedTokenizerFast if plain else transformers.AutoTokenizer
        tokenizer = loader.from_pretrained(folder)
        # Some are saved with these switched on, and the backend is also called directly.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        return tokenizer
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer of {model!r}: {describe(error)[:200]}") from None
