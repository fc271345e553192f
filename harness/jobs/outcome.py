"""The last lines of a training job: what came of it, and what to do next."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from harness.jobs.best import Best
from harness.jobs.idle import advice
from harness.runtime.redaction import scrub
from harness.state import Metrics
from harness.store import layout

_ONLY_FOR_THE_RUN = re.compile(r"--(model|output-dir|resume(-from)?|load-debug-rollout-data|steps|trainer|sft)([.=]|$)")


def is_solved(line: Metrics) -> bool:
    """Says whether every rollout of a step passed, so that none was better than another."""
    return bool(line.get("train/skipped") and line.get("fate/tied")) and line.get("rollout/pass@1") == 1


def print_outcome(run: Path, recipe: str | None, flags: list[str]) -> None:
    print("\n" + "\n".join(_outcome(run, recipe, flags)), flush=True)


def _outcome(run: Path, recipe: str | None, flags: list[str]) -> Iterator[str]:
    lines = layout.read_metrics(run)
    steps = [line for line in lines if "train/skipped" in line]
    updates = sum(not line.get("train/skipped") for line in steps)
    solved = sum(map(is_solved, steps))
    if steps:
        all_passed = f" In {solved}, every rollout passed." if solved else ""
        yield f"Done: {updates} of {len(steps)} steps changed the model.{all_passed}"
    else:
        yield "Done: the fork has its checkpoint, and no further step was asked for."
    held_out = dict.fromkeys(
        name for line in lines for name in line if name.startswith("eval/") and name.endswith("/pass@1")
    )
    for name in held_out:
        yield f"  {name}  {_course(lines, name)}"
    if not held_out:
        name = "rollout/reward_mean" if any("rollout/reward_mean" in line for line in steps) else "train/loss"
        yield from (f"  {name}  {course}" for course in [_course(steps, name)] if course)
    if steps and not updates and not solved:
        yield "Nothing was learned: see the warnings above, and docs/guides/troubleshooting.md."
    config = layout.read_config(run)
    checkpoints = layout.checkpoints(run)
    if metric := config.get("keep_best"):
        best = Best(metric, run)
        if checkpoint := best.among(checkpoints):
            yield f"  best checkpoint: step {checkpoint.step}, with {metric} {best.values[checkpoint.step]:.3f}"
            checkpoints = [checkpoint]
    yield from advice(config, steps)
    yield "Next:"
    yield f"  harness view {shlex.quote(str(run))}"
    for checkpoint in checkpoints[-1:] if (updates or not steps) and recipe else ():
        model = str(run / "checkpoints" / checkpoint.path.name)
        yield f"  {shlex.join(['harness', 'eval', str(recipe), *_for_an_eval(flags), '--model', model])}"


def _for_an_eval(flags: list[str]) -> Iterator[str]:
    """Without its flags, an eval of the run might play other tasks, or sample otherwise."""
    is_kept = False
    for word in flags:
        if word.startswith("--"):
            is_kept = not _ONLY_FOR_THE_RUN.match(word.replace("_", "-"))
        if is_kept:
            yield scrub(word)


def _course(lines: list[Metrics], name: str) -> str:
    """Shows a metric's first value and its last."""
    known = [line for line in lines if name in line]
    return " -> ".join(f"{line[name]:.3f} at step {line['step']}" for line in known[:1] + known[1:][-1:])
