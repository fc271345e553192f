"""Writes the starting model's folder anew: its own files, with new weights and the few settings that training changes.

All that it takes from that folder is read as the trainer starts, so the folder may then move, change or go.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.files import model_folder
from harness.models.rope import rope_overrides, with_overrides
from harness.models.side_files import side_files
from harness.trainer.stored_layout import StoredLayout, WeightFile, as_safetensors

_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_DTYPE_KEYS = ("torch_dtype", "dtype")


class ModelWriter:
    """Rank 0's writer holds the starting model's files, and those of its tensors that the trainer does not load."""

    def __init__(self, args: Config, model: PreTrainedModel, stored: StoredLayout, files: list[WeightFile]) -> None:
        self._index = json.loads(stored.index.read_bytes()) if stored.index else {}
        self._index_name = stored.index and as_safetensors(stored.index.name)
        self._stored_dtypes = {tensor.dtype for tensor in stored.tensors.values()}
        self._unloaded = {name: tensor for file in files for name, tensor in _read_unloaded(file)}
        self._config = (model_folder(args.model) / _CONFIG).read_bytes()
        self._rope = rope_overrides(args)
        self._files = side_files(args.model, [file.source for file in files], args.output_dir)
        self._stop_at(_reply_ends(args), model)

    def _stop_at(self, ends: list[int], model: PreTrainedModel) -> None:
        """A base model's files name only the end of a text, so others would sample on past the end of a turn."""
        settings = model.generation_config  # transformers makes it of config.json if there is no file.
        named = settings.eos_token_id
        known = named if isinstance(named, list) else [] if named is None else [named]
        if added := [token for token in ends if token not in known]:
            try:
                written = json.loads(self._files[_GENERATION_CONFIG])
            except (KeyError, ValueError):
                written = json.loads(settings.to_json_string())
            written.pop("_from_model_config", None)  # With it, transformers 4 may go back to config.json.
            self._files[_GENERATION_CONFIG] = _as_json(written | {"eos_token_id": [*known, *added]})

    def write_weights(self, folder: Path, files: list[WeightFile], trained: Iterator[dict[str, torch.Tensor]]) -> None:
        """`trained` yields each file's tensors in turn, so that only one file's are in memory."""
        folder.mkdir(parents=True, exist_ok=True)
        size = sum(self._write_file(folder, file, next(trained)) for file in files)
        if self._index_name:
            places = {name: file.name for file in files for name in (*file.trained, *file.unloaded)}
            metadata = (self._index.get("metadata") or {}) | {"total_size": size}
            index = self._index | {"metadata": metadata, "weight_map": dict(sorted(places.items()))}
            (folder / self._index_name).write_bytes(_as_json(index))

    def _write_file(self, folder: Path, file: WeightFile, trained: dict[str, torch.Tensor]) -> int:
        tensors = trained | {name: self._unloaded[name] for name in file.unloaded}
        save_file(tensors, folder / file.name, {"format": "pt"})
        return sum(tensor.nbytes for tensor in tensors.values())

    def write_side_files(self, folder: Path, dtype: str) -> None:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        self.write_config(folder, dtype)

    def write_config(self, folder: Path, dtype: str) -> None:
        """It comes last, and keeps its very bytes if nothing in it changes."""
        source = json.loads(self._config)
        config = _with_dtype(with_overrides(source, self._rope), dtype)
        if not any(map(config.get, _DTYPE_KEYS)) and getattr(torch, dtype) not in self._stored_dtypes:
            config["torch_dtype"] = dtype  # transformers 4 and 5 both know this spelling.
        (folder / _CONFIG).write_bytes(self._config if config == source else _as_json(config))
        share_like(folder / _CONFIG)


def _read_unloaded(file: WeightFile) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields copies, as the tensors that are read lie in the mapped file."""
    held = load_state_dict(file.source) if file.unloaded else {}
    for name in file.unloaded:
        yield name, held[name].clone(memory_format=torch.contiguous_format)


def _reply_ends(args: Config) -> list[int]:
    from harness.chat.format import chat_format  # Here, as it loads the renderers.

    try:
        return chat_format(args).reply_ends()
    except UsageError:  # A rollout function of the user's needs no chat format.
        return []


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Sets the keys that a config and its parts have for it, and adds none."""
    parts = {key: part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict)}
    changed = {key: _with_dtype(part, dtype) for key, part in parts.items()}
    return config | changed | {key: dtype for key in _DTYPE_KEYS if config.get(key)}


def _as_json(table: dict[str, Any]) -> bytes:
    return json.dumps(table, indent=2).encode() + b"\n"


def share_like(path: Path) -> None:
    """Gives the weights beside a file its mode: safetensors writes them for their owner alone, whatever the umask."""
    for weights in path.parent.glob("*.safetensors"):
        shutil.copymode(path, weights)
