"""Computes the checksums that a server has once it holds the trainer's weights."""

import hashlib
import math
import re
from collections import defaultdict

import torch

from harness.models.wire import Checksums
from harness.trainer.export import Exporter
from harness.trainer.served_layout import ServedLayout, ServedLayouts
from harness.trainer.trainer import Trainer

PROOF_BYTES = 2**28
_ALWAYS_PROVED_UP_TO = 2**20
"""Elements. That takes in norms, biases and routers."""
_WIDENED_BELOW = 2**22
"""Elements. A server may keep a tensor this small in float32, whatever it was sent."""
_TOWER = re.compile("vision|visual|multi_modal")


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


class Proof:
    def __init__(self, trainer: Trainer, exporter: Exporter) -> None:
        self._exporter = exporter
        self._is_first = trainer.mesh.is_first
        self._kv_heads = getattr(trainer.model.config.get_text_config(), "num_key_value_heads", None)
        self._trains_tower = trainer.args.vision.train

    def checksums(self, served: list[str], dtype: str, ranks: int, turn: int, *, merged: bool = True) -> Checksums:
        """Every small tensor. Of the others, one of each kind or about PROOF_BYTES, from other layers at each `turn`.

        Turn 1, the first with changed weights, has them all: what an update leaves out, it leaves out every time.
        """
        sizes = {name: math.prod(spec.shape) for name, spec in self._exporter.specs(dtype).items()}
        layouts = self._layouts(served, dtype, ranks)
        covered = {part for layout in layouts.values() for part in layout.parts}
        stride = math.ceil(sum(map(sizes.__getitem__, covered)) * getattr(torch, dtype).itemsize / PROOF_BYTES)
        chosen = []
        kinds = defaultdict(list)
        for name, layout in layouts.items():
            if turn == 1 or sum(map(sizes.__getitem__, layout.parts)) <= _ALWAYS_PROVED_UP_TO:
                chosen.append(name)
            else:
                kinds[_kind(name)].append(name)
        chosen += [name for names in kinds.values() for name in names[turn % min(stride, len(names)) :: stride]]
        return {name: self._expected(layouts[name], dtype, merged) for name in chosen}

    def _expected(self, layout: ServedLayout, dtype: str, merged: bool) -> list[set[str]]:
        parts = dict(self._exporter.read(layout.parts, dtype, merged=merged))
        if not self._is_first:
            return []
        forms = layout.forms([parts[name] for name in layout.parts])
        first = forms[0][0]
        dtypes = {first.dtype, getattr(torch, dtype)} | ({torch.float32} if first.numel() < _WIDENED_BELOW else set())
        if layout.parts[0].endswith(".sinks"):  # SGLang narrows these, whatever its dtype.
            dtypes.add(torch.bfloat16)
        return [{_sha256(tensor.to(each)) for tensor in held for each in dtypes} for held in zip(*forms, strict=True)]

    def unprovable(self, served: list[str], dtype: str, ranks: int) -> list[str]:
        """Lists the kinds of tensor whose layout on the server is not known."""
        covered = {part for layout in self._layouts(served, dtype, ranks).values() for part in layout.parts}
        return sorted(set(map(_kind, self._ours(dtype) - covered)))

    def _ours(self, dtype: str) -> set[str]:
        return {name for name in self._exporter.specs(dtype) if self._trains_tower or not _TOWER.search(name)}

    def _layouts(self, served: list[str], dtype: str, ranks: int) -> dict[str, ServedLayout]:
        known = ServedLayouts(self._ours(dtype), ranks=ranks, kv_heads=self._kv_heads)
        return {name: layout for name in sorted(served) if (layout := known.of(name))}


def _sha256(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.contiguous().cpu().flatten().view(torch.uint8).numpy().data).hexdigest()
