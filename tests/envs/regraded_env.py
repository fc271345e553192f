"""An environment whose reward, set-up and `finalize` are chosen by settings, so that a flag mends or breaks them."""

import asyncio
import concurrent.futures
import itertools
import os
import random
import signal
import sys
import time
from zlib import crc32  # noqa: F401 (for rewards)

import numpy as np
import pydantic
import verifiers.v1 as vf

from harness import ModelMistake

__all__ = ["RegradedTaskset"]

together = {"now": 0, "most": 0}


class Move(pydantic.BaseModel):
    amount: int


class Board(vf.State):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)

    moves: list[Move] = []  # noqa: RUF012
    seen: set[tuple[int, str]] = set()  # noqa: RUF012
    api_key: str = ""
    hidden: str = pydantic.Field("", exclude=True)
    large: str = ""
    _private: int = 0


class Moves(vf.Toolset[vf.ToolsetConfig, Board]):
    @vf.tool
    def add(self, amount: int) -> int:
        """Make a move."""
        self.state.moves.append(Move(amount=amount))
        self.state.seen.add((amount, "added"))
        return sum(move.amount for move in self.state.moves)


class Data(vf.TaskData):
    answer: int


class TaskConfig(vf.TaskConfig):
    reward: str = "int(trace.last_reply) % 2"
    """A Python expression, which sees the reward's arguments. If it gives an awaitable, that is awaited."""
    finalize: str = "None"
    setup: str = "None"
    tools: bool = False
    service_token: str = ""


async def evaluate(code, **names):
    result = eval(code, globals() | names)
    return await result if isinstance(result, asyncio.Future) or asyncio.iscoroutine(result) else result


def swallowing(read):
    try:
        return read()
    except Exception:
        return 0


def in_a_bare_thread(read):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return swallowing(pool.submit(read).result)


async def draw_after_waiting():
    await asyncio.sleep(0.01)
    return random.random() + np.random.random()


async def wait_for_others(count):
    together["now"] += 1
    together["most"] = max(together["most"], together["now"])
    while together["most"] < count:
        await asyncio.sleep(0.001)
    await asyncio.sleep(0.01)
    together["now"] -= 1
    return 1


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    return asyncio.Event().wait()


async def halved(trace):
    return len(trace.last_reply) / 2


async def logged(trace):
    return len(trace.info.get("log", ""))


def mistake():
    raise ModelMistake("no number")


def block():
    time.sleep(3600)


def leave():
    sys.exit(3)


class Task(vf.Task[Data, Board, TaskConfig]):
    bonus = 0

    @classmethod
    def toolsets(cls, config):
        return [Moves(vf.ToolsetConfig())] if config.tools else []

    async def setup(self, trace, runtime):
        await evaluate(self.config.setup, self=self, trace=trace, runtime=runtime)

    async def finalize(self, trace, runtime):
        await evaluate(self.config.finalize, self=self, trace=trace, runtime=runtime)

    @vf.intercept
    async def censor(self, response: vf.Response) -> vf.Response | None:
        if response.message.content != "rude":
            return None
        return response.model_copy(update={"message": vf.AssistantMessage(content="0")})

    @vf.metric
    async def length(self, trace):
        return len(trace.last_reply)

    @vf.reward(weight=0.7)
    async def main(self, trace, runtime):
        return await evaluate(self.config.reward, self=self, trace=trace, runtime=runtime)

    @vf.reward(weight=0.3)
    async def right(self, trace):
        return float(trace.last_reply[-1:] == str(self.data.answer))


class Config(vf.TasksetConfig):
    task: TaskConfig = TaskConfig()
    size: int = 2
    first_answer: int = 0
    prompt: str = "Task"


class RegradedTaskset(vf.Taskset[Task, Config]):
    def __init__(self, config):
        super().__init__(config)
        self.INFINITE = config.size < 0

    def load(self):
        config = self.config
        for number in itertools.count() if self.INFINITE else range(config.size):
            task = Task(Data(prompt=f"{config.prompt} {number}", answer=config.first_answer + number), config.task)
            task.bonus = number + 1
            yield task
