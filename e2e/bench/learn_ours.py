"""Our side of `learn`: the loop of `harness train`, with a pause between steps."""

import json
import os
import sys
import time
from pathlib import Path

import harness
from harness.runtime import eventloop


async def train(folder, work):
    args = harness.load_config(
        model=work["model"],
        device="cpu",
        seed=work["seed"],
        steps=work["steps"],
        rollout_batch_size=work["groups"],
        n_samples_per_prompt=work["group_size"],
        shuffle=False,
        env={"taskset": {"id": "sums-env", "path": f"{folder}/trained.json"}},
        sampling={"max_tokens": work["max_tokens"]},
        trainer={"lr": work["lr"]},
        output_dir=folder / "run",
    )
    questions = []
    async with harness.open_job(args) as job:
        async for batch in job.batches():
            report = await job.learner.step(batch)
            await job.engine.publish(job.learner)
            questions += [sample.messages[0]["content"] for sample in batch.samples]
            if batch.step % work["scored_every"] == 0:  # Before `record`, which starts the next rollouts.
                pause = {"step": batch.step, "at": time.time(), "model": f"{folder}/{batch.step}"}
                await job.learner.save(Path(pause["model"]))
                os.write(work["pipe"], json.dumps(pause | {"questions": questions}).encode() + b"\n")
                input()
            await job.record(batch, report)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    eventloop.run(train(folder, json.loads((folder / "work.json").read_text())))
