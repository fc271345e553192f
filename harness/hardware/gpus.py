"""This machine's GPUs, as the driver reports them. Asking starts no CUDA context, and needs no torch."""

import os
import shutil
import subprocess
from dataclasses import dataclass

from harness.hardware.memory import available_memory

_MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    driver: str
    total: int
    """In bytes, as `free` is."""
    free: int


@dataclass(frozen=True, kw_only=True)
class Host:
    """This is a machine with GPUs, of which `gpu` is the first."""

    gpu: Gpu
    gpus: int
    memory: int
    """So many bytes of its own memory are free."""


def this_host() -> Host | None:
    gpus = visible_gpus()
    return Host(gpu=gpus[0], gpus=len(gpus), memory=available_memory()) if gpus else None


def visible_gpus() -> list[Gpu]:
    """Follows CUDA_VISIBLE_DEVICES. MIG slices, whose memory the driver does not tell, are left out."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,driver_version,memory.total,memory.free"]
    listed = subprocess.run([*query, "--format=csv,noheader,nounits"], capture_output=True, text=True, timeout=60)
    found: dict[tuple[str, str], Gpu] = {}
    for line in listed.stdout.splitlines() if listed.returncode == 0 else ():
        index, uuid, name, driver, total, free = line.split(", ")
        if total.isdigit() and free.isdigit():
            found[index, uuid] = Gpu(name=name, driver=driver, total=int(total) * _MIB, free=int(free) * _MIB)
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return list(found.values())
    words = [word.strip() for word in chosen.split(",") if word.strip()]
    return [gpu for word in words for (index, uuid), gpu in found.items() if word == index or uuid.startswith(word)]
