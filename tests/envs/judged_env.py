"""A task that builds its judge in code, where no start-up check can see it."""

import verifiers.v1 as vf

__all__ = ["JudgedTaskset"]


class JudgedTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def judged(self, trace):
        return float((await vf.Judge().complete("Is it right?")).text == "yes")


class JudgedTaskset(vf.Taskset[JudgedTask]):
    def load(self):
        yield JudgedTask(vf.TaskData(prompt="Task"))
