"""A box as Verifiers knows it: the recipe's `sandbox` table, and what a task asks for."""

import functools
import site
from pathlib import Path
from typing import Literal

from verifiers.v1.runtimes import NetworkPolicyConfig

from harness.config.schema import SandboxConfig

_DEFAULTS = SandboxConfig()


class BoxConfig(NetworkPolicyConfig):
    type: Literal["bubblewrap"] = "bubblewrap"
    options: SandboxConfig = _DEFAULTS
    run_folder: Path | None = None
    # Verifiers fills these in from the task. Memory and disk are in GB.
    workdir: str | None = None
    image: str | None = None
    cpu: float | None = None
    memory: float | None = None
    disk: float | None = None
    gpu: str | None = None
    build_timeout_s: float | None = None

    @property
    def memory_mb(self) -> int:
        """As in Verifiers, the recipe's counts if it changed the default, and otherwise the task's."""
        is_default = self.options.memory_mb == _DEFAULTS.memory_mb
        return round(self.memory * 1024) if self.memory and is_default else self.options.memory_mb

    @property
    def disk_mb(self) -> int:
        is_default = self.options.disk_mb == _DEFAULTS.disk_mb
        return round(self.disk * 1024) if self.disk and is_default else self.options.disk_mb

    @property
    def cpus(self) -> float | None:
        return self.options.cpus or self.cpu

    @property
    def node_memory_mb(self) -> int:
        """The most that it may take."""
        return self.memory_mb + (0 if self.options.scratch else self.disk_mb)

    def private_below(self, shown: Path) -> list[Path]:
        """Returns the folders in `shown` that hold answers and secrets, as /usr/src/app may, relative to it."""
        ours = (Path.cwd(), self.run_folder, self.options.image_cache, self.options.scratch)
        folders = (*(each.expanduser() for each in ours if each), Path.home(), *map(Path, site.getsitepackages()))
        private = tuple(_resolved(folder.absolute()) for folder in folders if folder.is_dir())
        return _outermost_below(shown.resolve(), private)


_resolved = functools.cache(Path.resolve)


@functools.lru_cache(maxsize=1024)
def _outermost_below(parent: Path, folders: tuple[Path, ...]) -> list[Path]:
    inside = {folder for folder in folders if parent in folder.parents}
    return [folder.relative_to(parent) for folder in inside if not inside & set(folder.parents)]
