"""Shows whatever content it is given: in the prompt, from a tool and in later turns."""

import itertools
from typing import Any

import verifiers.v1 as vf
from mcp.types import ImageContent

__all__ = ["PictureEnv", "PictureTaskset"]


class PictureData(vf.TaskData):
    snapshot: str = ""
    """A data URL."""


class Camera(vf.Toolset[vf.ToolsetConfig, vf.State]):
    async def setup_task(self, task):
        self.snapshot = task.snapshot

    @vf.tool
    async def snap(self) -> list[str | ImageContent]:
        """Take a picture."""
        return ["Here:", ImageContent(type="image", data=self.snapshot.partition(",")[2], mime_type="image/png")]


class PictureTaskConfig(vf.TaskConfig):
    snapshot: str = ""


class PictureTask(vf.Task[PictureData, vf.State, PictureTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Camera(vf.ToolsetConfig())] if config.snapshot else []

    @vf.reward
    async def parity(self, trace):
        return sum(trace.last_reply.encode()) % 2


class PictureConfig(vf.TasksetConfig):
    task: PictureTaskConfig = PictureTaskConfig()
    prompts: tuple[Any, ...] = ("Look",)
    """The content of each task's first message."""
    endless: bool = False


class PictureTaskset(vf.Taskset[PictureTask, PictureConfig]):
    def __init__(self, config):
        super().__init__(config)
        self.INFINITE = config.endless

    def load(self):
        config = self.config
        for content in itertools.cycle(config.prompts) if config.endless else config.prompts:
            data = PictureData(prompt=[vf.UserMessage(content=content)], snapshot=config.task.snapshot)
            yield PictureTask(data, config.task)


class PictureEnvConfig(vf.SingleAgentEnvConfig):
    later: tuple[Any, ...] = ()
    """The content of each later turn."""


class PictureEnv(vf.Env[PictureEnvConfig]):
    async def run(self, task, agents):
        if not self.config.later:
            await agents.agent.run(task)
            return
        async with agents.agent.interaction(task) as exchange:
            for messages in (None, *([vf.UserMessage(content=content)] for content in self.config.later)):
                if (await exchange.turn(messages)).terminated:
                    break


if __name__ == "__main__":
    Camera.run()
