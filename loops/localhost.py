"""The localhost loop: the agent is a coroutine, and the environment's runtime is this machine."""

import verifiers.v1 as vf

from harness.adapter.placement import RuntimeConfig
from harness.state import Mode, RolloutState, drop_failed_for_training
from loops.base import BaseLoop
from loops.host import HostConfig
from loops.placement import BasePlacement


class OnThisMachine(BasePlacement):
    loop_name = "localhost"

    def default_agent(self, runtime: RuntimeConfig) -> str:
        """A seat that names a container has it for the shell that Verifiers would give it."""
        return "chat" if isinstance(runtime, vf.SubprocessConfig) else "shell"

    def runtime(self) -> HostConfig:
        if self.env.allow_host_commands:
            return HostConfig()
        return HostConfig(
            warning=f"a reward of {self.env.name!r} runs commands on this machine, with no isolation. If they hold the "
            "model's code, box them: set env.loop = 'sandbox', and env.agent.harness.id = 'chat' to keep the agent. "
            "If not, env.allow_host_commands silences this"
        )

    def keep(self, samples: list[RolloutState], mode: Mode) -> list[RolloutState]:
        return drop_failed_for_training(samples, mode)


class LocalhostLoop(BaseLoop):
    """Plays an environment with the agent as a coroutine in this process, and no process per rollout."""

    placement = OnThisMachine
