"""Finds where the starting model's files keep each of the trainer's tensors, and which others they hold."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from harness.models.files import loaded_weight_files

Part = tuple[list[str], dict[str, torch.Tensor]]
"""A part is some of the model's tensors, with the forms that the exporter makes of them together."""


@dataclass(frozen=True)
class WeightFile:
    """This says what goes into the file that takes the place of one of the starting model's."""

    source: Path
    trained: dict[str, str]
    """For each name in the file, what the exporter calls that tensor. Tied tensors have the same."""
    unloaded: list[str]
    """These tensors are no part of the trainer's model, and keep their values."""

    @property
    def name(self) -> str:
        return as_safetensors(self.source.name)


def as_safetensors(name: str) -> str:
    """Gives a pickle of weights, or its index, the name under which transformers looks for safetensors."""
    return name.removeprefix("pytorch_").replace(".bin", ".safetensors") if ".safetensors" not in name else name


class StoredLayout:
    """This has the names, shapes and dtypes in a model's files."""

    def __init__(self, model: str) -> None:
        paths, self.index = loaded_weight_files(model)
        self._files = {path: load_state_dict(path, "meta") for path in paths}
        self.tensors = {name: tensor for held in self._files.values() for name, tensor in held.items()}

    def placed(self, model: PreTrainedModel, parts: list[Part], tied: dict[str, str]) -> list[WeightFile]:
        """Gives every form of `parts` a place. `tied` has a tensor's first name for each further one."""
        unplaced = {form: form for _, forms in parts for form in forms}
        forms = set(unplaced)
        # The model's tensors, each with its form unless it is split or joined.
        own = {name: next(iter(of)) if len(names) == len(of) == 1 else "" for names, of in parts for name in names}
        own |= {name: own[first] for name, first in tied.items()}
        files = []
        for path, held in self._files.items():
            file = WeightFile(path, {}, [])
            for name in held:
                candidates = [name, f"{model.base_model_prefix}.{name}"]  # A base model's names lack the prefix.
                loaded_as = None if name in forms else _loaded_as(name, model, own)
                if form := next(filter(forms.__contains__, candidates), None) or own.get(loaded_as or ""):
                    file.trained[name] = form
                    unplaced.pop(form, None)
                elif not loaded_as:  # Otherwise its old values would compete with the new, under the exporter's name.
                    file.unloaded.append(name)
            files.append(file)
        files[-1].trained.update(unplaced)
        return files


def _loaded_as(name: str, model: PreTrainedModel, own: dict[str, str]) -> str | None:
    """Returns the model's tensor into which transformers has read a stored one, if it has."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    renamed, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
    return next(filter(own.__contains__, (renamed, name)), None)


def as_update(files: list[WeightFile], parts: list[Part], *, with_unloaded: bool) -> list[WeightFile]:
    """Returns the files with the exporter's names, and with each part whole in one, so that it is gathered once."""
    update = [replace(file, trained={}, unloaded=file.unloaded if with_unloaded else []) for file in files]
    places = {form: new for new, old in zip(update, files, strict=True) for form in old.trained.values()}
    for _, forms in parts:
        places[min(forms)].trained.update({form: form for form in forms})
    return [file for file in update if file.trained or file.unloaded]
