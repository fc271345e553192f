"""Training and evaluation as Python functions. The `harness` command calls these same ones."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config.load import Recipe, load_config, read_recipe
from harness.config.schema import Config
from harness.config.verifiers_eval import translate
from harness.errors import RunError, UsageError, first_error
from harness.runtime import eventloop
from harness.runtime.garbage import LOADING_PACE, collecting_at
from harness.runtime.process_state import borrowing_the_process
from harness.runtime.redaction import scrub
from harness.runtime.signals import Stopped

if TYPE_CHECKING:
    from harness.jobs.job import Job


def train(recipe: Recipe | Config = None, **overrides: Any) -> Path:
    """Trains as `harness train` does, and returns the run folder. The arguments are those of `load_config`."""
    return eventloop.run(train_async(recipe, **overrides))


def evaluate(recipe: Recipe | Config = None, **overrides: Any) -> Path:
    """Measures pass@k as `harness eval` does, and returns the run folder."""
    return eventloop.run(evaluate_async(recipe, **overrides))


async def train_async(recipe: Recipe | Config = None, **overrides: Any) -> Path:
    """Does what `train` does, on the caller's event loop. Cancelling it saves the last step."""
    with as_a_job():
        args = _config(recipe, overrides)
        with _importing(args):
            from harness.jobs.train import run_training

        return await run_training(args)


async def evaluate_async(recipe: Recipe | Config = None, **overrides: Any) -> Path:
    """Does what `evaluate` does, on the caller's event loop."""
    with as_a_job():
        args = _config(recipe if isinstance(recipe, Config) else translate(read_recipe(recipe)), overrides)
        if args.resume_from and not isinstance(recipe, Config) and "resume_from" not in read_recipe(recipe):
            raise UsageError("resume_from is for training: give a checkpoint as model, or go on with --resume")
        with _importing(args):
            from harness.jobs.eval import run_eval

        return await run_eval(args)


@asynccontextmanager
async def open_job(args: Config) -> AsyncIterator["Job"]:
    """Sets a training job up, for a loop of your own. However the block ends, the last trained step is saved."""
    with borrowing_the_process():  # What the block raises is the caller's own, and passes as it is.
        args = _config(args, {})
        with _importing(args):
            from harness.jobs.job import running_job

        async with running_job(args, "train") as job:
            yield job


@contextmanager
def as_a_job() -> Iterator[None]:
    """Lends a job the process, and turns what it raises into the error that a user should read."""
    with borrowing_the_process():
        try:
            yield
        except SystemExit as exited:  # Only a finished job may exit with 0.
            if isinstance(exited, Stopped):
                raise
            raise RunError(f"an environment or a hook called sys.exit({exited.code!r})") from None
        except Exception as raised:
            if not isinstance(error := first_error(raised), UsageError | RunError):
                raise
            error.args = (scrub(str(error)),)
            raise error from None


@contextmanager
def _importing(args: Config) -> Iterator[None]:
    """A job's imports take seconds. So they come after its config is known to be sound, and beside its workers'."""
    from harness.workers.process.forkserver import prepare_workers

    # The module of a user's rollout function comes first, as it may set variables that libraries read on import.
    if args.has_default_rollouts and not args.load_debug_rollout_data:
        prepare_workers(args)
    with collecting_at(LOADING_PACE):
        yield


def _config(recipe: Recipe | Config, overrides: dict[str, Any]) -> Config:
    if not isinstance(recipe, Config):
        return load_config(recipe, **overrides)
    if overrides:
        raise UsageError(f"a loaded config takes no overrides: give {', '.join(overrides)} to load_config")
    return recipe
