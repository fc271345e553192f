"""The problems of the `learn` benchmark, from a JSON file. The last number of a reply is its answer."""

import json
import re
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["SumsTaskset"]

NUMBER = r"-?\d+(?:\.\d+)?"


class SumData(vf.TaskData):
    answer: str


class SumTask(vf.Task[SumData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(NUMBER, trace.last_reply)[-1:] == [self.data.answer])


class SumsConfig(vf.TasksetConfig):
    path: Path


class SumsTaskset(vf.Taskset[SumTask, SumsConfig]):
    def load(self):
        for question, answer in json.loads(self.config.path.read_text()).items():
            yield SumTask(SumData(prompt=question, answer=answer), self.config.task)
