"""Gives TRL's GRPOTrainer the batches in a folder, and saves each loss and gradient. Runs in TRL's own environment."""

import json
import os
import sys
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

folder = Path(sys.argv[1])


def loss_and_gradient(settings, batch):
    found = {}

    class OffPolicy(GRPOTrainer):
        """TRL takes the ratio against logprobs that it computes itself, so these are put in their place."""

        def _generate_and_score_completions(self, inputs):
            scored = super()._generate_and_score_completions(inputs)
            return scored | {"old_per_token_logps": scored["sampling_per_token_logps"]}

    class KeepGradient(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            found["gradient"] = {name: each.grad.clone() for name, each in model.named_parameters()}

    config = GRPOConfig(
        str(folder / "run"),
        max_steps=1,
        per_device_train_batch_size=len(batch["reward"]),
        max_grad_norm=0,
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = OffPolicy(
        str(folder / "model"),
        lambda reward, **_: reward,
        config,
        Dataset.from_list([{"prompt": "-"}] * (len(batch["reward"]) // config.num_generations)),
        rollout_func=lambda *_: batch,
        callbacks=[KeepGradient()],
    )
    trainer.model.load_state_dict(load_file(folder / "policy.safetensors"))  # The reference stays as it was.
    found["loss"] = trainer.train().training_loss
    return found


cases = json.loads((folder / "cases.json").read_text())
torch.save({name: loss_and_gradient(*case) for name, case in cases.items()}, folder / "found.pt")
