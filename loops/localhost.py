from harness.state import drop_failed_for_training
from loops.base import Loop
from loops.host import HostConfig


class LocalhostLoop(Loop):
    """Plays an environment with the agent as a coroutine in this process, and no process per rollout."""

    _default_agent = "chat"
    _keep = drop_failed_for_training

    def _runtime(self) -> HostConfig:
        return HostConfig()
