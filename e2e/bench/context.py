"""What a long row takes of a rank's memory at each degree of context parallelism, by the memory plan's trace."""

import tempfile
from pathlib import Path

from harness.hardware.devices import Hardware
from harness.trainer.memory_changes import changed
from harness.trainer.memory_trace import tracing
from tests.helpers.shapes import RECIPES, recipe_with_shapes, shape_of

DEGREES = (1, 2, 4, 8)


def gigabytes(args, degree):
    """Returns what the row's pass adds to a rank's state."""
    args = changed(args, {"trainer.context_parallel": degree})
    with tracing(args, Hardware("cuda", "bfloat16"), args.cluster.trainer_ranks) as tracer:
        return tracer.activations(args.engine.context_length, recompute=True) / 1e9


def of_recipe(path, tiny):
    with tempfile.TemporaryDirectory() as folder:
        args = recipe_with_shapes(path, Path(folder))
        if tiny:
            shape_of("Qwen/Qwen3-30B-A3B", args.model, num_hidden_layers=1)
        return {degree: gigabytes(args, degree) for degree in DEGREES[-1 if tiny else 0 :]}


def compare(tiny):
    """`ratio` is the worse recipe's pass on one rank, over that on eight. In proportion, it would be 8."""
    recipes = [path for path in RECIPES if path.stem.endswith("131k")]
    ours = {path.stem: of_recipe(path, tiny) for path in recipes[: 1 if tiny else None]}
    return {"ours": ours} | ({} if tiny else {"ratio": min(each[1] / each[8] for each in ours.values())})
