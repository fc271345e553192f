"""Teaches a tiny model to solve about half of a recipe's rollouts, so that its groups have something to train on."""

import shutil
from pathlib import Path

import numpy as np
from code_repair.programs import PROGRAMS

from harness.adapter.loop import find_loop
from harness.algorithms.batch import Row
from harness.hardware.devices import Hardware
from harness.state.prefixes import shared_length
from harness.testing import ScriptedPolicy, tool_call
from harness.trainer.export import Exporter
from harness.trainer.trainer import Trainer
from tests.helpers.passes import share
from tests.helpers.support import config

TASKS = 2
MAX_UPDATES = 600


def _recovering(path, broken, right):
    """A short command that makes the one file into the other."""
    before, after = np.frombuffer(broken, np.uint8), np.frombuffer(right, np.uint8)
    start = shared_length(before, after)
    kept = shared_length(before[start:][::-1], after[start:][::-1])
    change = f"s[{start}:{len(broken) - kept}]={right[start : len(right) - kept]!r}"
    script = f"p='{path}';s=bytearray(open(p,'rb').read());{change};open(p,'wb').write(s)"
    return [tool_call("bash", command=f"python3 <<'E'\n{script}\nE"), "Done."]


def _repo_repair(task):
    bug = task.data.bug
    return _recovering(bug.path, task.project.files_with(bug)[bug.path], task.project.files[bug.path])


def _code_repair(task):
    path = f"toolbox/{task.data.broken}.py"
    [right] = [program.source for program in PROGRAMS if program.name == task.data.broken]
    return _recovering(path, task.data.files[path].encode(), right.encode())


SOLUTIONS = {
    "repo-repair": _repo_repair,
    "code-repair": _code_repair,
    "reasoning-tasks": lambda task: [f"<answer>{task.data.answer}</answer>"],
    "card-zoom": lambda task: [tool_call("card_zoom", colour=task.data.colour), str(task.data.number)],
    "harbor-folder-env": lambda task: [tool_call("bash", command=f"touch {task.data.name}"), "Done."],
}
"""By taskset, the replies that solve a task."""


async def _rollouts(args):
    """Each task is played with each task's solution, in the real environment."""
    env, script, samples = args.env[0], [], []
    async with find_loop(env.loop)(args, env, engine=ScriptedPolicy(args, script)) as loop:
        tasks = loop.tasks(TASKS)
        for task in tasks:
            for solved in tasks:
                script += SOLUTIONS[env.name](solved)
                [sample] = await loop.run(task, 1, "eval")
                assert (sample.reward == 1) == (solved is task), (sample.error, sample.messages)
                samples.append(sample)
    return samples


async def teach(args, folder):
    """Saves `args.model` in `folder`, trained until the choice among the solutions is nearly all that is open."""
    ones = dict.fromkeys(("advantages", "temperatures"), np.ones((), np.float32))
    samples = await _rollouts(args)
    rows = [Row(branch, ones, sequence=number) for number, sample in enumerate(samples) for branch in sample.branches]
    settings = {"lr": 5e-3, "betas": (0.9, 0.95), "micro_batch_tokens": 16_384}
    same = args.model_dump(include={"model", "vision", "rope_scaling"})
    supervised = config(**same, sft={"data": "."}, trainer=settings)
    trainer = Trainer(supervised, Hardware("cpu", "float32"))
    for _ in range(MAX_UPDATES):
        report = trainer.backward(share(trainer, rows), 0)
        if report["train/loss"] * report["train/tokens"] / len(samples) < np.log(TASKS) + 0.1:
            shutil.copytree(args.model, folder, dirs_exist_ok=True)
            Exporter(trainer).save_model(folder, "bfloat16")
            if args.rope_scaling:  # The job must scale it by itself, as it does a published model.
                shutil.copy(Path(args.model, "config.json"), folder)
            return
        trainer.clip_gradient()
        trainer.update()
    raise AssertionError(f"the model has not learned its replies: {report}")
