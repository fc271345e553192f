"""The run folder, as the one run that holds its lock writes it."""

import asyncio
import fcntl
import json
import math
import time
import uuid
from collections.abc import Awaitable, Callable, Container
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w

from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.files import load_tokenizer
from harness.runtime.redaction import redact
from harness.state import Metrics, Mode, RolloutState
from harness.store import layout, parquet
from harness.store.files import PARTIAL, append_line, atomically, commit, remove

_PACKAGES = ("agent-rl-harness", "verifiers", "renderers", "torch", "transformers")
_OURS = ("config.toml", "metrics.jsonl", "rollouts", "checkpoints", "weights", "tokenizer.json")


def dated_folder(parent: Path) -> Path:
    return parent / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def holds_a_run(path: Path) -> bool:
    """A start that failed before it recorded anything leaves none."""
    if not (path / "run.json").exists():
        return False
    return bool(layout.parts(path) or layout.read_metrics(path) or layout.checkpoints(path))


def choose_folder(args: Config) -> Path:
    """Refuses a folder that this run could not use, and makes nothing."""
    if args.output_dir is None:
        return dated_folder(Path("runs"))
    path = args.output_dir
    if path.exists() and not path.is_dir():
        raise UsageError(f"output_dir: {path} is not a folder")
    if not (path / "run.json").exists():
        if taken := next((name for name in _OURS if (path / name).exists()), None):
            raise UsageError(f"{path} is no run folder, and a run would overwrite its {taken}")
    elif holds_a_run(path) and not args.resume:
        raise UsageError(f"{path} holds a run already: add --resume to go on with it, or choose another output_dir")
    return path


def as_stored(args: Config) -> dict[str, Any]:
    """The config as `config.toml` and the trackers get it."""
    return redact(args.model_dump(mode="json", exclude={"resume"}))


class RunFolder:
    """This writes a run's rollouts, metrics and checkpoints."""

    def __init__(self, args: Config, path: Path) -> None:
        self._args = args
        self.path = path
        self._causes: dict[str, str] = {}  # rollout/cause/grader -> rollout
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The kernel frees it when we die.
        except BlockingIOError:
            self._lock.close()
            raise UsageError(f"another run is using {path}") from None
        except OSError as error:
            raise UsageError(f"output_dir: cannot write to {path}: {error.strerror}") from None

    def last_checkpoint(self) -> layout.Checkpoint | None:
        return max(layout.checkpoints(self.path), default=None)

    def begin(self, step: int, model_fingerprint: str | None = None, command: str = "train") -> None:
        """Describe the run, and forget what an earlier attempt did after `step`."""
        description = {
            "format_version": layout.FORMAT_VERSION,
            "packages": {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)},
            "model_fingerprint": model_fingerprint,
            "command": command,
        }
        self._write("run.json", json.dumps(description, indent=2))
        self._write("config.toml", tomli_w.dumps(as_stored(self._args)))
        if not self._args.client.base_url:
            self._write("tokenizer.json", load_tokenizer(self._args.model).backend_tokenizer.to_str())
        for partial in list(self.path.glob(f"**/{PARTIAL}*")):
            remove(partial)
        for part in layout.parts(self.path):
            if part.step > step:
                self.remove_rollouts(part.step, part.mode)
        kept = [line for line in layout.read_metrics(self.path) if line["step"] <= step]
        self._rewrite_metrics(kept)
        for line in kept:
            self._note_causes(line)

    def remove_rollouts(self, step: int, mode: str) -> None:
        part = layout.Part(self.path, step, mode)
        for path in (part.summary, part.tokens, part.images):
            remove(path)

    def _note_causes(self, line: Metrics) -> None:
        self._causes |= {name: name.partition("/cause/")[0] for name in line if "/cause/" in name}

    def _write(self, name: str, text: str) -> None:
        with atomically(self.path / name) as path:
            path.write_text(text, encoding="utf-8")

    def _rewrite_metrics(self, lines: list[Metrics]) -> None:
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))

    def metrics_of(self, step: int) -> Metrics:
        return next((line for line in layout.read_metrics(self.path) if line["step"] == step), {})

    def write_metrics(self, step: int, metrics: Metrics) -> Metrics:
        """Appends a step's line, and returns it."""
        line = self._line(step, metrics)
        append_line(self.path / "metrics.jsonl", json.dumps(line).encode())
        return line

    def add_eval_metrics(self, step: int, metrics: Metrics) -> Metrics:
        """Adds an eval's figures to its step's line, in the place of any earlier eval's, and returns them."""
        added = self._line(step, metrics)
        lines = {line["step"]: line for line in layout.read_metrics(self.path)}
        kept = {name: value for name, value in lines.get(step, {}).items() if not name.startswith("eval/")}
        lines[step] = kept | added
        self._rewrite_metrics([lines[each] for each in sorted(lines)])
        return added

    def _line(self, step: int, metrics: Metrics) -> Metrics:
        """It leaves out what JSON cannot hold."""
        line: Metrics = {"step": step} | {name: value for name, value in metrics.items() if math.isfinite(value)}
        # A cause that has stopped gets a 0, or its curve would run on at its last count.
        self._note_causes(line)
        stopped = (name for name, scope in self._causes.items() if name not in line and f"{scope}/failed_rate" in line)
        return line | dict.fromkeys(stopped, 0)

    def awaiting_eval(self) -> list[layout.Checkpoint]:
        """Lists the checkpoints whose eval was begun and never logged."""
        evaluated = {line["step"] for line in layout.read_metrics(self.path) if "time/eval" in line}
        others = (each for each in layout.checkpoints(self.path) if each.step not in evaluated)
        whole = (each for each in others if (each.path / layout.POSITION_FILE).exists())  # A user may trim an old one.
        return [each for each in whole if layout.EVAL_KEY in each.position()]

    async def write_rollouts(self, step: int, mode: Mode, samples: list[RolloutState]) -> None:
        keep = self._args.keep_token_steps

        def write() -> None:
            parquet.write(layout.Part(self.path, step, mode), samples, with_tokens=keep != 0)
            if keep:
                for part in layout.parts(self.path):
                    if part.step <= step - keep:
                        remove(part.tokens)
                        remove(part.images)

        await asyncio.to_thread(write)

    async def write_checkpoint(
        self, step: int, position: dict[str, Any], save: Callable[[Path], Awaitable[None]]
    ) -> None:
        """`save` writes the learner into the folder that it is given."""
        path = (self.path / "checkpoints" / f"step-{step}").absolute()
        partial = path.with_name(PARTIAL + path.name)
        try:
            partial.mkdir(parents=True)
            await save(partial)
            (partial / layout.POSITION_FILE).write_text(json.dumps(position))
            await asyncio.to_thread(commit, partial, path)
        finally:
            await asyncio.to_thread(remove, partial)

    async def remove_old_checkpoints(self, but: Container[int]) -> None:
        for old in layout.checkpoints(self.path)[: -self._args.keep_checkpoints]:
            if old.step not in but:
                await asyncio.to_thread(remove, old.path)

    def close(self) -> None:
        self._lock.close()
