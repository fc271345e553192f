"""The localhost loop: the agent is a coroutine, and the environment's runtime is this machine."""

from harness.state import Mode, RolloutState, drop_failed_for_training
from loops.base import BaseLoop
from loops.host import HostConfig
from loops.placement import BasePlacement


class OnThisMachine(BasePlacement):
    loop_name = "localhost"
    default_agent = "chat"

    def runtime(self) -> HostConfig:
        return HostConfig()

    def keep(self, samples: list[RolloutState], mode: Mode) -> list[RolloutState]:
        return drop_failed_for_training(samples, mode)


class LocalhostLoop(BaseLoop):
    """Plays an environment with the agent as a coroutine in this process, and no process per rollout."""

    placement = OnThisMachine
