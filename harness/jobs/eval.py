"""`harness eval`: pass@k with a confidence interval, and failures by cause."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from harness.config.schema import Config
from harness.errors import RunError
from harness.jobs.eval_resume import check_same_eval, measures_of, resumable_eval
from harness.jobs.job import running_job
from harness.jobs.plan import make_plan
from harness.jobs.tasks import JobTasks
from harness.rollout.passk import by_task, confidence_interval, mean_reward_by_task, pass_by_task
from harness.runtime.seeds import seed_globals
from harness.state import RolloutState, Status, by_group, is_skipped
from harness.state.rewards import is_scored
from harness.store import layout, parquet

log = logging.getLogger(__name__)


async def run_eval(args: Config) -> Path:
    failed = 0
    if args.resume and args.output_dir and (run := resumable_eval(args, args.output_dir)) and _is_finished(run):
        samples = _stored(args)
    else:
        async with running_job(args, "eval") as job:
            assert job.journal
            run = job.path
            log.info("each rollout is kept as it ends; if the eval is cut short, %s", job.how_to_resume)
            samples = (await job.evaluate()).samples
            failed = await job.journal.finish()
    for env in dict.fromkeys(sample.env for sample in samples):
        print("\n".join(_report(args, str(env), [sample for sample in samples if sample.env == env])))
    if failed:
        print(f"To play the {failed} that failed again, add --resume --output-dir {shlex.quote(str(run))}")
    if not any(map(is_scored, samples)):
        raise RunError("every task was skipped" if all(map(is_skipped, samples)) else _all_failed(args, samples))
    return run


def _all_failed(args: Config, samples: list[RolloutState]) -> str:
    variable = args.client.api_key_var
    if args.client.base_url and not os.environ.get(variable) and any(each.cause == "endpoint" for each in samples):
        return f"every rollout failed. If the endpoint needs a key: ${variable} is not set (see client.api_key_var)"
    return "every rollout failed"


def _is_finished(run: Path) -> bool:
    return bool(layout.parts(run)) and not layout.journals(run)


def _stored(args: Config) -> list[RolloutState]:
    """Reads an eval that has nothing left to play, if it is the one that `args` ask for."""
    plan = make_plan(args, "eval")
    seed_globals(args.seed, "tasks")
    check_same_eval(plan.args, plan.folder, measures_of(plan.args, JobTasks(plan.args).held_out()))
    log.info("the eval in %s is finished", plan.folder)
    return parquet.read_summary(layout.parts(plan.folder)[0])


def _report(args: Config, env: str, samples: list[RolloutState]) -> Iterator[str]:
    n = args.eval_group_size
    tasks, rows = len(by_task(samples)), len(by_group(samples))
    yield (
        f"{env}: {tasks} tasks x {n} episodes"
        if tasks == rows
        else f"{env}: {tasks} tasks, in {rows} rows x {n} episodes"
    )
    for name, estimates in pass_by_task(samples, n, args.pass_threshold).items():
        low, high = confidence_interval(estimates)
        yield f"  {name:<9}{fmean(estimates):.3f}  (95% interval {low:.3f} to {high:.3f})"
    if (reward := mean_reward_by_task(samples)) is not None:
        yield f"  reward   {reward:.3f}"
        seats = dict.fromkeys(sample.agent for sample in samples if is_scored(sample))
        for seat in seats if len(seats) > 1 else ():
            yield f"    {seat}: {mean_reward_by_task(sample for sample in samples if sample.agent == seat):.3f}"
    if skipped := sum(map(is_skipped, samples)):
        yield f"  skipped {skipped} of {len(samples)}, which the figures leave out"
    kinds = {str(status): [s for s in samples if s.status == status] for status in (Status.TRUNCATED, Status.FAILED)}
    if ungraded := [sample for sample in samples if sample.status == Status.COMPLETED and sample.cause]:
        kinds["ungraded"] = ungraded
    for kind, chosen in kinds.items():
        yield f"  {kind} {len(chosen)} of {len(samples)}"
        for cause, count in Counter(sample.cause for sample in chosen).most_common():
            example = next(sample.error for sample in chosen if sample.cause == cause)
            yield f"    {cause}: {count}" + (f", such as {example[:200]!r}" if example else "")
