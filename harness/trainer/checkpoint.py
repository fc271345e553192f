"""A checkpoint's tensors: the model as transformers loads it, and what an exact resume needs.

All of it is safetensors and JSON, so that reading one never unpickles. Shards fit any mesh.
"""

import itertools
import json
import math
import socket
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from harness.errors import RunError, UsageError
from harness.hardware.memory import available_memory
from harness.models.files import load_tokenizer
from harness.runtime.error_text import describe
from harness.trainer.export import Exporter
from harness.trainer.optimizer import ADAM_MOMENTS
from harness.trainer.sharding import RankGroup
from harness.trainer.trainer import Trainer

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
    if trainer.mesh.is_first:  # It gathers the model's own files too.
        needed += _model_bytes(live.exporter, trainer.dtype_name)
    asked = trainer.mesh.of_each_rank((socket.gethostname(), needed, available_memory()))
    for host, _, available in asked:
        if sum(size for other, size, _ in asked if other == host) > STAGING_SHARE * available:
            return None
    state = {name: ranks_group.on_host(tensor, copy=True) for name, tensor in live.state.items()}
    return Contents(state, live.exporter.of_copies(state, trainer.dtype_name), live.description)


def staging_bytes(trained_parameters: int, ranks: int) -> int:
    """One rank's copy has float32 weights and both of Adam's moments."""
    return 4 * (1 + len(ADAM_MOMENTS)) * trained_parameters // ranks


def _model_bytes(exporter: Exporter, dtype: str) -> int:
    return sum(math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in exporter.specs(dtype).values())


def save(trainer: Trainer, contents: Contents, folder: Path, ranks_group: RankGroup) -> None:
    state = contents.state
    ranks = trainer.mesh.degrees.ranks
    contents.exporter.save_model(folder, trainer.dtype_name, ranks_group)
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
    if not trainer.mesh.is_first:
        return
    (folder / "trainer" / "state.json").write_text(json.dumps(contents.description))
    load_tokenizer(trainer.args.model).save_pretrained(folder)


def load(trainer: Trainer, folder: Path) -> int:
    """Returns the version of the weights."""
    saved = json.loads((folder / "trainer" / "state.json").read_bytes())
    steps = saved["adam_steps"]
    # An adapter that left the experts out is this one with their factors as they start, which change nothing.
    fresh = trainer.adapter.expert_factors - steps.keys() if trainer.adapter else set()
    if steps.keys() != trainer.trainable.keys() - fresh or saved.get("adapts") != trainer.adapts:
        raise UsageError(f"{folder} was trained with another model, or other trainer.lora or vision settings")
    try:
        reader = dcp.HuggingFaceStorageReader(str(folder / "trainer"))
        state = {key: each for key, each in training_state(trainer).items() if not key.startswith(tuple(fresh))}
        dcp.load(state, storage_reader=reader, no_dist=trainer.mesh.degrees.ranks == 1)
    except dcp.CheckpointException as error:
        raise UsageError(f"cannot resume from {folder}: {_first_cause(error)}") from None
    for name, count in trainer.optimizer.steps.items():
        count.fill_(steps.get(name, 0))
    return saved["version"]


def _first_cause(error: dcp.CheckpointException) -> str:
    return describe(next(iter(error.failures.values()))[0])
