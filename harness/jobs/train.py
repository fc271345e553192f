"""`harness train`."""

from pathlib import Path

from harness.config.schema import Config
from harness.jobs.job import open_job


async def train(args: Config) -> Path:
    """Returns the run folder."""
    async with open_job(args) as job:  # One set-up, and one scope that saves on any way out.
        async for batch in job.batches():  # Rollouts, or a replay.
            with job.timed("train"):
                report = await job.learner.step(batch)
            with job.timed("publish"):
                await job.engine.publish(job.learner)
            await job.record(batch, report)
    return job.path
