"""An environment whose grader reads a number between tags, and has no `validate`."""

import re

import verifiers.v1 as vf

__all__ = ["TaggedTaskset"]


class TaggedData(vf.TaskData):
    answer: str


class TaggedTask(vf.Task[TaggedData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(r"<answer>(\d+)</answer>", trace.assistant_messages[-1].content) == [self.data.answer])


class TaggedConfig(vf.TasksetConfig):
    answer: str = "72"


class TaggedTaskset(vf.Taskset[TaggedTask, TaggedConfig]):
    def load(self):
        return [TaggedTask(TaggedData(prompt=prompt, answer=self.config.answer), self.config.task) for prompt in "ab"]
