"""Gives a fork's folder the checkpoint that it goes on from, after which the fork is an ordinary resume.

A step that has no checkpoint is trained again, on the stored rollouts and with the settings of that time.
"""

import asyncio
import itertools
import logging
import math
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from harness.algorithms.algorithm import algorithm_of
from harness.algorithms.batch import Batch, Row
from harness.config.schema import Config
from harness.errors import RunError, UsageError
from harness.jobs.fork import ForkPoint
from harness.jobs.plan import JobPlan
from harness.jobs.resume import check_lone_checkpoint, check_resume
from harness.jobs.setup import Setup
from harness.models.files import fingerprint
from harness.rollout.replay import accepted_of
from harness.rollout.replay_settings import stored_settings
from harness.runtime.process_state import free_memory
from harness.runtime.seeds import seed_globals
from harness.state import Metrics
from harness.store import layout, parquet
from harness.store.files import PARTIAL
from harness.store.folder import FORKED_FROM, RunFolder, as_stored
from harness.trainer.gap_limit import DRIFT
from harness.trainer.learner import Learner

log = logging.getLogger(__name__)

_TRAINED_WITH = (
    *("steps", "seed", "dtype", "float32_logits", "rollout_batch_size", "n_samples_per_prompt", "env", "sampling"),
    *("vision", "rope_scaling", "trainer", "teacher", "custom_loss_function_path", "custom"),
)
_PLACEMENT = (
    *("micro_batch_tokens", "prefix_tree", "activation_checkpointing", "compile"),
    *("context_parallel", "expert_parallel", "offload"),
)
"""These keys of the trainer fit it to a machine, and change nothing but rounding."""
_EXACT = ("train/tokens", "train/updates", "train/lr")
_ROUNDED = ("train/loss", "train/grad_norm", "train/entropy", DRIFT)
_TOLERANCES = {"float32": (1e-3, 1e-4), "bfloat16": (0.1, 0.01)}
"""Each has a relative one and an absolute one."""


@asynccontextmanager
async def forking(setup: Setup, point: ForkPoint) -> AsyncIterator[None]:
    """The job starts within this. If that fails, a linked checkpoint does not stay to bind the next try."""
    await _prepare(setup.plan, point, setup.folder, setup.random_tasksets)
    try:
        yield
    except Exception as error:
        if point.checkpoint and not point.parts:
            setup.folder.take_back_checkpoint(own := layout.checkpoints(setup.folder.path)[0].path)
            if isinstance(error, UsageError):  # The fault lies in the original.
                message = str(error).replace(layout.Checkpoint(point.step, own).way_around, point.checkpoint.way_around)
                raise UsageError(message.replace(str(own), str(point.checkpoint.path))) from None
        raise


async def _prepare(plan: JobPlan, point: ForkPoint, folder: RunFolder, random_tasksets: set[str]) -> None:
    args = plan.args
    if point.run:
        started_from = check_resume(args, point.run, random_tasksets, fork_step=point.step)
        path = os.path.relpath(point.run.resolve(), folder.path.resolve())
        parent = {"run": path, "step": point.step, "figures": layout.figures_of(point.run, point.step)}
    else:
        assert point.checkpoint
        check_lone_checkpoint(args, point.checkpoint)
        started_from, parent = fingerprint(args.model), None
    if not point.checkpoint and started_from not in (None, fingerprint(args.model)):
        raise UsageError(f"step {point.step} is rebuilt from the model that {point.run} started from: give it as model")
    given = {FORKED_FROM: str(args.resume_from)} if args.resume_from else {}
    folder.begin(0, started_from, plan.purpose, parent=parent, **given)
    if point.parts:
        await _rebuild(plan, point, folder)
    elif checkpoint := point.checkpoint:
        await folder.write_checkpoint(
            point.step, point.position, lambda path: asyncio.to_thread(_share_files, checkpoint.path, path)
        )


def _share_files(checkpoint: Path, copy: Path) -> None:
    """No file of a checkpoint is ever written again, so a hard link is as good as a copy, and takes no time."""
    for source in checkpoint.rglob("*"):
        target = copy / source.relative_to(checkpoint)
        if source.is_file() and source.name != layout.POSITION_FILE:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source.resolve(), target)
            except OSError:  # It is on another disk, or is another user's.
                shutil.copyfile(source, target)


async def _rebuild(plan: JobPlan, point: ForkPoint, folder: RunFolder) -> None:
    """Each resume that changed the settings begins another stretch of steps, which has a trainer of its own."""
    start = point.checkpoint
    log.info("rebuilding step %d of %s from %s", point.step, point.run, start.path if start else "the starting model")
    stretches = itertools.groupby(point.parts, lambda part: _settings(plan.args, part))
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder.path.absolute()) as scratch:
        for args, parts in stretches:
            start = await _train_again(replace(plan, args=args), point, list(parts), start, folder, Path(scratch))
            free_memory()


async def _train_again(
    plan: JobPlan,
    point: ForkPoint,
    parts: list[layout.Part],
    start: layout.Checkpoint | None,
    folder: RunFolder,
    scratch: Path,
) -> layout.Checkpoint:
    """Returns the checkpoint of the last of these steps."""
    args = plan.args
    async with AsyncExitStack() as stack:
        setup = Setup(replace(plan, purpose="rebuild", evaluates=False), stack)
        learner = await setup.start_learner_alone()
        if start:
            await setup.load(start)
        for part in parts:
            line = point.lines[part.step]
            seed_globals(args.seed, part.step - 1)
            rows = [] if line["train/skipped"] else await asyncio.to_thread(_rows, args, part)
            report = await learner.step(Batch(step=part.step, samples=[], rows=rows))
            if rows:
                _check(learner, point, part.step, report.metrics, (*_EXACT, *_ROUNDED))
            log.info("rebuilt step %d of %d", part.step, point.step)
        if (step := parts[-1].step) < point.step:
            await learner.save(saved := Path(tempfile.mkdtemp(dir=scratch)))
            return layout.Checkpoint(step, saved)
        # A step's figures are of the weights before its update, so only the next step's can show the last update.
        after = point.next_part
        if after and after.tokens.exists() and _settings(args, after) == args:
            rows = await asyncio.to_thread(_rows, args, after)
            if rows:
                _check(learner, point, after.step, await learner.measure(rows), (DRIFT,))
        return layout.Checkpoint(step, await folder.write_checkpoint(step, point.position, learner.save))


def _settings(args: Config, part: layout.Part) -> Config:
    """Returns `args` with what `part` was trained with. What is unchanged stays, with its secrets and its objects."""
    stored, ours = stored_settings(part.run, part.step), as_stored(args)
    differing = [key for key in _TRAINED_WITH if stored.get(key) != ours.get(key)]
    then = Config.model_validate({key: stored[key] for key in differing if key in stored})
    rebuilt = args.model_copy(update={key: getattr(then, key) for key in differing})
    # The stored metrics say which steps were refused.
    kept = {key: getattr(args.trainer, key) for key in _PLACEMENT} | {"max_logprob_gap": math.inf}
    return rebuilt.model_copy(update={"trainer": rebuilt.trainer.model_copy(update=kept)})


def _rows(args: Config, part: layout.Part) -> list[Row]:
    return algorithm_of(args).convert(accepted_of(list(parquet.read(part)))).rows


def _check(learner: Learner, point: ForkPoint, step: int, found: Metrics, names: tuple[str, ...]) -> None:
    stored = point.lines[step]
    for name in filter(stored.__contains__, names):
        relative, absolute = (1e-9, 0) if name in _EXACT else _TOLERANCES[learner.dtype]
        value = found.get(name, math.nan)
        if not math.isclose(value, stored[name], rel_tol=relative, abs_tol=absolute):
            raise RunError(
                f"step {step} of {point.run} does not come out as it was trained: {name} is {value:.6g}, and was "
                f"{stored[name]:.6g}. The model, a teacher, a custom loss or the stored files have changed; put that "
                f"back, or go on from {point.run}:{point.checkpoint.step if point.checkpoint else 0}"
            )
