"""What the server of `tests/forking.py` imports. Not Ray, which reads its variables when it is imported."""

import gc
import importlib

gc.disable()
for name in (
    "harness.jobs.train",
    "harness.train.rank",
    "harness.store.parquet",
    "harness.testing.server",
    "loops",
    "peft",
    "pytest",
    "transformers.models.qwen3.modeling_qwen3",
):
    importlib.import_module(name)
gc.freeze()
gc.enable()
