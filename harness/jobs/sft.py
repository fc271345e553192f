"""This is the loop of supervised training, for `harness sft`."""

from pathlib import Path

from harness.config.rules import has_held_out_tasks
from harness.config.schema import Config
from harness.errors import UsageError
from harness.jobs.job import running_job
from harness.jobs.tasks import JobTasks
from harness.store import layout, parquet


async def run_sft(args: Config) -> Path:
    """Returns the run folder."""
    _check_not_held_out(args)
    async with running_job(args, "sft") as job:
        async for batch in job.batches():
            with job.timed("train"):
                report = await job.learner.step(batch)
            if job.evaluates_after(batch.step):  # Nothing else samples.
                with job.timed("publish"):
                    await job.engine.publish(job.learner)
            await job.record(batch, report)
    return job.path


def _check_not_held_out(args: Config) -> None:
    """`harness eval RECIPE` plays the recipe's held-out tasks, so its folder is no data for the same recipe."""
    run = args.sft.data
    if not (run and run.is_dir() and has_held_out_tasks(args) and layout.is_an_eval(run)):
        return
    played = {sample.task for part in layout.parts(run) for sample in parquet.read_summary(part)}
    if shared := played & {draw.key for draw in JobTasks(args).held_out()}:
        raise UsageError(
            f"sft.data: {run} is an eval of {len(shared)} tasks that this recipe holds out. Make the data on its "
            "training tasks, with `harness eval RECIPE --eval.envs '[]'`, or ask for these rollouts with "
            f"`harness export {run} --fate evaluated`"
        )
