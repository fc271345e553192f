"""The sandbox loop: each rollout's runtime is a bubblewrap box."""

from harness.adapter.placement import RuntimeConfig
from harness.state import Mode, RolloutState, drop_failed_for_training
from loops.base import BaseLoop
from loops.box.runtime import BubblewrapConfig
from loops.placement import BasePlacement


class InBoxes(BasePlacement):
    loop_name = "sandbox"

    def default_agent(self, runtime: RuntimeConfig) -> str:
        return "shell"

    def runtime(self) -> BubblewrapConfig:
        return BubblewrapConfig(options=self.env.sandbox, run_folder=self.args.output_dir)

    def keep(self, samples: list[RolloutState], mode: Mode) -> list[RolloutState]:
        return drop_failed_for_training(samples, mode)


class SandboxLoop(BaseLoop):
    """Plays an environment with a bubblewrap box for each rollout, in which the model's commands run."""

    placement = InBoxes
