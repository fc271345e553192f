"""A dialogue whose every answer takes time, as a tool's would. A task's turns and waits are the same in every run."""

import asyncio
import random
import string

import verifiers.v1 as vf

__all__ = ["WaitingEnv", "WaitingTaskset"]


def words(rng, count):
    return "".join(rng.choices(string.ascii_lowercase + "    ", k=count))


class WaitingTaskConfig(vf.TaskConfig):
    setup_s: float = 0
    grader_s: float = 0


class WaitingTask(vf.Task[vf.TaskData, vf.State, WaitingTaskConfig]):
    async def setup(self, trace, runtime):
        await asyncio.sleep(self.config.setup_s)

    @vf.reward
    async def parity(self, trace):
        await asyncio.sleep(self.config.grader_s)
        return sum(trace.last_reply.encode()) % 2


class WaitingConfig(vf.TasksetConfig):
    task: WaitingTaskConfig = WaitingTaskConfig()
    size: int = 1000
    prompt_bytes: tuple[int, ...] = (8,)
    """The tasks take these in turn."""
    salt: str = ""


class WaitingTaskset(vf.Taskset[WaitingTask, WaitingConfig]):
    def load(self):
        config = self.config
        for number in range(config.size):
            length = config.prompt_bytes[number % len(config.prompt_bytes)]
            yield WaitingTask(vf.TaskData(prompt=words(random.Random(f"{config.salt}{number}"), length)), config.task)


class WaitingEnvConfig(vf.SingleAgentEnvConfig):
    turns: tuple[int, int] = (1, 1)
    """The least and the most."""
    result_bytes: int = 8
    wait_s: float = 0
    spread: float = 0
    """The waits are log-normal, with this deviation."""


class WaitingEnv(vf.Env[WaitingEnvConfig]):
    async def run(self, task, agents):
        config = self.config
        rng = random.Random(task.data.prompt)
        async with agents.agent.interaction(task) as exchange:
            said = await exchange.turn()
            for _ in range(rng.randint(*config.turns) - 1):
                if said.terminated:
                    break
                await asyncio.sleep(config.wait_s * rng.lognormvariate(0, config.spread))
                said = await exchange.turn(words(rng, config.result_bytes))
