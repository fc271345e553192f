"""Sets aside what a resume replaces, as a run folder of its own under `replaced/`."""

import json
import shutil
from pathlib import Path

from harness.state import Metrics
from harness.store import layout
from harness.store.files import write_text


def set_aside(run: Path, step: int, lines: list[Metrics], aside: Path) -> bool:
    """Moves the rollouts after `step` to `aside`, with these `lines` of metrics. Returns False if there is nothing.

    With a `step` of 0, the eval before training goes too. The folder that it makes is a fork of `run`.
    """
    parts = [part for part in layout.parts(run) if part.step > step or not step]
    configs = [path for until, path in layout.earlier_configs(run).items() if until > step]
    if not (parts or lines or configs):
        return False
    aside.mkdir(parents=True)
    for path in (run / "config.toml", run / "tokenizer.json", *configs):
        if path.exists():
            shutil.copyfile(path, _place(path, run, aside))
    parent = {"parent": {"run": "../..", "step": step, "figures": layout.figures_of(run, step)} if step else None}
    write_text(aside / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    write_text(aside / "run.json", json.dumps(layout.read_description(run) | parent, indent=2))
    for part in parts:
        for path in filter(Path.exists, part.files):
            path.rename(_place(path, run, aside))
    return True


def _place(path: Path, run: Path, aside: Path) -> Path:
    place = aside / path.relative_to(run)
    place.parent.mkdir(parents=True, exist_ok=True)
    return place
