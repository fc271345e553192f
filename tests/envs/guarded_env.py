"""An environment that rewrites replies, denies a tool call and stops a run."""

import verifiers.v1 as vf
from probe_env import ProbeConfig, ProbeEnv, ProbeTask

__all__ = ["GuardedTaskset", "ProbeEnv"]


class GuardedTask(ProbeTask):
    @vf.intercept
    async def censor(self, response: vf.Response) -> vf.Response | None:
        if "rude" in (response.message.content or ""):
            return response.model_copy(update={"message": vf.AssistantMessage(content="[removed]")})
        return None

    @vf.intercept
    async def deny(self, request: vf.Request) -> vf.Request | None:
        last = request.messages[-1]
        if isinstance(last, vf.ToolMessage) and "13" in str(request.messages[-2]):
            last.content = "denied"
            return request
        return None

    @vf.stop
    async def enough(self, trace: vf.Trace) -> bool:
        return trace.state.total >= 100


class GuardedTaskset(vf.Taskset[GuardedTask, ProbeConfig]):
    def load(self):
        yield GuardedTask(vf.TaskData(prompt="Task"), self.config.task)
