"""Verifiers' subprocess runtime, with a working folder that is made only if an environment uses it."""

import os
import tempfile
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.runtimes import SubprocessRuntime

from harness.scratch import scratch_prefix


class HostRuntime(SubprocessRuntime):
    _folder: Path | None = None

    @property
    def workdir(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix=scratch_prefix(os.getpid())))
        return self._folder

    @workdir.setter
    def workdir(self, value: Path | None) -> None:
        self._folder = value

    async def start(self) -> None:
        self.info.id = tempfile.gettempdir()  # Where Verifiers lets a tool server keep temporary files.

    async def stop(self) -> None:
        self.stopped = True
        if self._folder:
            await super().stop()

    def cleanup(self) -> None:
        if self._folder:
            super().cleanup()


class HostConfig(vf.SubprocessConfig):
    def runtime_class(self) -> type[HostRuntime]:
        return HostRuntime
