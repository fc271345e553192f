"""Finds the step from which a fork goes on, and what that step can be had from. It only reads."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness.config.schema import Config
from harness.errors import UsageError
from harness.jobs.resume import check_has_checkpoints
from harness.rollout.manager import FAR_INDEX
from harness.rollout.source import Position
from harness.state import Metrics, by_group
from harness.store import layout, parquet
from harness.store.columns import read_columns
from harness.store.folder import FORKED_FROM
from harness.store.lineage import Lineage, lineage_of


@dataclass(frozen=True, kw_only=True)
class ForkPoint:
    """This is the step that a fork goes on from."""

    run: Path | None
    """The folder that has the step. None for a checkpoint that was moved out of its run."""
    step: int
    checkpoint: layout.Checkpoint | None
    """The latest up to that step. With none, the starting model stands in."""
    parts: list[layout.Part]
    """The steps from there to the fork, which must be trained again."""
    next_part: layout.Part | None = None
    """The step after the fork, if it was trained and has its tokens."""
    lines: dict[int, Metrics]
    position: Position


def find_fork(args: Config, folder: Path) -> ForkPoint | None:
    """Returns None for a run that is no fork, or that has a checkpoint of its own to go on from."""
    parent = layout.parent_of(folder) if layout.is_a_run(folder) else None
    if args.resume_from:
        run, step = layout.run_and_step(args.resume_from)
    elif parent and args.resume:
        ancestors = lineage_of(folder).ancestors
        if not (ancestors or layout.checkpoints(folder)):
            raise UsageError(f"{folder} has no checkpoint yet, and its parent is no longer at {parent.run}")
        run, step = ancestors[0].run if ancestors else parent.run, parent.step
    else:
        return None
    if layout.checkpoints(folder):
        # By its spelling, as the parent may have moved or gone while the same script is requeued.
        if args.resume_from and layout.read_description(folder).get(FORKED_FROM) != str(args.resume_from):
            raise UsageError(
                f"{folder} was not started with --resume-from {args.resume_from}: resume it without that, "
                "or give the fork another output_dir"
            )
        return None
    check_has_checkpoints(folder)
    if args.resume_from and not layout.is_a_run(run) and (args.resume_from / layout.POSITION_FILE).exists():
        point = _lone_checkpoint(args.resume_from)
    else:
        point = _step_of(run, step)
    if args.steps < point.step:
        raise UsageError(f"steps is {args.steps}, and a fork counts on from step {point.step}: raise steps")
    return point


def _lone_checkpoint(path: Path) -> ForkPoint:
    position = layout.read_json(path / layout.POSITION_FILE, "fork from another checkpoint")
    step = position.get("step") or layout.run_and_step(f"checkpoints/{path.name}")[1]
    if step is None:
        raise UsageError(f"resume_from: nothing says which step {path} is of; give it back its name, step-N")
    return ForkPoint(
        run=None, step=step, checkpoint=layout.Checkpoint(step, path.absolute()), parts=[], lines={}, position=position
    )


def _step_of(run: Path, step: int | None) -> ForkPoint:
    if not layout.is_a_run(run):
        raise UsageError(f"resume_from: {run} is no run folder and no checkpoint; give RUN:STEP, or a checkpoint")
    if layout.is_an_eval(run) or layout.read_description(run).get("command") == "regrade":
        raise UsageError(f"resume_from: {run} is an eval or a regrade, and not the run that was trained")
    history = lineage_of(run)
    checkpoints = {each.step: each for each in history.checkpoints() if each.is_resumable}
    lines = history.metrics(layout.read_metrics)
    logged = {number for number, line in lines.items() if "train/skipped" in line}
    trained = {part.step: part for part in history.parts() if part.mode == "train" and part.step in logged}
    whole = {number: part for number, part in trained.items() if part.tokens.exists()}
    available = {0, *checkpoints}
    for number in whole:
        if number - 1 in available:
            available.add(number)
    if step is None:
        step = max((each.step for each in history.checkpoints()), default=None)
    if step is None:
        raise UsageError(f"resume_from: {run} has no checkpoint; name a step to rebuild, as in {run}:{max(available)}")
    base = max(each for each in (0, *checkpoints) if each <= step)
    if step not in available:
        nearest = min(available - {0} or {0}, key=lambda each: (abs(each - step), each))
        lost = next(number for number in range(base + 1, step + 1) if number not in whole)
        why = (
            _why_lost(history, lost, trained)
            if step <= max([0, *lines, *checkpoints])
            else "the run did not get that far"
        )
        raise UsageError(
            f"resume_from: step {step} of {run} cannot be had, as {why}. The nearest that can is {run}:{nearest}"
        )
    checkpoint = checkpoints.get(base)
    parts = [whole[number] for number in range(base + 1, step + 1)]
    position = checkpoint.position() if checkpoint else {}
    for path in (path for part in (*parts, whole.get(step + 1)) if part and parts for path in part.files[:3]):
        read_columns(path, [])  # Names a damaged file now, and not after hours of training.
    return ForkPoint(
        run=next((each for each in history.folders if layout.figures_of(each, step)), run),
        step=step,
        checkpoint=checkpoint,
        parts=parts,
        next_part=whole.get(step + 1),
        lines=lines,
        position=_position_after(history, parts, position, base) if parts else position,
    )


def _why_lost(history: Lineage, step: int, trained: dict[int, layout.Part]) -> str:
    if step in trained:
        return f"it has no checkpoint, and the tokens of step {step} were pruned (see keep_token_steps)"
    if history.lost and step <= history.lost.step:
        return f"its parent is no longer at {history.lost.run}"
    return f"it has no checkpoint, and the rollouts or the metrics of step {step} are gone"


def _position_after(history: Lineage, parts: list[layout.Part], start: Position, base: int) -> Position:
    """Formats 1 and 2 kept it only in checkpoints, so there it is counted on from `start`."""
    last = parts[-1]
    if last.position.exists():
        return layout.read_json(last.position, "remove it")
    config = layout.read_config(last.run, last.step)
    if config.get("load_debug_rollout_data"):
        return {}
    if config.get("task_sampler_path"):
        raise UsageError(
            f"resume_from: {last.run} did not keep its task sampler's state at step {last.step}. "
            f"The nearest earlier step that can be had is {history.run}:{base}"
        )
    stored = [sample for part in parts for sample in parquet.read_summary(part)]
    if config.get("sft", {}).get("data"):
        return start | {"drawn": start.get("drawn", 0) + len(stored)}
    tasks = start.get("tasks", {"drawn": [], "unsettled": []})
    drawn = Counter(dict(tasks["drawn"]))
    drawn.subtract(env for env, *_ in tasks["unsettled"])
    settled = (group[0] for group in by_group(stored) if not {"stale", "cancelled"} & {each.fate for each in group})
    drawn.update(sample.env if config["env"] else None for sample in settled)
    evals = (part for part in history.parts() if part.mode == "eval" and base <= part.step <= last.step)
    stored += (sample for part in evals for sample in parquet.read_summary(part))
    return {
        "tasks": {"drawn": list(drawn.items()), "unsettled": []},
        "next_index": 1 + max((each.index or 0) % FAR_INDEX for each in stored),
        "next_group": 1 + max((each.group_index or 0) % FAR_INDEX for each in stored),
    }
