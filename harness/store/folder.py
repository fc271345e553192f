"""The run folder, as the one run that holds its lock writes it."""

import asyncio
import fcntl
import json
import logging
import math
import re
import time
import uuid
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w

from harness.config.rules import without_secrets
from harness.config.schema import Config
from harness.engines.protocol import Weights
from harness.errors import UsageError
from harness.models.files import load_tokenizer
from harness.state import RolloutState
from harness.store import layout, parquet
from harness.store.files import PARTIAL, append_line, atomically, commit, remove

log = logging.getLogger(__name__)

_PACKAGES = ("agent-rl-harness", "verifiers", "renderers", "torch", "transformers")
_OURS = ("config.toml", "metrics.jsonl", "rollouts", "checkpoints", "weights", "tokenizer.json")


def dated_folder(parent: Path) -> Path:
    return parent / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def holds_a_run(path: Path) -> bool:
    """A start that failed before it recorded anything leaves none."""
    return (path / "run.json").exists() and bool(layout.parts(path) or layout.read_metrics(path) or _checkpoints(path))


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


def _checkpoints(run: Path) -> dict[int, Path]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in run.glob("checkpoints/*"))
    return {int(m[1]): run / "checkpoints" / m[0] for m in names if m}


class RunFolder:
    def __init__(self, args: Config, path: Path) -> None:
        self._args, self.path = args, path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The kernel frees it when we die.
        except BlockingIOError:
            self._lock.close()
            raise UsageError(f"another run is using {path}") from None
        except OSError as error:
            raise UsageError(f"output_dir: cannot write to {path}: {error.strerror}") from None

    def last_checkpoint(self) -> tuple[int, Path | None]:
        return max(_checkpoints(self.path).items(), default=(0, None))

    def begin(self, step: int) -> None:
        """Describe the run, and forget what an earlier attempt did after `step`."""
        config = without_secrets(self._args.model_dump(mode="json", exclude={"resume"}))
        if step:
            before = layout.read_config(self.path)
            if changed := [
                key for key in config if key not in ("steps", "output_dir") and config[key] != before.get(key)
            ]:
                log.warning("resuming with other settings for: %s", ", ".join(changed))
        packages = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
        self._write("run.json", json.dumps({"format_version": layout.FORMAT_VERSION, "packages": packages}, indent=2))
        self._write("config.toml", tomli_w.dumps(config))
        if not self._args.client.base_url:
            self._write("tokenizer.json", load_tokenizer(self._args.model).backend_tokenizer.to_str())
        for partial in list(self.path.glob(f"**/{PARTIAL}*")):
            remove(partial)
        for part in layout.parts(self.path):
            if part.step > step:
                remove(part.summary)
                remove(part.tokens)
        self._rewrite_metrics([line for line in layout.read_metrics(self.path) if line["step"] <= step])

    def _write(self, name: str, text: str) -> None:
        with atomically(self.path / name) as path:
            path.write_text(text, encoding="utf-8")

    def _rewrite_metrics(self, lines: list[dict[str, Any]]) -> None:
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))

    def metrics_of(self, step: int) -> dict[str, Any]:
        return next((line for line in layout.read_metrics(self.path) if line["step"] == step), {})

    def write_metrics(self, step: int, metrics: dict[str, Any], *, replace: bool = False) -> dict[str, Any]:
        """Returns the line, which leaves out what JSON cannot hold."""
        line = {"step": step} | {name: value for name, value in metrics.items() if math.isfinite(value)}
        if replace:
            self._rewrite_metrics([*(old for old in layout.read_metrics(self.path) if old["step"] < step), line])
        else:
            append_line(self.path / "metrics.jsonl", json.dumps(line).encode())
        return line

    async def write_rollouts(self, step: int, mode: str, samples: list[RolloutState]) -> None:
        keep = self._args.keep_token_steps

        def write() -> None:
            parquet.write(layout.Part(self.path, step, mode), samples, with_tokens=keep != 0)
            for part in layout.parts(self.path) if keep else ():
                if keep and part.step <= step - keep:
                    remove(part.tokens)

        await asyncio.to_thread(write)

    async def write_checkpoint(self, step: int, trainer: Weights, state: dict[str, Any]) -> None:
        path = (self.path / "checkpoints" / f"step-{step}").absolute()
        partial = path.with_name(PARTIAL + path.name)
        try:
            partial.mkdir(parents=True)
            await trainer.call("save", partial)
            (partial / "run_state.json").write_text(json.dumps(state))
            await asyncio.to_thread(commit, partial, path)
        finally:
            await asyncio.to_thread(remove, partial)
        for _, old in sorted(_checkpoints(self.path).items())[: -self._args.keep_checkpoints]:
            await asyncio.to_thread(remove, old)

    def close(self) -> None:
        self._lock.close()
