"""Verifiers' Harbor tasks without the `harbor` package, which needs Python 3.12: only `task.toml` goes unread."""

from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.tasksets.harbor import HarborConfig, HarborData, HarborTask

__all__ = ["HarborFolderTaskset"]


class HarborFolderConfig(HarborConfig):
    folder: Path = Path()
    image: str | None = None
    variables: dict[str, str] = {}  # noqa: RUF012
    skills_dir: str | None = None


class HarborFolderTaskset(vf.Taskset[HarborTask, HarborFolderConfig]):
    def load(self):
        for task in sorted(self.config.folder.iterdir()):
            prompt = (task / "instruction.md").read_text()
            yield HarborTask(
                HarborData(
                    name=task.name,
                    prompt=prompt,
                    image=self.config.image,
                    workdir="/app",
                    task_dir=str(task),
                    env=self.config.variables,
                    skills=[{"runtime": self.config.skills_dir}] if self.config.skills_dir else [],
                )
            )
