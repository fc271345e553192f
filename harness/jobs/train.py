"""`harness train`."""

from harness.config.schema import Config
from harness.jobs.job import open_job


async def train(args: Config) -> None:
    async with open_job(args) as job:  # One set-up, and one scope that saves on any way out.
        async for batch in job.batches():  # Rollouts, or a replay.
            with job.timed("train"):
                report = await job.learner.step(batch)
            with job.timed("publish"):
                await job.engine.publish(job.learner)
            await job.record(batch, report)
