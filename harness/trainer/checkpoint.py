"""A checkpoint's tensors: the model as transformers loads it, and what an exact resume needs.

All of it is safetensors and JSON, so that reading one never unpickles. Shards fit any mesh.
"""

import itertools
import json
import logging
import math
import re
import socket
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from harness.errors import DamagedCheckpoint, RunError, UsageError
from harness.hardware.memory import available_memory
from harness.runtime.error_text import describe
from harness.trainer.export import Exporter
from harness.trainer.optimizer import ADAM_MOMENTS
from harness.trainer.sharding import RankGroup
from harness.trainer.trainer import Trainer

log = logging.getLogger(__name__)

FILE_BYTES = 2**27
STAGING_SHARE = 0.8
"""A checkpoint's copy may take so much of the memory that a host has left."""

warnings.filterwarnings("ignore", "torch.distributed is (disabled, )?unavailable")


def training_state(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The live float32 weights and Adam's moments."""
    state = {}
    for name, parameter in trainer.trainable.items():
        state[name] = parameter.detach()
        for moment, values in zip(ADAM_MOMENTS, trainer.optimizer.moments[name], strict=True):
            state[f"{name}.{moment}"] = values
    return state


@dataclass(frozen=True)
class Contents:
    """These are one rank's part of a checkpoint: the trainer's own tensors, or copies that it may train on beside."""

    state: dict[str, torch.Tensor]
    exporter: Exporter
    description: dict[str, Any]


def contents_of(trainer: Trainer, exporter: Exporter, version: int) -> Contents:
    steps = {name: int(count) for name, count in trainer.optimizer.steps.items()}
    description = {"version": version, "adam_steps": steps, "adapts": trainer.adapts}
    return Contents(training_state(trainer), exporter, description)


def staged(trainer: Trainer, live: Contents, ranks_group: RankGroup) -> Contents | None:
    """Copies them to the host. Returns None, on every rank, if some host lacks the memory."""
    trained = sum(parameter.numel() for parameter in trainer.trainable.values())
    needed = staging_bytes(trained, trainer.mesh.degrees.ranks)
    if trainer.mesh.is_first:  # It gathers the model's own files too, one at a time.
        needed += live.exporter.saving_bytes(trainer.dtype_name)
    asked = trainer.mesh.of_each_rank((socket.gethostname(), needed, available_memory()))
    for host, _, available in asked:
        if sum(size for other, size, _ in asked if other == host) > STAGING_SHARE * available:
            return None
    state = {name: ranks_group.on_host(tensor, copy=True) for name, tensor in live.state.items()}
    return Contents(state, live.exporter.of_copies(state), live.description)


def staging_bytes(trained_parameters: int, ranks: int) -> int:
    """One rank's copy has float32 weights and both of Adam's moments."""
    return 4 * (1 + len(ADAM_MOMENTS)) * trained_parameters // ranks


def save(trainer: Trainer, contents: Contents, folder: Path, ranks_group: RankGroup) -> None:
    state = contents.state
    ranks = trainer.mesh.degrees.ranks
    contents.exporter.save_checkpoint(folder, trainer.dtype_name, ranks_group)
    if trainer.adapter:
        contents.exporter.save_adapter(folder / "adapter", ranks_group)
    try:
        # The writer holds a whole file in memory, twice.
        offsets = itertools.accumulate(tensor.numel() * 4 for tensor in state.values())
        files = {name: 1 + offset // (FILE_BYTES * ranks) for name, offset in zip(state, offsets, strict=True)}
        writer = dcp.HuggingFaceStorageWriter(str(folder / "trainer"), files, save_distributed=True)
        dcp.save(state, storage_writer=writer, process_group=ranks_group.group, no_dist=ranks == 1)
    except dcp.CheckpointException as error:  # Not an Exception, so nothing above would report it.
        raise RunError(f"cannot write {folder}: {_first_cause(error)}") from None
    if trainer.mesh.is_first:
        sizes = {path.name: path.stat().st_size for path in sorted(folder.glob("trainer/*.safetensors"))}
        (folder / "trainer" / "state.json").write_text(json.dumps(contents.description | {"files": sizes}))


class _Description(BaseModel):
    """This is `trainer/state.json`."""

    version: int
    adam_steps: dict[str, int]
    adapts: dict[str, Any] | None = None
    files: dict[str, int] = {}
    """The size of each file of tensors, by which a damaged one is named. Earlier releases did not record it."""


def load(trainer: Trainer, folder: Path) -> int:
    """Returns the version of the weights. All is checked first, so a refusal leaves the trainer as it was."""
    saved = _read_description(folder / "trainer" / "state.json")
    steps = saved.adam_steps
    # An adapter that left the experts out is this one with their factors as they start, which change nothing.
    fresh = trainer.adapter.expert_factors - steps.keys() if trainer.adapter else set()
    if steps.keys() != trainer.trainable.keys() - fresh or saved.adapts != trainer.adapts:
        raise UsageError(f"{folder} was trained with another model, or other trainer.lora or vision settings")
    state = {key: each for key, each in training_state(trainer).items() if not key.startswith(tuple(fresh))}
    _check_tensors(folder / "trainer", state, saved.files)
    try:
        reader = dcp.HuggingFaceStorageReader(str(folder / "trainer"))
        dcp.load(state, storage_reader=reader, no_dist=trainer.mesh.degrees.ranks == 1)
    except dcp.CheckpointException as error:
        raise UsageError(f"cannot resume from {folder}: {_first_cause(error)}") from None
    for name, count in trainer.optimizer.steps.items():
        count.fill_(steps.get(name, 0))
    if trainer.mesh.is_first:
        _warn_of_damaged_model(folder)
    return saved.version


def _damaged(path: Path, why: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"the checkpoint is damaged: {path} {why}")


def _read_description(path: Path) -> _Description:
    try:
        return _Description.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        raise _damaged(path, "is missing") from None
    except OSError as error:
        raise _damaged(path, f"cannot be read ({error.strerror})") from None
    except ValidationError:
        raise _damaged(path, "is empty, cut short or changed") from None


def _shapes_in(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise _damaged(path, f"is empty, cut short or unreadable ({error})") from None


def _check_tensors(folder: Path, state: dict[str, torch.Tensor], sizes: dict[str, int]) -> None:
    """torch would load the shards that it finds, and leave the rest of a tensor as it is."""
    shapes = {path: _shapes_in(path) for path in sorted(folder.glob("*.safetensors"))}
    found: Counter[str] = Counter()
    for held in shapes.values():
        found.update({name: math.prod(shape) for name, shape in held.items()})
    if not (name := next((name for name, tensor in state.items() if found[name] != tensor.numel()), None)):
        return
    count = f"{found[name]:,} of the {state[name].numel():,} values of {name}"
    for path in map(folder.joinpath, sizes):
        if path not in shapes:
            raise _damaged(path, "is missing")
        if path.stat().st_size != sizes[path.name]:
            raise _damaged(path, f"has changed since it was written, which leaves {count}")
    # Each rank's file has the same name, but for the rank's number.
    beside = (re.sub(r"^shard-\d+", "shard-*", path.name) for path, held in shapes.items() if name in held)
    raise DamagedCheckpoint(
        f"the checkpoint is damaged, or of another model: {folder / next(beside, 'shard-*.safetensors')} hold {count}"
    )


def _warn_of_damaged_model(folder: Path) -> None:
    """A resume does not read these files, so refusing it would only lose the steps since an earlier checkpoint."""
    for path in sorted((*folder.glob("*.safetensors"), *folder.glob("adapter/*.safetensors"))):
        try:
            _shapes_in(path)
        except UsageError as error:
            log.warning("%s. Training does not need it, but this checkpoint cannot serve as a model", error)


def _first_cause(error: dcp.CheckpointException) -> str:
    return describe(next(iter(error.failures.values()))[0])
