"""Writes a regrade's folder. `run.json` comes last, so that nothing takes an unfinished one for a run."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import tomli_w

from harness.config.schema import Config
from harness.errors import UsageError
from harness.state import Metrics
from harness.store import layout
from harness.store.files import atomically, remove, write_text
from harness.store.folder import as_stored
from harness.store.metric_lines import MetricLines

_WRITTEN = ("run.json", "rollouts", "config.toml", "metrics.jsonl", "tokenizer.json")


@contextmanager
def new_folder(folder: Path, run: Path) -> Iterator[None]:
    """If the block does not end well, it leaves nothing behind."""
    if folder.resolve().is_relative_to(run.resolve()):
        raise UsageError(f"{folder} is inside {run}, which a regrade leaves untouched: choose another --output-dir")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty: choose another --output-dir")
        (folder / "rollouts").mkdir()  # Of two regrades into one folder, only one gets past this.
    except OSError as error:
        raise UsageError(f"output_dir: cannot write to {folder}: {error.strerror}") from None
    try:
        yield
    except BaseException:
        for name in _WRITTEN:
            remove(folder / name)
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise


def finish_folder(folder: Path, run: Path, args: Config, metrics: dict[int, Metrics], kept: list[str]) -> None:
    description = layout.read_description(run)
    description.pop("parent", None)  # Its steps have the old rewards.
    packages = description.get("packages", ())
    description |= {
        "format_version": layout.FORMAT_VERSION,
        "packages": {name: found.version for name in packages for found in metadata.distributions(name=name)},
        "command": "regrade",
        "regraded": {
            "run": os.path.relpath(run.resolve(), folder.resolve()),
            "kept": kept,
            "is_eval": layout.is_an_eval(run),
        },
    }
    if (run / "tokenizer.json").exists():
        with atomically(folder / "tokenizer.json") as path:
            shutil.copyfile(run / "tokenizer.json", path)
    maker = MetricLines()
    lines = (maker.make(step, figures) for step, figures in sorted(metrics.items()))
    write_text(folder / "config.toml", tomli_w.dumps(as_stored(args.model_copy(update={"output_dir": folder}))))
    write_text(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    write_text(folder / "run.json", json.dumps(description, indent=2))
