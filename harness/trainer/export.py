"""The trainer's weights as the model's own files have them: gathered, under those names, with any adapter merged.

SGLang reads those names, and silently skips some others. Every rank runs each method, as gathering is a collective.
Rank 0 does the writing and sending.
"""

import contextlib
import copy
import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from harness.models.files import model_config
from harness.models.wire import TensorSpec
from harness.trainer.lora import plain_name
from harness.trainer.model_writer import ModelWriter, share_like
from harness.trainer.sharding import MAIN, RankGroup
from harness.trainer.stored_layout import Part, StoredLayout, WeightFile, as_update
from harness.trainer.trainer import Trainer

BUCKET_BYTES = 2**29


class Exporter:
    """An exporter reads and saves one rank's weights in the form of the model's files."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._model = model = trainer.model
        self._is_first = trainer.mesh.is_first
        # Taken once. These share memory with the shards, whereas a module's own attributes change during a step.
        self._state = model.state_dict()
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        named = model.named_parameters(remove_duplicate=False)
        tied = {plain_name(name): plain_name(first_names[each]) for name, each in named if name != first_names[each]}
        plain = {plain_name(name): tensor for name, tensor in self._state.items() if ".lora_" not in name}
        self._tensors = {name: tensor for name, tensor in plain.items() if name not in tied}
        # transformers looks shapes up by a parameter's plain name, which an adapter's wrappers hide.
        self._unadapted = copy.copy(model)
        vars(self._unadapted)["get_parameter"] = self._tensors.__getitem__

        # transformers may split or join the tensors of one module, so those are renamed together.
        modules: dict[str, list[str]] = defaultdict(list)
        for name in self._tensors:
            modules[_module_of(name)].append(name)
        self._stored = StoredLayout(trainer.args.model)
        self._modules = [part for names in modules.values() for part in self._smallest_parts(names)]
        self._forms = {name: form for _, forms in self._modules for name, form in forms.items()}
        self._files = self._stored.placed(model, self._modules, tied)
        has_parts = "text_config" in model_config(trainer.args.model)
        self._is_text_part = has_parts and not hasattr(model.config, "text_config")
        """Servers then hold more than the trainer, such as a vision tower, and may refuse an update without it."""
        self._stay_float32 = self._find_float32()
        self._writer = ModelWriter(trainer.args, model, self._stored, self._files) if self._is_first else None

    def of_copies(self, copies: dict[str, torch.Tensor]) -> "Exporter":
        """Returns one that reads these copies of the trained weights, and may save them from another thread."""
        other = copy.copy(self)
        other._state = self._state | {name: copies[name] for name in self._trainer.trainable}
        by_plain_name = {plain_name(name): tensor for name, tensor in other._state.items()}
        other._tensors = {name: by_plain_name[name] for name in self._tensors}
        return other

    def _smallest_parts(self, names: list[str]) -> list[Part]:
        """Divides a module whose tensors are saved independently, so that a router is read without its experts."""
        together = self._saved_forms(names)
        with contextlib.suppress(Exception):  # A tensor that is joined to others may not convert alone.
            apart = [([name], self._saved_forms([name])) for name in names]
            shapes = sorted((name, form.shape) for _, forms in apart for name, form in forms.items())
            if shapes == sorted((name, form.shape) for name, form in together.items()):
                return apart
        return [(names, together)]

    def _saved_forms(self, names: list[str]) -> dict[str, torch.Tensor]:
        """Tensors on the meta device."""
        forms = {
            name: torch.empty(self._tensors[name].shape, dtype=self._tensors[name].dtype, device="meta")
            for name in names
        }
        return self._as_saved(forms)

    def _as_saved(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        saved = revert_weight_conversion(self._unadapted, tensors)
        for name, tensor in saved.items():
            # transformers turns Qwen3-VL's experts on loading, and does not turn them back.
            stored = self._stored.tensors.get(name)
            if tensor.ndim == 3 and stored is not None and tensor.mT.shape == stored.shape != tensor.shape:
                saved[name] = tensor.mT.contiguous()
        return saved

    def _find_float32(self) -> set[str]:
        """What the architecture keeps in float32, such as a router's bias, or what a narrower checkpoint does."""
        kept = self._model._keep_in_fp32_modules_strict or ()
        stored = self._stored.tensors
        dtypes = {
            form: stored[name].dtype for file in self._files for name, form in file.trained.items() if name in stored
        }
        is_narrow = not {torch.bfloat16, torch.float16}.isdisjoint(dtypes.values())
        stored_wide = {name for name, dtype in dtypes.items() if is_narrow and dtype == torch.float32}
        return stored_wide | {name for name in self._forms if any(part in name for part in kept)}

    def _bytes_of(self, names: Iterable[str], dtype: str) -> int:
        return sum(self._forms[name].numel() * self._dtype_of(name, dtype).itemsize for name in names)

    def _dtype_of(self, name: str, dtype: str) -> torch.dtype:
        form = self._forms[name]
        return form.dtype if name in self._stay_float32 or not form.is_floating_point() else getattr(torch, dtype)

    def specs(self, dtype: str) -> dict[str, TensorSpec]:
        return {
            name: TensorSpec(list(form.shape), str(self._dtype_of(name, dtype)).removeprefix("torch."))
            for name, form in self._forms.items()
        }

    def read(
        self, names: Collection[str], dtype: str, ranks_group: RankGroup = MAIN, *, merged: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields them in the order of `specs`."""
        wanted = set(names)
        for ours, forms in self._modules:
            if not wanted.isdisjoint(forms):
                dtypes = {self._dtype_of(name, dtype) for name in forms}
                narrow = dtypes.pop() if len(dtypes) == 1 else None
                whole = {name: self._whole(name, ranks_group, narrow, merged=merged) for name in ours}
                saved = self._as_saved(whole)
                yield from ((name, saved[name].to(self._dtype_of(name, dtype))) for name in forms if name in wanted)

    def _whole(
        self, name: str, ranks_group: RankGroup, narrow: torch.dtype | None = None, *, merged: bool = True
    ) -> torch.Tensor:
        """Unless an adapter is to be merged, shards are made `narrow` first, which halves what is gathered."""
        shard = self._tensors[name]
        if merged and (adapter := self._trainer.adapter):
            return adapter.merged(name, self._state, ranks_group.whole(shard), ranks_group)
        return ranks_group.whole(shard.detach().to(narrow or shard.dtype))

    def buckets(self, dtype: str) -> list[dict[str, TensorSpec]]:
        """Each bucket has about BUCKET_BYTES, with the widest dtypes first, so that all are aligned in one buffer.

        No module is divided: SGLang joins some tensors, such as DeepSeek's two first projections, within one call.
        """
        specs = self.specs(dtype)
        buckets: list[list[str]] = []
        filled = BUCKET_BYTES
        for _, parts in itertools.groupby(self._modules, lambda part: _module_of(part[0][0])):
            names = [name for _, forms in parts for name in forms]
            if filled >= BUCKET_BYTES:
                buckets.append([])
                filled = 0
            buckets[-1] += names
            filled += self._bytes_of(names, dtype)
        for names in buckets:
            names.sort(key=lambda name: -self._dtype_of(name, dtype).itemsize)
        return [{name: specs[name] for name in names} for names in buckets]

    def copy_into(self, model: transformers.PreTrainedModel) -> None:
        targets = model.state_dict()
        for name in self._tensors:
            targets[name].copy_(self._whole(name, MAIN))

    def save_adapter(self, folder: Path, ranks_group: RankGroup = MAIN) -> None:
        factors = {name: ranks_group.whole(self._state[name]).cpu() for name in self._trainer.trainable}
        if self._is_first and self._trainer.adapter:
            self._trainer.adapter.save(folder, factors)
            share_like(folder / "adapter_config.json")

    def save_model(self, folder: Path, dtype: str) -> None:
        """Writes an update for servers: a config, and each tensor once, under the name that a broadcast gives it."""
        files = as_update(self._files, self._modules, with_unloaded=self._is_text_part)
        self._save_weights(folder, files, dtype, MAIN)
        if self._writer:
            self._writer.write_config(folder, dtype)

    def save_checkpoint(self, folder: Path, dtype: str, ranks_group: RankGroup = MAIN) -> None:
        """Writes the starting model's folder anew, with the trainer's weights."""
        self._save_weights(folder, self._files, dtype, ranks_group)
        if self._writer:
            self._writer.write_side_files(folder, dtype)

    def _save_weights(self, folder: Path, files: list[WeightFile], dtype: str, ranks_group: RankGroup) -> None:
        gathered = (self._gathered(file.trained, dtype, ranks_group) for file in files)
        if self._writer:
            self._writer.write_weights(folder, files, gathered)
        else:
            deque(gathered, maxlen=0)  # They take their part in each gathering.

    def _gathered(self, forms: dict[str, str], dtype: str, ranks_group: RankGroup) -> dict[str, torch.Tensor]:
        """Gives rank 0 a copy on the host for each name in `forms`, as experts and tied tensors share their memory."""
        names = defaultdict(list)
        for name, form in forms.items():
            names[form].append(name)
        return {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for form, tensor in self.read(names, dtype, ranks_group)
            if self._is_first
            for name in names[form]
        }

    def saving_bytes(self, dtype: str) -> int:
        """Returns the host's memory that rank 0 needs to save the model, which it gathers one file at a time."""
        return max(self._bytes_of(file.trained.values(), dtype) for file in self._files)


def _module_of(name: str) -> str:
    return name.rsplit(".", 2)[0]
