"""The baseline of `step`. Runs in TRL's own environment."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

work, ends, sampled = json.loads(sys.argv[1]), [], []


class Clock(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        ends.append(time.perf_counter())


def parity(completions, completion_ids, **_):
    sampled.append(sum(map(len, completion_ids)))
    return [float(sum(completion[0]["content"].encode()) % 2) for completion in completions]


with tempfile.TemporaryDirectory() as folder:
    settings = GRPOConfig(
        folder,
        max_steps=work["steps"],
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=work["tokens"],
        gradient_checkpointing=None if work["defaults"] else False,
        bf16=False,  # Its default is emulated on most CPUs, which would flatter us.
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tasks = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in work["prompts"]])
    GRPOTrainer(work["model"], parity, settings, tasks, callbacks=[Clock()]).train()

peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
seconds = (ends[-1] - ends[0]) / (len(ends) - 1)
print(
    json.dumps(
        {
            "seconds": seconds,
            "trained_tokens": statistics.mean(sampled[1:]),
            "peak_mb": int(peak.split()[1]) / 1024,
        }
    )
)
