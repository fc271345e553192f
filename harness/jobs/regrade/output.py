"""Writes a regrade's folder. `run.json` comes last, so that nothing takes an unfinished one for a run."""

import json
import math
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
from harness.store.files import atomically, remove
from harness.store.folder import as_stored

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
        "regraded": {"run": os.path.relpath(run.resolve(), folder.resolve()), "kept": kept},
    }
    if (run / "tokenizer.json").exists():
        with atomically(folder / "tokenizer.json") as path:
            shutil.copyfile(run / "tokenizer.json", path)
    files = {
        "config.toml": tomli_w.dumps(as_stored(args.model_copy(update={"output_dir": folder}))),
        "metrics.jsonl": "".join(json.dumps(line) + "\n" for line in _lines(metrics)),
        "run.json": json.dumps(description, indent=2),
    }
    for name, text in files.items():
        with atomically(folder / name) as path:
            path.write_text(text, encoding="utf-8")


def _lines(metrics: dict[int, Metrics]) -> Iterator[Metrics]:
    """As in any run, a cause that has stopped gets a 0."""
    causes: dict[str, str] = {}
    for step, figures in sorted(metrics.items()):
        causes |= {name: name.partition("/cause/")[0] for name in figures if "/cause/" in name}
        stopped = {name: 0 for name, scope in causes.items() if f"{scope}/failed_rate" in figures}
        yield {"step": step} | stopped | {name: value for name, value in figures.items() if math.isfinite(value)}
