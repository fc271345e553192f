"""Reading a stored run, as users do."""

import os
from collections.abc import Iterator
from pathlib import Path

from harness.state import RolloutState
from harness.store import layout


def read_rollouts(run_folder: str | os.PathLike[str]) -> Iterator[RolloutState]:
    """Every stored rollout, a step at a time. Steps beyond `keep_token_steps` lack branches and messages."""
    from harness.store import journal, parquet  # Here, so that `import harness` does not wait for pyarrow.

    parts = layout.parts(Path(run_folder))  # Before the first `next`, so that a wrong folder is refused at once.
    if not parts:  # It may be an eval that was cut short.
        return iter(journal.read_unfinished(Path(run_folder)))
    return (sample for part in parts for sample in parquet.read(part, needs_tokens=False))
