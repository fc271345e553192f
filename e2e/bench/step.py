"""A whole GRPO step through `harness train`, against TRL's GRPOTrainer. The first step of each warms up."""

import itertools
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from e2e.bench.common import apart, peak_mb
from harness.models.files import load_tokenizer
from tests.helpers.support import SMOL, make_tiny_model, metrics, probe, run_command
from tests.helpers.venvs import trl_python

STEPS = 3
SHAPES = {"much_sharing": (254, 32), "little_sharing": (64, 222)}
"""Tokens in a prompt, and in a reply."""
NOTES = "the old ship left the port at dawn and the crew saw a storm far out on the open sea while the captain slept"
REQUEST = ".\n\nWrite a very long story, in many paragraphs, about a ship."  # So that no reply ends early.


def prompts(model, tokens):
    """They part at their first word, so that two groups share no more than the template."""

    def length(text):
        messages = [{"role": "user", "content": text}]
        return len(load_tokenizer(model).apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    for number in range(2 * STEPS):
        notes, words = f"{number}. Notes:", itertools.cycle(NOTES.split())
        while length(notes + REQUEST) < tokens:
            notes += " " + next(words)
        yield notes + REQUEST


def ours(model, prompt_tokens, sampled_tokens):
    with tempfile.TemporaryDirectory() as folder:
        model = model or make_tiny_model(f"{folder}/model")
        env = probe({"reward": "parity"}, taskset={"prompts": list(prompts(model, prompt_tokens))})
        settings = {
            "model": model,
            "device": "cpu",
            "env": env,
            "steps": STEPS,
            "sampling": {"max_tokens": sampled_tokens},
        }
        assert run_command("train", folder, settings) == 0
        lines = metrics(f"{folder}/run")[1:]
    mean = {
        name: statistics.mean(line[name] for line in lines)
        for name in ("time/step", "time/rollout", "time/train", "train/tokens")
    }
    return {
        "seconds": mean.pop("time/step"),
        "trained_tokens": mean.pop("train/tokens"),
        "peak_mb": peak_mb(),
        **mean,
    }


def trl(prompt_tokens, sampled_tokens, *, defaults):
    work = {"model": SMOL, "prompts": list(prompts(SMOL, prompt_tokens)), "tokens": sampled_tokens, "steps": STEPS}
    command = [trl_python(), "-I", Path(__file__).with_name("step_trl.py"), json.dumps(work | {"defaults": defaults})]
    said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(said.stdout.splitlines()[-1])


def compare(tiny):
    if tiny:
        return {"ours": apart(ours, None, *SHAPES["much_sharing"])}
    variants = {}
    for name, shape in SHAPES.items():
        mine = apart(ours, SMOL, *shape)
        for defaults in (False, True):
            theirs = trl(*shape, defaults=defaults)
            assert abs(mine["trained_tokens"] / theirs["trained_tokens"] - 1) < 0.05, (
                f"not the same work: {mine} {theirs}"
            )
            variants[name + "_trl_defaults" * defaults] = {
                "ratio": theirs["seconds"] / mine["seconds"],
                "memory_share": mine["peak_mb"] / theirs["peak_mb"],
                "ours": mine,
                "baseline": theirs,
            }
    return variants["much_sharing"] | {"variants": variants}
