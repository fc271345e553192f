"""A task whose reward asks a judge, and notes its verdict."""

import pydantic
import verifiers.v1 as vf

__all__ = ["NotingTaskset"]


class Verdict(pydantic.BaseModel):
    reason: str


class NotingTaskConfig(vf.TaskConfig):
    url: str = ""


class NotingTask(vf.Task[vf.TaskData, vf.State, NotingTaskConfig]):
    @vf.reward
    async def judged(self, trace):
        judge = vf.Judge(vf.JudgeConfig(base_url=self.config.url, model="judge", api_key_var="JUDGE_KEY"))
        said = await judge.complete("Is it right?", trace=trace)
        trace.info["verdict"] = Verdict(reason=said.text)
        trace.info["unpicklable"] = (each for each in ())
        return 1.0


class NotingConfig(vf.TasksetConfig):
    task: NotingTaskConfig = NotingTaskConfig()


class NotingTaskset(vf.Taskset[NotingTask, NotingConfig]):
    def load(self):
        yield NotingTask(vf.TaskData(prompt="Task"), self.config.task)
