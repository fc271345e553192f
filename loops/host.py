"""Verifiers' subprocess runtime, with a working folder that is made only if an environment uses it."""

import os
import tempfile
from pathlib import Path

import verifiers.v1 as vf
from pydantic import Field
from verifiers.v1.runtimes import SubprocessRuntime

from harness.logs import warn_once
from harness.scratch import scratch_prefix


class HostRuntime(SubprocessRuntime):
    _folder: Path | None = None
    _is_grading = False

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

    async def begin_grading(self) -> None:
        self._is_grading = True

    async def run(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        if self._is_grading and (warning := getattr(self.config, "warning", None)):
            warn_once(warning)
        return await super().run(argv, env)

    async def stop(self) -> None:
        self.stopped = True
        if self._folder:
            await super().stop()

    def cleanup(self) -> None:
        if self._folder:
            super().cleanup()


class HostConfig(vf.SubprocessConfig):
    warning: str | None = Field(default=None, exclude=True)
    """For when a reward runs a command."""

    def runtime_class(self) -> type[HostRuntime]:
        return HostRuntime
