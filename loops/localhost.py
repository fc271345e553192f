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
        return HostConfig()

    def keep(self, samples: list[RolloutState], mode: Mode) -> list[RolloutState]:
        return drop_failed_for_training(samples, mode)


class LocalhostLoop(BaseLoop):
    """Plays an environment with the agent as a coroutine in this process, and no process per rollout."""

    placement = OnThisMachine
