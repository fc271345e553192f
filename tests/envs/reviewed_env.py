"""The tasks of `regraded_env`, with a second seat that reviews the first one's reply."""

import verifiers.v1 as vf
from regraded_env import RegradedTaskset, evaluate

__all__ = ["RegradedTaskset", "ReviewedEnv"]


class ReviewData(vf.TaskData):
    verdicts: tuple[int, ...]


class Review(vf.Task[ReviewData]):
    @vf.reward
    async def fair(self, trace):
        return float(len(trace.last_reply) in self.data.verdicts)


class EnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"})
    reviewer: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"})
    trains_the_reviewer: bool = True
    then: str = "None"
    """What `run` does with the first seat's `trace`."""
    finalize: str = "None"


class ReviewedEnv(vf.Env[EnvConfig]):
    async def setup(self, agents):
        agents.reviewer.trainable = self.config.trains_the_reviewer

    async def run(self, task, agents):
        trace = await agents.agent.run(task)
        await evaluate(self.config.then, trace=trace, task=task, agents=agents)
        await agents.reviewer.run(Review(ReviewData(prompt=f"Review {trace.last_reply}", verdicts=(3,))))

    async def finalize(self, task, episode):
        await evaluate(self.config.finalize, task=task, episode=episode, traces=episode.traces)
