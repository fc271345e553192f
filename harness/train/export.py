"""The trainer's weights as a plain model has them: gathered, with any adapter merged, in a given dtype.

Every rank runs each method, as gathering is a collective. Rank 0 does the writing and sending.
"""

import copy
import hashlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from harness.errors import RunError
from harness.train.broadcast import Broadcaster
from harness.train.trainer import Trainer, whole

BUCKET_BYTES = 2**29
PROOF_BYTES = 2**28

# How SGLang holds a projection: the tensors that it joins, and the dimension that it splits among ranks.
_LAYOUTS = {
    "qkv_proj": (("q_proj", "k_proj", "v_proj"), 0),
    "gate_up_proj": (("gate_proj", "up_proj"), 0),
    "o_proj": (("o_proj",), 1),
    "down_proj": (("down_proj",), 1),
}


class Exporter:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._model = trainer, trainer.model
        self._broadcaster = Broadcaster(trainer.device) if trainer.rank == 0 else None
        tied = dict(self._model.named_parameters(remove_duplicate=False)).keys() - dict(self._model.named_parameters())
        self._tensors = {
            name.replace(".base_layer", ""): tensor
            for name, tensor in self._model.state_dict().items()
            if name not in tied and ".lora_" not in name
        }

    def version(self) -> int:
        return self._trainer.version

    def _read(self, names: Iterable[str], dtype: str | torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        if reshard := getattr(self._trainer.scorer, "reshard", None):
            reshard()
        for name in names:
            tensor = whole(self._tensors[name])
            module = self._model.get_submodule(name.rpartition(".")[0])
            if name.endswith(".weight") and hasattr(module, "lora_A"):
                a, b = whole(module.lora_A["default"].weight), whole(module.lora_B["default"].weight)
                change = b @ a * module.scaling["default"]
                tensor = tensor + (change.T if module.fan_in_fan_out else change)
            if tensor.is_floating_point():
                tensor = tensor.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
            yield name, tensor

    def _require(self, version: int | None) -> None:
        if version not in (None, self._trainer.version):
            raise RunError(f"the trainer has moved on from version {version}")

    def copy_into(self, model: Any) -> None:
        targets = model.state_dict()
        for name, tensor in self._read(self._tensors, model.dtype):
            targets[name].copy_(tensor)

    def save_model(self, folder: Path, dtype: str | torch.dtype, version: int | None = None) -> None:
        self._require(version)
        first = self._trainer.rank == 0
        state = {name: tensor.cpu() for name, tensor in self._read(self._tensors, dtype) if first}
        if first:
            # An empty twin does the saving: it has no adapter or shards, and knows the names on disk.
            with torch.device("meta"):
                twin = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(self._model.config))
            twin.generation_config = self._model.generation_config
            twin.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
            twin.save_pretrained(folder, state_dict=state)
            for weights in folder.glob("*.safetensors"):  # Written for their owner alone, whatever the umask.
                shutil.copymode(folder / "config.json", weights)

    def checksums(self, served: list[str], dtype: str, ranks: int, version: int) -> dict[str, list[str]]:
        """What each of a server's `ranks` should hold, for PROOF_BYTES of tensors that change with `version`."""
        self._require(version)
        layouts = {name: layout for name in sorted(served) if (layout := self._layout(name, ranks))}
        size = sum(self._tensors[part].numel() for parts, _ in layouts.values() for part in parts)
        stride = -(-size * getattr(torch, dtype).itemsize // PROOF_BYTES) | 1  # Odd, to meet every kind.
        sums = {}
        for name in list(layouts)[version % min(stride, len(layouts) or 1) :: stride]:
            parts, dim = layouts[name]
            shards = [tensor.chunk(ranks, dim) for _, tensor in self._read(parts, dtype)]
            if self._trainer.rank == 0:
                held = (torch.cat(pieces).cpu().contiguous() for pieces in zip(*shards, strict=True))
                sums[name] = [hashlib.sha256(t.view(torch.uint8).numpy().data).hexdigest() for t in held]
        return sums

    def _layout(self, name: str, ranks: int) -> tuple[list[str], int] | None:
        *prefix, kind, leaf = ["", *name.split(".")]
        if leaf != "weight" or kind not in _LAYOUTS:
            return None
        heads = getattr(self._model.config.get_text_config(), "num_key_value_heads", None) or ranks
        parts = [".".join([*prefix[1:], part, leaf]) for part in _LAYOUTS[kind][0]]
        if any(part not in self._tensors for part in parts) or (kind == "qkv_proj" and heads % ranks):
            return None
        return parts, _LAYOUTS[kind][1]

    def buckets(self, dtype: str) -> list[dict[str, list[int]]]:
        """Names and shapes, in lots of about BUCKET_BYTES."""
        if any(tensor.ndim > 2 for tensor in self._tensors.values()):
            raise RunError("transformers and SGLang name this model's tensors differently")
        lots: list[dict[str, list[int]]] = []
        filled = BUCKET_BYTES
        for name, tensor in self._tensors.items():
            if filled >= BUCKET_BYTES:
                lots.append({})
                filled = 0
            lots[-1][name] = list(tensor.shape)
            filled += tensor.numel() * getattr(torch, dtype).itemsize
        return lots

    def host_group(self, server_url: str, server_device: str) -> tuple[str, int, str] | None:
        return self._broadcaster.host(server_url, server_device) if self._broadcaster else None

    def join_group(self, name: str, size: int) -> None:
        if self._broadcaster:
            self._broadcaster.join(name, size)

    def broadcast(self, names: list[str], dtype: str) -> None:
        tensors = [tensor for _, tensor in self._read(names, dtype)]
        if self._broadcaster:
            self._broadcaster.send(tensors)
