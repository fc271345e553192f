"""Two seats that train, two named rewards, and a metric."""

import verifiers.v1 as vf

__all__ = ["MeasuredEnv", "MeasuredTaskset"]


class MeasuredTask(vf.Task):
    @vf.reward
    async def odd(self, trace):
        return sum(trace.last_reply.encode()) % 2

    @vf.reward(weight=0.5)
    async def speaks(self, trace):
        return 1.0

    @vf.metric
    async def letters(self, trace):
        return len(trace.last_reply)


class MeasuredTaskset(vf.Taskset[MeasuredTask, vf.TasksetConfig]):
    def load(self):
        return [MeasuredTask(vf.TaskData(prompt=f"Task {i}"), self.config.task) for i in range(4)]


class MeasuredEnvConfig(vf.EnvConfig):
    left: vf.AgentConfig = vf.AgentConfig()
    right: vf.AgentConfig = vf.AgentConfig()


class MeasuredEnv(vf.Env[MeasuredEnvConfig]):
    async def run(self, task, agents):
        await agents.left.run(task)
        await agents.right.run(task)
