"""Forward and backward on a group that `repo-repair` really makes: as prefix trees, against rows packed end to end."""

import asyncio
import random
import tempfile
import time

import numpy as np

from e2e.bench.common import tool_tokenizer
from e2e.bench.reading import SENTENCE
from harness.models.files import vocab_size
from harness.state.compact import token_ids
from harness.testing import ScriptedPolicy, tool_call
from harness.trainer.packing import Packing, pack
from loops import SandboxLoop
from tests.helpers.passes import plan
from tests.helpers.support import SMOL, config, make_tiny_model, probe
from tests.helpers.trainer import gradient, make_trainer, row

ROLLOUTS = 4
BUDGET = 4096
"""As in the GPU recipes, a micro-batch holds the longest row, but not a whole group."""
COMMANDS = (
    "ls; git log --oneline | head -3",
    "python3 -m pytest -x -q | tail -{count}",
    "grep -rn 'def ' --include='*.py' . | sed -n '{line},+{count}p'",
    "cat $(ls -S */*.py | sed -n {file}p) | sed -n '{line},+{count}p'",
    "grep -rn 'return' --include='*.py' . | sed -n '{line},+{count}p'",
)


def script(drops, prompt, seed):
    """It thinks, and looks around. Qwen3 drops a thought once the user speaks, as a fenced command's output does."""
    rng = random.Random(seed)
    thought = f"<think>\n{' '.join(rng.choices(SENTENCE.split(), k=rng.randint(30, 90)))}\n</think>\n\n"
    turn = prompt.count("<|im_start|>assistant") - 1
    if turn == len(COMMANDS):
        return thought + "I have fixed it."
    command = COMMANDS[turn].format(line=rng.randint(1, 90), count=rng.randint(4, 12), file=rng.randint(1, 3))
    return thought + (f"```bash\n{command}\n```" if drops else tool_call("bash", command=command))


async def play(table, drops):
    agent = {"harness": {"id": "shell", "format": "fenced" if drops else "tool"}}
    with tool_tokenizer() as model:
        args = config(model=model, env=table | {"loop": "sandbox", "agent": agent}, renderer={"name": "qwen3"})
        async with SandboxLoop(args, engine=ScriptedPolicy(args, lambda *asked: script(drops, *asked))) as loop:
            group = await loop.run(loop.tasks(1)[0], ROLLOUTS, "eval")
    shape = [(len(sample.turns), len(sample.branches) > 1) for sample in group]
    assert shape == [(1 + len(COMMANDS), drops)] * ROLLOUTS, f"not the work asked for: {group[0].error}"
    return group


def measure(trainer, group, sides):
    vocabulary = vocab_size(trainer.args.model)  # The model lacks the tokenizer's few markers.
    rows = [
        row((token_ids(branch) % vocabulary).tolist(), list(branch.loss_mask), number - 1.5, -10)
        for number, sample in enumerate(group)
        for branch in sample.branches
    ]

    def tokens(budget, packing):
        return sum(len(pack(batch, packing).tokens) for batch in plan(rows, budget, 1, packing)[0])

    trainer.packing = Packing.ROWS
    gradient(trainer, plan(rows, BUDGET, 1, Packing.ROWS)[0][0])  # Memory is slow at its first use.
    seconds = {packing: [] for packing in sides}
    gradients = {}
    for trainer.packing in sides:
        started = time.perf_counter()
        gradients[trainer.packing] = gradient(trainer, rows)[1]
        seconds[trainer.packing].append(time.perf_counter() - started)
    ours = {"seconds": np.mean(seconds[Packing.TREES]), "tokens": tokens(BUDGET, Packing.TREES)}
    if Packing.ROWS not in sides:
        return {"ours": ours}
    theirs = {"seconds": np.mean(seconds[Packing.ROWS]), "tokens": tokens(BUDGET, Packing.ROWS)}
    difference = (gradients[Packing.TREES] - gradients[Packing.ROWS]).norm() / gradients[Packing.ROWS].norm()
    assert difference < 1e-3, "not the same work"
    speed_up = theirs["seconds"] / ours["seconds"]
    most = theirs["tokens"] / tokens(2**30, Packing.TREES)
    return {"ratio": speed_up / most, "speed_up": speed_up, "row_over_distinct": most, "ours": ours, "baseline": theirs}


def compare(tiny):
    table = probe() if tiny else {"taskset": {"id": "repo-repair", "num_tasks": 1}}
    groups = {name: asyncio.run(play(table, name == "dropped")) for name in ("kept", "dropped")[tiny:]}
    with tempfile.TemporaryDirectory() as folder:
        model = make_tiny_model(folder) if tiny else SMOL
        trainer = make_trainer(model, micro_batch_tokens=BUDGET, clip_low=1, clip_high=1e9)
        if tiny:
            return measure(trainer, groups["dropped"], [Packing.TREES])
        sides = [Packing.TREES, Packing.ROWS, Packing.TREES]  # Around the baseline, as the machine's speed drifts.
        cases = {name: measure(trainer, group, sides) for name, group in groups.items()}
    return {"ratio": min(case["ratio"] for case in cases.values()), **cases}
