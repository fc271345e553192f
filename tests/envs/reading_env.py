"""For benchmarks: a tool that reads real source code, and an agent that lives in another process."""

import functools
import os
import sysconfig
from pathlib import Path

import aiohttp
import verifiers.v1 as vf

__all__ = ["DistantAgent", "ReadingTaskset"]


@functools.cache
def corpus():
    """Some megabytes of Python's own library."""
    return "".join(path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def passage(place, length):
    start = place % (len(corpus()) - length)
    return corpus()[start : start + length]


class Files(vf.Toolset[vf.SharedToolsetConfig, vf.State]):
    @vf.tool
    async def read(self, place: int, length: int) -> str:
        """Read so many characters of the source, from a place on."""
        return passage(place, length)


class ReadingTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def parity(self, trace):
        return sum(trace.last_reply.encode()) % 2


class ReadingConfig(vf.TasksetConfig):
    tools: bool = True


class ReadingTaskset(vf.Taskset[ReadingTask, ReadingConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Files(vf.SharedToolsetConfig())] if config.tools else []

    def load(self):
        for number in range(1000):
            yield ReadingTask(vf.TaskData(prompt=f"Find bug {number}."), self.config.task)


class DistantAgent(vf.Harness[vf.HarnessConfig]):
    """Hands the rollout to the server at $AGENT_URL."""

    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        job = {"endpoint": endpoint, "secret": secret, "prompt": data.prompt}
        async with aiohttp.request(
            "POST", os.environ["AGENT_URL"], json=job, timeout=aiohttp.ClientTimeout()
        ) as answer:
            return vf.ProgramResult(exit_code=int(not answer.ok), stdout="", stderr=await answer.text())
