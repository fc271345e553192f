"""What the server of `tests/forking.py` imports. Not Ray, which reads its variables when it is imported."""

import importlib

from harness.collector import loading_for_good

MODULES = (
    "harness.jobs.train",
    "harness.train.rank",
    "harness.testing.server",
    "loops",
    "peft",
    "pytest",
    "transformers.models.qwen3.modeling_qwen3",
)

with loading_for_good():
    for name in MODULES:
        importlib.import_module(name)
