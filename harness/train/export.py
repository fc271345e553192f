"""The trainer's weights as a plain model has them: gathered, with any adapter merged, in a given dtype.

Every rank runs each method, as gathering is a collective. Rank 0 does the writing and sending.
"""

import copy
import hashlib
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import transformers

from harness.errors import RunError
from harness.models.tensor_names import layout_in_sglang
from harness.train.sharding import MAIN, Channel
from harness.train.trainer import Trainer

BUCKET_BYTES = 2**29
PROOF_BYTES = 2**28


def _dtype(name: str | torch.dtype) -> torch.dtype:
    return getattr(torch, name) if isinstance(name, str) else name


class Exporter:
    def __init__(self, trainer: Trainer) -> None:
        self._model = trainer.model
        self._is_first = trainer.rank == 0
        # Taken once. These share memory with the shards, whereas a module's own attributes change during a step.
        self._state = self._model.state_dict()
        tied = dict(self._model.named_parameters(remove_duplicate=False)).keys() - dict(self._model.named_parameters())
        self._tensors = {
            name.replace(".base_layer", ""): tensor
            for name, tensor in self._state.items()
            if name not in tied and ".lora_" not in name
        }

    def read(
        self, names: Iterable[str], dtype: str | torch.dtype, channel: Channel = MAIN
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name in names:
            tensor = channel.whole(self._tensors[name])
            owner, _, leaf = name.rpartition(".")
            if leaf == "weight" and f"{owner}.lora_A.default.weight" in self._state:
                tensor = tensor + self._adapter_change(owner, channel)
            yield name, tensor.to(_dtype(dtype)) if tensor.is_floating_point() else tensor

    def _adapter_change(self, owner: str, channel: Channel) -> torch.Tensor:
        layer = self._model.get_submodule(owner)
        down = channel.whole(self._state[f"{owner}.lora_A.default.weight"])  # [rank, in]
        up = channel.whole(self._state[f"{owner}.lora_B.default.weight"])  # [out, rank]
        change = up @ down * layer.scaling["default"]
        return change.T if layer.fan_in_fan_out else change

    def copy_into(self, model: transformers.PreTrainedModel) -> None:
        targets = model.state_dict()
        for name, tensor in self.read(self._tensors, model.dtype):
            targets[name].copy_(tensor)

    def save_model(self, folder: Path, dtype: str | torch.dtype, channel: Channel = MAIN) -> None:
        state = {name: tensor.cpu() for name, tensor in self.read(self._tensors, dtype, channel) if self._is_first}
        if not self._is_first:
            return
        # An empty twin does the saving: it has no adapter or shards, and knows the names on disk.
        with torch.device("meta"):
            twin = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(self._model.config))
        twin.generation_config = self._model.generation_config
        twin.to(_dtype(dtype))
        twin.save_pretrained(folder, state_dict=state)
        for weights in folder.glob("*.safetensors"):  # Written for their owner alone, whatever the umask.
            shutil.copymode(folder / "config.json", weights)

    def checksums(self, served: list[str], dtype: str, ranks: int, turn: int) -> dict[str, list[str]]:
        """What each of a server's `ranks` should hold, for about PROOF_BYTES of tensors: others at each `turn`."""
        kv_heads = getattr(self._model.config.get_text_config(), "num_key_value_heads", None)
        layouts = {
            name: layout
            for name in sorted(served)
            if (layout := layout_in_sglang(name, self._tensors, ranks=ranks, kv_heads=kv_heads))
        }
        if not layouts:
            return {}
        elements = sum(self._tensors[part].numel() for layout in layouts.values() for part in layout.parts)
        stride = math.ceil(elements * _dtype(dtype).itemsize / PROOF_BYTES) | 1  # Odd, to meet every kind.
        first = turn % min(stride, len(layouts))
        sums = {}
        for name in list(layouts)[first::stride]:
            parts, split_dim = layouts[name]
            shards = [tensor.chunk(ranks, split_dim) for _, tensor in self.read(parts, dtype)]
            if self._is_first:
                sums[name] = [_sha256(torch.cat(pieces)) for pieces in zip(*shards, strict=True)]
        return sums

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
            filled += tensor.numel() * _dtype(dtype).itemsize
        return lots


def _sha256(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.cpu().contiguous().view(torch.uint8).numpy().data).hexdigest()
