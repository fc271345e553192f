"""A box's cgroups: hard limits on its memory, threads and CPU, where the user has been delegated some."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.errors import UsageError
from loops.linux.claims import Claim, abandoned_in

CONTROLLERS = ("memory", "pids", "cpu")
MOUNT = Path("/sys/fs/cgroup")
CPU_PERIOD_US = 100_000
_OWN_LEAF = "harness"
_V1_FILES = {"memory": "memory.limit_in_bytes", "pids": "pids.max", "cpu": "cpu.cfs_quota_us"}


class Parent(NamedTuple):
    path: Path
    controllers: tuple[str, ...]
    is_v2: bool


@functools.cache
def parents(named: tuple[Path, ...] | None) -> list[Parent]:
    """The cgroups under which boxes get theirs. With none `named`, this process's own, if it was delegated."""
    if named is None:
        with suppress(OSError, UsageError):
            return [_prepare(_delegated())]
        return []
    try:
        return [_prepare(path) for path in named]
    except OSError as error:
        raise UsageError(f"env.sandbox.cgroups cannot be used: {error}") from None


def _own_v2() -> Path:
    own = MOUNT / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    return own.parent if own.name == _OWN_LEAF else own


def _delegated() -> Path:
    """systemd marks it so."""
    if not {"user.delegate", "trusted.delegate"} & set(os.listxattr(_own_v2())):
        raise UsageError("no cgroup is delegated")
    return _own_v2()


def _prepare(path: Path) -> Parent:
    is_v2 = (path / "cgroup.controllers").exists()
    if is_v2:
        offered = (path / "cgroup.controllers").read_text().split()
    else:
        offered = [name for name, file in _V1_FILES.items() if (path / file).exists()]
    controllers = tuple(name for name in CONTROLLERS if name in offered)
    if not controllers or not os.access(path, os.W_OK):
        raise UsageError(f"env.sandbox.cgroups: {path} is not a cgroup of yours with one of {CONTROLLERS}")
    if is_v2:
        if path == _own_v2():
            _vacate(path)
        (path / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))
    for folder in abandoned_in(path):
        with suppress(OSError):
            folder.rmdir()
    return Parent(path, controllers, is_v2)


def _vacate(path: Path) -> None:
    """A cgroup whose children have limits may hold no process itself."""
    (path / _OWN_LEAF).mkdir(exist_ok=True)
    for _ in range(10):  # They may fork meanwhile.
        for pid in (path / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (path / _OWN_LEAF / "cgroup.procs").write_text(pid)


class Cgroups:
    """These are the cgroups of one box."""

    def __init__(self) -> None:
        self.has_memory = False
        self._claims: list[Claim] = []
        self._memory_events: Path | None = None
        self._memory_kills = 0
        self._memory_limits: dict[Path, int] = {}

    @property
    def folders(self) -> list[str]:
        return [str(claim.path) for claim in self._claims]

    def add(self, parent: Parent, *, memory_bytes: int, threads: int, cpus: float | None) -> None:
        self._claims.append(Claim(parent.path))
        folder = self._claims[-1].path
        settings: dict[str, int | str] = {}
        if "memory" in parent.controllers:
            self.has_memory = True
            self._memory_events = folder / ("memory.events" if parent.is_v2 else "memory.oom_control")
            settings["memory.max" if parent.is_v2 else "memory.limit_in_bytes"] = memory_bytes
            swap = {"memory.swap.max": 0, "memory.memsw.limit_in_bytes": memory_bytes}
            settings |= {name: value for name, value in swap.items() if (folder / name).exists()}
            self._memory_limits = {folder / name: int(value) for name, value in settings.items()}
        if "pids" in parent.controllers:
            settings["pids.max"] = threads
        if "cpu" in parent.controllers and cpus:
            settings["cpu.max" if parent.is_v2 else "cpu.cfs_quota_us"] = max(1000, round(cpus * CPU_PERIOD_US))
        for name, value in settings.items():
            (folder / name).write_text(str(value))

    def double_memory(self) -> None:
        for file, value in reversed(self._memory_limits.items()):  # The limit with swap may not be the lower one.
            file.write_text(str(2 * value))

    def new_memory_kills(self) -> int:
        if not self._memory_events:
            return 0
        before = self._memory_kills
        self._memory_kills = sum(map(int, re.findall(r"^oom_kill (\d+)", self._memory_events.read_text(), re.M)))
        return self._memory_kills - before

    def remove(self) -> None:
        self._memory_events = None
        while self._claims:
            claim = self._claims.pop()
            with suppress(OSError):  # A process that cannot be killed holds it. The next job sweeps it.
                claim.path.rmdir()
            claim.release()
