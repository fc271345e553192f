"""The baseline of `learn`. Runs in TRL's own environment."""

import json
import os
import re
import sys
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

folder = Path(sys.argv[1])
work = json.loads((folder / "work.json").read_text())
answers = json.loads((folder / "trained.json").read_text())
questions = []


def correct(prompts, completions, **_):
    asked = [prompt[0]["content"] for prompt in prompts]
    questions.extend(asked)
    given = [re.findall(work["number"], completion[0]["content"])[-1:] for completion in completions]
    return [float(last == [answers[question]]) for question, last in zip(asked, given, strict=True)]


class Pause(TrainerCallback):
    def on_step_end(self, args, state, control, model, processing_class, **_):
        if state.global_step % work["scored_every"] == 0:
            pause = {"step": state.global_step, "at": time.time(), "model": f"{folder}/{state.global_step}"}
            model.save_pretrained(pause["model"])
            processing_class.save_pretrained(pause["model"])
            os.write(work["pipe"], json.dumps(pause | {"questions": questions}).encode() + b"\n")
            input()


settings = GRPOConfig(
    str(folder / "run"),
    seed=work["seed"],
    max_steps=work["steps"],
    per_device_train_batch_size=work["groups"] * work["group_size"],
    num_generations=work["group_size"],
    max_completion_length=work["max_tokens"],
    shuffle_dataset=False,
    learning_rate=work["lr"],
    lr_scheduler_type="constant",
    gradient_checkpointing=False,  # These two defaults are slower on a CPU, which would flatter us.
    bf16=False,
    use_cpu=True,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
tasks = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in answers])
GRPOTrainer(work["model"], correct, settings, tasks, callbacks=[Pause()]).train()
