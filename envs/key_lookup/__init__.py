"""The model asks for a key, is told a value that was not in its prompt, and must report it."""

import itertools
import random
import re
from collections.abc import Iterator
from typing import Literal

import verifiers.v1 as vf

__all__ = ["KeyLookupEnv", "KeyLookupTaskset"]

KEYS = (  # noqa: SIM905
    "apple river stone cloud tiger piano lemon horse chair glass bread ocean forest candle window garden "
    "rabbit silver button mirror pencil rocket island basket dragon violin castle pepper ladder engine "
    "flower hammer jacket kitten magnet orange pillow spider ticket wallet anchor bridge circle desert"
).split()
EVAL_KEYS = 12

SYSTEM_PROMPT = "To look up a key, reply GET and the key. When you get the value, reply ANSWER and the value."


def question(key: str) -> vf.UserMessage:
    return vf.UserMessage(content=f"What is the value of {key}?")


# A 135M model does not find the protocol without one worked example.
EXAMPLE: vf.Messages = [
    question("moon"),
    vf.AssistantMessage(content="GET moon"),
    vf.UserMessage(content="moon = 58"),
    vf.AssistantMessage(content="ANSWER 58"),
]


class KeyLookupData(vf.TaskData):
    key: str
    value: int

    def is_asked_for(self, reply: str) -> bool:
        return re.fullmatch(rf"GET {self.key}\.?", reply.strip()) is not None


class KeyLookupTask(vf.Task[KeyLookupData]):
    @vf.reward(weight=0.25)
    async def asked(self, trace: vf.Trace) -> float:
        replies = trace.assistant_messages
        return float(bool(replies) and self.data.is_asked_for(replies[0].content or ""))

    @vf.reward(weight=0.75)
    async def answered(self, trace: vf.Trace) -> float:
        return float(
            trace.num_turns == 2 and re.fullmatch(rf"ANSWER {self.data.value}\.?", trace.last_reply) is not None
        )


class KeyLookupConfig(vf.TasksetConfig):
    split: Literal["train", "eval"] = "train"
    """The splits share no key."""
    num_tasks: int = 512
    seed: int = 0


class KeyLookupTaskset(vf.Taskset[KeyLookupTask, KeyLookupConfig]):
    def load(self) -> Iterator[KeyLookupTask]:
        config = self.config
        rng = random.Random(f"{config.split}-{config.seed}")
        keys = KEYS[:EVAL_KEYS] if config.split == "eval" else KEYS[EVAL_KEYS:]
        for key in itertools.islice(itertools.cycle(keys), config.num_tasks):
            prompt = [*EXAMPLE, question(key)]
            data = KeyLookupData(system_prompt=SYSTEM_PROMPT, prompt=prompt, key=key, value=rng.randrange(100, 1000))
            yield KeyLookupTask(data, config.task)


class KeyLookupEnv(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task: vf.Task, agents: vf.Agents) -> None:
        async with agents.agent.interaction(task) as exchange:
            if task.data.is_asked_for((await exchange.turn()).last_reply):
                await exchange.turn(f"{task.data.key} = {task.data.value}")
