from harness.state import drop_failed_for_training
from loops.base import Loop
from loops.box.runtime import BubblewrapConfig, try_box


class SandboxLoop(Loop):
    """Plays an environment with a bubblewrap box for each rollout, in which the model's commands run."""

    _default_agent = "shell"
    _keep = drop_failed_for_training

    def _runtime(self) -> BubblewrapConfig:
        return BubblewrapConfig(options=self._env.sandbox, run_folder=self._args.output_dir)

    async def _preflight(self) -> None:
        if any(isinstance(seat.runtime, BubblewrapConfig) for seat in self._runner.seats.values()):
            for image in (None, *self._env.sandbox.images):
                await try_box(self._runtime().model_copy(update={"image": image}))
