"""Made-up evals and forks, in run folders that the real store writes."""

import json
import os

from tests.helpers.stored_runs import MadeRun, rollout


def group(task, rewards, **fields):
    """A task's rollouts. A reward may be a whole sample."""
    fields = {"task": task, "prompt": f"Solve {task}", "task_data": {"prompt": f"Solve {task}"}} | fields
    samples = [rollout(float(r), f"I get {r}", **fields) if isinstance(r, int | float) else r for r in rewards]
    samples[0].task = task
    return samples


def made_eval(path, tasks, **settings):
    """`tasks` lists groups, or has each task's rewards by its key."""
    groups = [group(*each) for each in tasks.items()] if isinstance(tasks, dict) else tasks
    run = MadeRun(path, "eval", **{"n_samples_per_prompt": len(groups[0])} | settings)
    run.step(0, evaluated=groups)
    return run


def made_fork(path, parent, step, **settings):
    run = MadeRun(path, **settings)
    run._groups, run._samples = parent._groups, parent._samples
    description = json.loads((path / "run.json").read_text())
    description["parent"] = {"run": os.path.relpath(parent.path, path), "step": step}
    (path / "run.json").write_text(json.dumps(description))
    return run
