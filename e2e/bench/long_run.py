"""What a step costs late in a long run with `keep_token_steps` and evals, against early in the same run."""

import tempfile
import time
from pathlib import Path

import harness
from e2e.bench.common import apart
from tests.helpers.support import ANY_GAP, make_tiny_model, sample


def side(steps, window):
    """The model is tiny and nothing is sampled, so that the job's own work shows. It counts CPU time."""
    clock = {}

    def rollouts(args, request):
        clock.setdefault(request.step, time.process_time())
        return [[sample(seed % 2, seed) for seed in range(request.n)]]

    with tempfile.TemporaryDirectory() as folder:
        harness.train(
            model=make_tiny_model(Path(folder, "model")),
            output_dir=Path(folder, "run"),
            rollout_function_path=rollouts,
            steps=steps,
            rollout_batch_size=1,
            n_samples_per_prompt=2,
            keep_token_steps=2,
            checkpoint_interval=window,
            eval={"n_tasks": 1, "interval": 10},
            trainer=ANY_GAP,
        )
    return {f"ms_at_{step}": 1000 * (clock[step] - clock[step - window]) / window for step in (steps // 10, steps)}


def compare(tiny):
    ours = apart(side, *((20, 1) if tiny else (5000, 200)))
    early, late = ours.values()
    return {"ours": ours} | ({} if tiny else {"ratio": late / early})
