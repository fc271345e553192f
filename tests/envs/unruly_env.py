"""An environment that does what the model tells it to, however bad. A deed's line has its name as a comment."""

import asyncio
import ctypes
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import verifiers.v1 as vf

__all__ = ["UnrulyEnv", "UnrulyTaskset"]

ANSWERS = {}
"""Filled by `load`, as some tasksets do."""


def eat():
    eaten = []
    for _ in range(128):  # 2 GB at most, if nothing stops it.
        eaten.append(b"x" * 2**24)  # eat
    time.sleep(3600)  # eat


def spin():
    while True:  # spin
        pass  # spin


def segfault_unseen():
    """On a thread that the harness did not start, while the rollout only waits."""
    threading.Timer(0.2, DEEDS["segfault"]).start()


def fork_two():
    """One child crashes, and the other is told to end."""
    forks = multiprocessing.get_context("fork")
    children = [forks.Process(target=DEEDS[deed]) for deed in ("segfault", "block")]
    for child in children:
        child.start()
    children[0].join()
    time.sleep(0.1)
    children[1].terminate()
    children[1].join()


def throw(error):
    raise error  # throw


DEEDS = {
    "exit": lambda: sys.exit(0),  # exit
    "interrupt": lambda: throw(KeyboardInterrupt()),
    "cancel": lambda: throw(asyncio.CancelledError()),
    "generator_exit": lambda: throw(GeneratorExit()),
    "base": lambda: throw(BaseExceptionGroup("two", [SystemExit(1), BaseException("odd")])),
    "quit": lambda: os._exit(0),  # quit
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),  # segfault
    "power": lambda: eval("9**9**9"),  # power
    "block": lambda: time.sleep(3600),  # block
    "pause": lambda: time.sleep(5),
    "spin": spin,
    "eat": eat,
    "fork": fork_two,
    "long_error": lambda: throw(ValueError("start" + "x" * 50_000_000 + "end")),
    "breakpoint": lambda: breakpoint(),
    "print": lambda: print("the key is", os.environ["UNRULY_API_KEY"], file=sys.stderr),
}


async def commit(deed):
    """`thread:DEED` does it in a thread, and `late:DEED` after a while."""
    if deed.startswith("thread:"):
        await asyncio.to_thread(DEEDS[deed.removeprefix("thread:")])
    elif deed == "hang":
        await asyncio.Event().wait()  # hang
    elif deed == "stubborn":
        while True:
            try:  # noqa: SIM105
                await asyncio.sleep(3600)  # stubborn
            except asyncio.CancelledError:
                pass
    elif deed == "hog":
        while True:
            time.sleep(0.3)
            await asyncio.sleep(0)  # hog
    elif deed == "nibble":
        eaten = []
        for _ in range(1024):
            eaten.append(b"x" * 2**21)  # nibble
            await asyncio.sleep(0.002)  # nibble
    elif deed == "churn":
        for _ in range(5):
            held = b"x" * 2**27
            time.sleep(0.1)
            del held
            await asyncio.sleep(0.1)
        await asyncio.sleep(2)
    elif deed.startswith("late:"):
        await asyncio.sleep(2)
        await commit(deed.removeprefix("late:"))
    elif deed == "unseen":
        segfault_unseen()
        await asyncio.sleep(3600)
    elif deed in DEEDS:
        DEEDS[deed]()


class Calculator(vf.Toolset[vf.ToolsetConfig]):
    @vf.tool
    def do(self, deed: str) -> str:
        """Do it."""
        DEEDS[deed]()
        return "done"


class UnrulyTaskConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig | None = None
    deeds: tuple[str, ...] = ()
    """For a model that cannot be scripted: one reply in `period` stands for each."""
    period: int = 20
    harmless: bool = False
    """Only note the deed, in the metric `guilty`."""
    wait_s: float = 0.0
    """Before the deed."""
    work_s: float = 0.0
    """The grader waits this long, and gives 0 if that takes it more than 2 s longer."""
    draws: bool = False
    daemon: str = ""
    """A file for the ids of this process and of one that set-up starts."""


class UnrulyTask(vf.Task[vf.TaskData, vf.State, UnrulyTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Calculator(config.tools)] if config.tools else []

    async def setup(self, trace, runtime):
        if self.data.prompt.startswith("stop"):
            trace.stop("not_today")
        if self.config.draws:
            trace.metrics["drawn"] = random.random() + np.random.rand()
        if self.config.daemon:
            await runtime.run(["bash", "-c", "sleep 3601 &>/dev/null &"], {})
            daemon = subprocess.Popen(["sleep", "3600"], start_new_session=True)
            Path(self.config.daemon).write_text(f"{os.getpid()} {daemon.pid} {getattr(runtime, 'workdir', '')}\n")

    @vf.reward
    async def main(self, trace):
        config = self.config
        digest = zlib.crc32(trace.last_reply.encode(errors="replace"))
        deed = dict(enumerate(config.deeds)).get(digest % config.period, "" if config.deeds else trace.last_reply)
        trace.metrics["guilty"] = float(deed in config.deeds)
        trace.metrics["lot"] = digest % config.period
        trace.metrics["pid"] = os.getpid()
        await _in_steps(config.wait_s)
        if not config.harmless:
            await commit(deed)
        try:
            await asyncio.wait_for(_in_steps(config.work_s), config.work_s + 2)
        except TimeoutError:
            return 0.0
        return ANSWERS.get(self.data.idx, 0) + digest % 1000 / 1000 + (random.random() if config.draws else 0)


async def _in_steps(seconds):
    for _ in range(5 if seconds else 0):
        await asyncio.sleep(seconds / 5)


class UnrulyConfig(vf.TasksetConfig):
    task: UnrulyTaskConfig = UnrulyTaskConfig()
    size: int = 8
    prompts: tuple[str, ...] = ("Task",)
    """In turn. A task is skipped if its prompt starts with `skip` or `stop`."""
    locked: bool = False
    """Tasks hold something that does not pickle."""
    unrepeatable: bool = False
    dies_in_worker: bool = False


class UnrulyTaskset(vf.Taskset[UnrulyTask, UnrulyConfig]):
    def __init__(self, config):
        super().__init__(config)
        self.INFINITE = config.size < 0

    def load(self):
        config = self.config
        if config.dies_in_worker and "torch" not in sys.modules:
            DEEDS["segfault"]()
        for i in itertools.count() if self.INFINITE else range(config.size):
            ANSWERS[i] = 1
            salt = f" {os.getpid()}" if config.unrepeatable else ""
            task = UnrulyTask(vf.TaskData(prompt=f"{config.prompts[i % len(config.prompts)]} {i}{salt}"), config.task)
            task.lock = threading.Lock() if config.locked else None
            yield task


class UnrulyEnv(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task, agents):
        if task.data.prompt.startswith("exit"):
            DEEDS["exit"]()
        if not task.data.prompt.startswith("skip"):
            await agents.agent.run(task)


if __name__ == "__main__":
    Calculator.run()
