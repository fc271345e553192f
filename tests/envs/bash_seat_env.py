"""Its seat names Verifiers' `bash` agent."""

import verifiers.v1 as vf
from shell_env import ShellTaskset

__all__ = ["BashSeatEnv", "ShellTaskset"]


class BashSeatConfig(vf.EnvConfig):
    coder: vf.AgentConfig = vf.AgentConfig(harness={"id": "bash"})


class BashSeatEnv(vf.Env[BashSeatConfig]):
    async def run(self, task, agents):
        await agents.coder.run(task)
