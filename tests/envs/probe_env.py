"""An environment with a switch for each behaviour that tests need."""

import asyncio
import itertools
import sqlite3
import threading
import time

import verifiers.v1 as vf

__all__ = ["ProbeEnv", "ProbeTaskset"]

gate = threading.Barrier(1)
"""`wait` returns only once this many calls are inside it."""


class Counter(vf.State):
    total: int = 0


class Calc(vf.Toolset[vf.ToolsetConfig, Counter]):
    async def setup(self):
        self.db = sqlite3.connect(":memory:")

    @vf.tool
    def add(self, amount: int, note: str = "") -> int:
        """Add to the running total."""
        self.state.total = self.db.execute("select ? + ?", (self.state.total, amount)).fetchone()[0]
        return self.state.total

    @vf.tool
    async def repeat(self, text: str, times: int) -> list[str]:
        """Repeat a text."""
        if times < 0:
            raise ValueError("times is negative")
        return [text] * times

    @vf.tool
    def wait(self, seconds: float) -> str:
        """Block."""
        gate.wait(60)
        time.sleep(seconds)
        return "waited"


class SharedCalc(vf.Toolset[vf.SharedToolsetConfig, Counter]):
    TOOL_PREFIX = "calc"
    repeat, wait = Calc.repeat, Calc.wait

    @vf.tool
    async def add(self, amount: int) -> int:
        """Add to the running total."""
        self.state.total += amount
        return self.state.total


class ProbeTaskConfig(vf.TaskConfig):
    reward: str = "said"
    """A case of `ProbeTask.main`, or a command that must succeed."""
    tools: vf.ToolsetConfig | None = None
    setup: str = ""


class ProbeTask(vf.Task[vf.TaskData, Counter, ProbeTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Calc(config.tools)] if config.tools else []

    async def setup(self, trace, runtime):
        if self.config.setup:
            result = await runtime.run(["bash", "-c", self.config.setup], {})
            assert result.exit_code == 0, result.stderr

    @vf.reward
    async def main(self, trace, runtime):
        said = trace.last_reply
        match said if said in ("raises", "sleeps") else self.config.reward:
            case "said":
                return float(said) if said.replace(".", "").isdigit() or said == "nan" else 0.0
            case "parity":
                return sum(said.encode()) % 2
            case "letters":
                return sum(map(str.islower, said)) / max(1, len(said))
            case "total":
                return trace.state.total
            case "total is 42":
                return float(trace.state.total == 42)
            case "lines":
                return len(trace.tool_messages[-1].content.split())
            case "constant":
                return 1.0
            case "nan":
                return float("nan")
            case "raises":
                raise RuntimeError("the grader broke")
            case "sleeps":
                await asyncio.Event().wait()
            case command:
                return float((await runtime.run(["bash", "-c", command], {})).exit_code == 0)


class ProbeConfig(vf.TasksetConfig):
    task: ProbeTaskConfig = ProbeTaskConfig()
    size: int = 4
    prompt: str = "Task"
    prompts: tuple[str, ...] = ()
    """In place of `size` numbered ones."""
    system: str | None = None
    image: str | None = None
    images: tuple[str, ...] = ()
    """In turn."""
    data: dict = {}  # noqa: RUF012
    """Further fields of each task."""
    shared_tools: bool = False


class ProbeTaskset(vf.Taskset[ProbeTask, ProbeConfig]):
    def __init__(self, config):
        super().__init__(config)
        self.INFINITE = config.size < 0

    @classmethod
    def toolsets(cls, config):
        return [SharedCalc(vf.SharedToolsetConfig())] if config.shared_tools else []

    def load(self):
        config = self.config
        numbers = itertools.count() if self.INFINITE else range(config.size)
        images = itertools.cycle(config.images or [config.image])
        for prompt in config.prompts or (f"{config.prompt} {i}" for i in numbers):
            data = vf.TaskData(prompt=prompt, system_prompt=config.system, image=next(images), **config.data)
            yield ProbeTask(data, config.task)


class ProbeEnvConfig(vf.SingleAgentEnvConfig):
    followups: tuple[str, ...] = ()


class ProbeEnv(vf.Env[ProbeEnvConfig]):
    async def run(self, task, agents):
        if not self.config.followups:
            await agents.agent.run(task)
            return
        async with agents.agent.interaction(task) as exchange:
            for message in (None, *self.config.followups):
                if (await exchange.turn(message)).terminated:
                    break


if __name__ == "__main__":
    import os

    (Calc if "colocated" in os.environ["VF_CONFIG"] else SharedCalc).run()
