"""The trainer's weights as the model's own files have them: gathered, under those names, with any adapter merged.

SGLang reads those names, and silently skips some others. Every rank runs each method, as gathering is a collective.
Rank 0 does the writing and sending.
"""

import contextlib
import copy
import itertools
import json
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion

from harness.models.files import model_folder, weight_files
from harness.models.loading import auto_class
from harness.models.wire import TensorSpec
from harness.trainer.lora import plain_name
from harness.trainer.sharding import MAIN, RankGroup
from harness.trainer.trainer import Trainer

BUCKET_BYTES = 2**29


class Exporter:
    """An exporter reads and saves one rank's weights in the form of the model's files."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._model = model = trainer.model
        self._is_first = trainer.mesh.is_first
        self._source = model_folder(trainer.args.model)
        # Taken once. These share memory with the shards, whereas a module's own attributes change during a step.
        self._state = model.state_dict()
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters())
        self._tensors = {plain_name(k): v for k, v in self._state.items() if k not in tied and ".lora_" not in k}
        # transformers looks shapes up by a parameter's plain name, which an adapter's wrappers hide.
        self._unadapted = copy.copy(model)
        vars(self._unadapted)["get_parameter"] = self._tensors.__getitem__

        # transformers may split or join the tensors of one module, so those are renamed together.
        modules: dict[str, list[str]] = defaultdict(list)
        for name in self._tensors:
            modules[_module_of(name)].append(name)
        self._stored_shapes = {name: file.get_slice(name).get_shape() for name, file in self._stored()}
        self._modules = [part for names in modules.values() for part in self._smallest_parts(names)]
        self._forms = {name: form for _, forms in self._modules for name, form in forms.items()}
        self._empty: transformers.PreTrainedModel | None = None
        self._stay_float32 = self._find_float32()

    def of_copies(self, copies: dict[str, torch.Tensor], dtype: str) -> "Exporter":
        """Returns one that reads these copies of the trained weights, and may save them from another thread."""
        other = copy.copy(self)
        other._state = self._state | {name: copies[name] for name in self._trainer.trainable}
        by_plain_name = {plain_name(name): tensor for name, tensor in other._state.items()}
        other._tensors = {name: by_plain_name[name] for name in self._tensors}
        other._empty = self._empty_model(dtype) if self._is_first else None
        return other

    def _empty_model(self, dtype: str) -> transformers.PreTrainedModel:
        """It does the saving, as it has no adapter or shards. Building it changes torch's defaults for all threads."""
        args = self._trainer.args
        with torch.device("meta"):
            empty = auto_class(args.model, args.vision).from_config(copy.deepcopy(self._model.config))
        empty.generation_config = self._model.generation_config
        return empty.to(getattr(torch, dtype))

    def _smallest_parts(self, names: list[str]) -> list[tuple[list[str], dict[str, torch.Tensor]]]:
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
            if tensor.ndim == 3 and list(tensor.mT.shape) == self._stored_shapes.get(name) != list(tensor.shape):
                saved[name] = tensor.mT.contiguous()
        return saved

    def _stored(self) -> Iterator[tuple[str, safe_open]]:
        """Finds each tensor's name in the model's files, with its file."""
        for path in weight_files(self._trainer.args.model):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    yield from ((name, file) for name in file.offset_keys())

    def _find_float32(self) -> set[str]:
        """What the architecture keeps in float32, such as a router's bias, or what a narrower checkpoint does."""
        kept = self._model._keep_in_fp32_modules_strict or ()
        dtypes = {name: file.get_slice(name).get_dtype() for name, file in self._stored()}
        is_narrow = bool({"BF16", "F16"} & set(dtypes.values()))
        stored_wide = {name for name, dtype in dtypes.items() if is_narrow and dtype == "F32"}
        return stored_wide | {name for name in self._forms if any(part in name for part in kept)}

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
            filled += sum(self._forms[name].numel() * self._dtype_of(name, dtype).itemsize for name in names)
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
            _share(folder, like="adapter_config.json")

    def save_model(self, folder: Path, dtype: str, ranks_group: RankGroup = MAIN) -> None:
        tensors = self.read(self._forms, dtype, ranks_group)
        # Copies, as the experts of a layer are views of one tensor.
        state = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors if self._is_first}
        if not self._is_first:
            return
        source_config = json.loads((self._source / "config.json").read_bytes())
        is_text_part = "text_config" in source_config and not hasattr(self._model.config, "text_config")
        if is_text_part:  # The rest, such as a vision tower, was never loaded, and goes along as it is.
            is_ours = ("language_model.", "lm_head.")
            state |= {
                name: file.get_tensor(name) for name, file in self._stored() if not any(p in name for p in is_ours)
            }
        (self._empty or self._empty_model(dtype)).save_pretrained(folder, state_dict=state, save_original_format=False)
        if is_text_part:
            for config in (source_config, source_config["text_config"]):
                config.pop("torch_dtype", None)
                config["dtype"] = dtype
            (folder / "config.json").write_text(json.dumps(source_config, indent=2))
        # A model with vision cannot be served without them.
        for settings in (*self._source.glob("*processor_config.json"), *self._source.glob("chat_template.json")):
            shutil.copyfile(settings, folder / settings.name)
        _share(folder, like="config.json")


def _module_of(name: str) -> str:
    return name.rsplit(".", 2)[0]


def _share(folder: Path, like: str) -> None:
    """safetensors writes files for their owner alone, whatever the umask."""
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / like, weights)
