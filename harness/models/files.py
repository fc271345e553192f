"""A model's config and tokenizer, by hub name or folder, without importing torch."""

import functools
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open
from tokenizers import Tokenizer

from harness.errors import UsageError
from harness.runtime.error_text import describe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

MASKED_LAYERS = {"full_attention", "sliding_attention"}
"""In these of a config's `layer_types`, tokens meet only through a mask."""
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
"""In the order in which transformers prefers them."""
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""transformers reads the first of these that there is."""
_SAMPLES_PER_FILE = 256
_SAMPLE_BYTES = 2**16


def name_and_revision(model: str) -> tuple[str, str | None]:
    """Split a hub model's `NAME@REVISION`. A folder has no revision, whatever its name."""
    name, _, revision = (model, "", "") if Path(model).is_dir() else model.partition("@")
    return name, revision or None


@functools.cache
def _hub_folder(model: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    name, revision = name_and_revision(model)
    if (parent := Path(model).parent).name == "checkpoints" and parent.is_dir():
        names = (path.name for path in parent.glob("step-*"))
        steps = ", ".join(sorted(names, key=lambda step: (len(step), step))) or "none"
        raise UsageError(f"there is no checkpoint {model}; that run has {steps}")
    try:
        disable_progress_bars()
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except GatedRepoError:
        raise UsageError(
            f"model {name!r} is gated: accept its terms on the hub, and log in with `hf auth login` or $HF_TOKEN"
        ) from None
    except Exception as error:
        reason = describe(error)[:160]
        raise UsageError(f"model {model!r} is neither a folder nor found on the hub ({reason})") from None


def model_folder(model: str, patterns: tuple[str, ...] = _SMALL_FILES) -> Path:
    """A hub model's folder gets only the files that match `patterns`."""
    return Path(model) if Path(model).is_dir() else _hub_folder(model, patterns)


def _read_json(model: str, name: str) -> dict[str, Any]:
    path = model_folder(model) / name
    return json.loads(path.read_bytes()) if path.is_file() else {}


def model_config(model: str, name: str = "config.json") -> dict[str, Any]:
    """The keys of its text part, if it has one, take the place of the whole model's."""
    config = _read_json(model, name)
    return config | config.get("text_config", {})


def model_type(model: str) -> str:
    """Returns the whole model's, and not its text part's."""
    return _read_json(model, "config.json").get("model_type", "")


def check_model(model: str) -> None:
    if "model_type" not in model_config(model):
        raise UsageError(f"the model {model!r} has no config.json that names its model_type")


def check_trainable_model(model: str) -> None:
    check_model(model)
    if quantization := model_config(model).get("quantization_config"):
        method = quantization.get("quant_method", "an unnamed method")
        raise UsageError(
            f"the model {model!r} is quantised ({method}), and cannot be trained; use its bfloat16 weights"
        )


def expert_count(model: str) -> int:
    """Counts those of one layer. A dense model has 0."""
    config = model_config(model)
    return config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts") or 0


def fingerprint(model: str) -> str:
    """Tells one model's weights from another's, wherever they lie, by 16 MB spread evenly over each file."""
    digest = hashlib.sha256()
    for path in weight_files(model):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def weight_files(model: str) -> list[Path]:
    for pattern in _WEIGHT_FILES:
        if paths := sorted(model_folder(model, (*_SMALL_FILES, pattern)).glob(pattern)):
            return paths
    return []


def loaded_weight_files(model: str) -> tuple[list[Path], Path | None]:
    """Returns the files that transformers has loaded the model from, and their index if they have one."""
    folder = model_folder(model)
    named = _read_json(model, "config.json").get("transformers_weights")
    for name in [named] if named else _ENTRY_FILES:
        if (folder / name).is_file():
            if not name.endswith(".json"):
                return [folder / name], None
            shards = set(_read_json(model, name)["weight_map"].values())
            return [folder / each for each in sorted(shards)], folder / name
    raise UsageError(f"the model {model!r} has none of the files {', '.join(_ENTRY_FILES)}")


def stores_experts_apart(model: str) -> bool:
    """Whether its files have tensors for each expert, and not one for all the experts of a layer."""
    for path in weight_files(model):
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                if any(".experts.0." in name for name in file.offset_keys()):
                    return True
    return False


def eos_token_ids(model: str) -> set[int]:
    """The ids at which SGLang ends a reply by itself."""
    ids = {load_tokenizer(model).eos_token_id}
    for name in ("config.json", "generation_config.json"):
        named = model_config(model, name).get("eos_token_id")
        ids.update(named if isinstance(named, list) else [named])
    return ids - {None}


def has_vocabulary_of(model: str, tokenizer_file: Path) -> bool:
    return Tokenizer.from_file(str(tokenizer_file)).get_vocab() == load_tokenizer(model).backend_tokenizer.get_vocab()


def check_teacher(teacher: str, model: str) -> None:
    """It must read every id that `model` can sample, and as the same text."""
    check_trainable_model(teacher)
    if load_tokenizer(teacher).get_vocab() != load_tokenizer(model).get_vocab():
        raise UsageError(f"the teacher {teacher!r} has another tokenizer than {model!r}")
    if vocab_size(teacher) < vocab_size(model):
        raise UsageError(f"the teacher {teacher!r} knows {vocab_size(teacher)} ids, and {model!r} {vocab_size(model)}")


def vocab_size(model: str) -> int:
    return model_config(model).get("vocab_size") or len(load_tokenizer(model))


@functools.cache
def load_tokenizer(model: str) -> "PreTrainedTokenizerFast":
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
