"""Finds how much of this machine's memory a job may use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_memory() -> int:
    """Returns the bytes of the machine, or of the part that a container or a Slurm job may use."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _limited_cgroups())])


def available_memory() -> int:
    """Returns the bytes that are left of those. Cached files give way."""
    left = [psutil.virtual_memory().available]
    for cgroup, limit in _limited_cgroups():
        used = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
        left.append(limit - int(used["anon"]) - int(used["shmem"]))
    return min(left)


def _limited_cgroups() -> Iterator[tuple[Path, int]]:
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for cgroup in (Path("/sys/fs/cgroup", each) for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
                yield cgroup, int((cgroup / "memory.max").read_text())
