"""One card on a table has a colour, and print too small to read. The model zooms in on it, and reports its number."""

import random
import re
from collections.abc import Iterator
from typing import Literal

import verifiers.v1 as vf

from card_zoom.drawing import COLOURS, close_up, table
from card_zoom.zoom import CardData, Looked, Zoom

__all__ = ["CardZoomEnv", "CardZoomTaskset"]

WITH_CALLS = "One card has a colour. Zoom in on it, and then reply with only the number that is printed on it."
WITH_TEXT = "One card is not grey. To zoom in on it, name its colour."
READ = "What number is on the card?"


def _shown(url: str, text: str) -> vf.UserMessage:
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return vf.UserMessage.model_validate({"content": parts})


def _word(reply: str | None) -> str:
    """A reply of one word, without a full stop."""
    return re.sub(r"\.$", "", (reply or "").strip())


class CardTaskConfig(vf.TaskConfig):
    zoom: Literal["call", "text"] = "call"
    """`text` is for a model whose chat template has no tools: its first reply is the tool's argument."""


class CardTask(vf.Task[CardData, Looked, CardTaskConfig]):
    @classmethod
    def toolsets(cls, config: CardTaskConfig) -> list[vf.Toolset]:
        return [Zoom(vf.ToolsetConfig())] if config.zoom == "call" else []

    def _found_at_once(self, trace: vf.Trace) -> bool:
        """Trying every colour earns nothing."""
        said = [_word(message.content) for message in trace.assistant_messages]
        tried = trace.state.colours if self.config.zoom == "call" else said
        return bool(tried) and tried[0].strip().lower() == self.data.colour

    @vf.reward(weight=0.25)
    async def looked(self, trace: vf.Trace) -> float:
        return float(self._found_at_once(trace))

    @vf.reward(weight=0.75)
    async def answered(self, trace: vf.Trace) -> float:
        return float(self._found_at_once(trace) and _word(trace.last_reply) == str(self.data.number))


class CardZoomConfig(vf.TasksetConfig):
    task: CardTaskConfig = CardTaskConfig()
    split: Literal["train", "eval"] = "train"
    """The splits share no number."""
    num_tasks: int = 512
    seed: int = 0
    blank: bool = False
    """Show white pictures, to see what a model scores without looking."""


class CardZoomTaskset(vf.Taskset[CardTask, CardZoomConfig]):
    def load(self) -> Iterator[CardTask]:
        config = self.config
        rng = random.Random(f"{config.split}-{config.seed}")
        numbers = [n for n in range(100, 1000) if (n % 7 == 0) == (config.split == "eval")]
        question = WITH_CALLS if config.task.zoom == "call" else WITH_TEXT
        for _ in range(config.num_tasks):
            colour = rng.choice(list(COLOURS))
            layout = rng.getrandbits(32)
            prompt = [_shown(close_up("") if config.blank else table(colour, layout), question)]
            data = CardData(prompt=prompt, colour=colour, number=rng.choice(numbers), blank=config.blank)
            yield CardTask(data, config.task)


class CardZoomEnv(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task: vf.Task, agents: vf.Agents) -> None:
        if task.config.zoom == "call":
            await agents.agent.run(task)
            return
        async with agents.agent.interaction(task) as exchange:
            if url := task.data.zoomed(_word((await exchange.turn()).last_reply)):
                await exchange.turn([_shown(url, READ)])
