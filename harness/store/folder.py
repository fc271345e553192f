"""The run folder, as the one run that holds its lock writes it."""

import asyncio
import bisect
import fcntl
import json
import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Container
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import tenacity
import tomli_w

from harness.config.load import merge
from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.files import load_tokenizer
from harness.runtime.redaction import redact
from harness.state import Metrics, Mode, RolloutState
from harness.store import layout, parquet
from harness.store.files import PARTIAL, append_line, atomically, commit, remove, write_text
from harness.store.metric_lines import MetricLines
from harness.store.replaced import set_aside

log = logging.getLogger(__name__)

_PACKAGES = ("agent-rl-harness", "verifiers", "renderers", "torch", "transformers")
_OURS = ("config.toml", "metrics.jsonl", "rollouts", "checkpoints", "weights", "tokenizer.json")
_WRITTEN_IN = ("", "checkpoints/", "configs/", "replaced/*/", "rollouts/**/")
"""Any other folder within a run's may be that of an eval or a fork, which is writing now."""
FORKED_FROM = "resume_from"
"""A key of `run.json`, for that setting as it was given."""
HAS_SAVED = "has_saved"
"""A key of `run.json`: the run has written a checkpoint, so having none means that they were taken away."""


def dated_folder(parent: Path) -> Path:
    return parent / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def holds_a_run(path: Path) -> bool:
    """A start that failed before it recorded anything leaves none."""
    if not layout.is_a_run(path):
        return False
    return bool(layout.parts(path) or layout.journals(path) or layout.checkpoints(path) or layout.read_metrics(path))


def choose_folder(args: Config) -> Path:
    """Refuses a folder that this run could not use, and makes nothing."""
    if args.output_dir is None:
        return dated_folder(Path("runs"))
    path = args.output_dir
    if path.exists() and not path.is_dir():
        raise UsageError(f"output_dir: {path} is not a folder")
    if not layout.is_a_run(path):
        if taken := next((name for name in _OURS if (path / name).exists()), None):
            raise UsageError(f"{path} is no run folder, and a run would overwrite its {taken}")
    # A fork that failed to start holds its checkpoint and nothing else, and is started again by the same command.
    elif holds_a_run(path) and not args.resume and (layout.parts(path) or not args.resume_from):
        raise UsageError(f"{path} holds a run already: add --resume to go on with it, or choose another output_dir")
    return path


def as_stored(args: Config) -> dict[str, Any]:
    """The config as `config.toml` and the trackers get it."""
    return redact(args.model_dump(mode="json", exclude={"resume", "resume_from"}))


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """Takes a run's `config.toml`. Keys that came after the release which wrote it had their defaults then."""
    return merge(as_stored(Config()), redact(stored))


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(BlockingIOError),
    stop=tenacity.stop_after_delay(0.5),
    wait=tenacity.wait_fixed(0.02),
    reraise=True,
)
def _lock(file: IO[str]) -> None:
    """A viewer holds the lock for an instant, to see whether the run is alive. The kernel frees it when we die."""
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class RunFolder:
    """This writes a run's rollouts, metrics and checkpoints."""

    def __init__(self, args: Config, path: Path) -> None:
        self._args = args
        self.path = path
        self._lines = MetricLines()
        self._description: dict[str, Any] = {}
        self._with_tokens: deque[layout.Part] = deque()
        """The parts that `keep_token_steps` has yet to prune, oldest first."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("w")
            _lock(self._lock)
        except BlockingIOError:
            self._lock.close()
            raise UsageError(f"another run is using {path}") from None
        except OSError as error:
            raise UsageError(f"output_dir: cannot write to {path}: {error.strerror}") from None

    def last_checkpoint(self) -> layout.Checkpoint | None:
        return max(layout.checkpoints(self.path), default=None)

    def begin(self, step: int, model_fingerprint: str | None = None, command: str = "train", **notes: object) -> None:
        """Describes the run, and sets aside what an earlier attempt did after `step`. `notes` go into `run.json`."""
        for partial in [path for folder in _WRITTEN_IN for path in self.path.glob(f"{folder}{PARTIAL}*")]:
            remove(partial)
        config = tomli_w.dumps(as_stored(self._args))
        earlier = layout.read_description(self.path) if layout.is_a_run(self.path) else {}
        lines = layout.read_metrics(self.path)
        kept = [line for line in lines if line["step"] <= step] if step else []
        if earlier:
            aside = dated_folder(self.path / "replaced")
            if set_aside(self.path, step, [line for line in lines if not step or line["step"] > step], aside):
                log.info("what the run had %s is set aside in %s", f"after step {step}" if step else "so far", aside)
            self._keep_config(step, config)
        self._description = {key: earlier[key] for key in ("parent", FORKED_FROM) if earlier.get(key)}
        self._describe(
            format_version=layout.FORMAT_VERSION,
            packages={name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)},
            model_fingerprint=model_fingerprint,
            command=command,
            **{HAS_SAVED: bool(layout.checkpoints(self.path))} | notes,
        )
        write_text(self.path / "config.toml", config)
        if not self._args.client.base_url:
            write_text(self.path / "tokenizer.json", load_tokenizer(self._args.model).backend_tokenizer.to_str())
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        for line in kept:
            self._lines.note_causes(line)
        self._with_tokens = deque(part for part in layout.parts(self.path) if part.tokens.exists())

    def _keep_config(self, step: int, new_config: str) -> None:
        """Keeps the config that the steps up to `step` were trained with, by which they can be rebuilt."""
        later = [path for until, path in layout.earlier_configs(self.path).items() if until > step]
        if any(part.mode == "train" for part in layout.parts(self.path)):
            in_force = layout.config_file(self.path, step).read_text(encoding="utf-8")
            if in_force != new_config:
                (self.path / "configs").mkdir(exist_ok=True)
                write_text(self.path / "configs" / f"until-step-{step}.toml", in_force)
        for path in later:  # They were set aside with their steps.
            remove(path)

    def _describe(self, **changes: object) -> None:
        self._description |= changes
        write_text(self.path / "run.json", json.dumps(self._description, indent=2))

    def remove_rollouts(self, step: int, mode: str) -> None:
        for path in layout.Part(self.path, step, mode).files:
            remove(path)

    def metrics_of(self, step: int) -> Metrics:
        return next((line for line in layout.read_metrics(self.path) if line["step"] == step), {})

    def write_metrics(self, step: int, metrics: Metrics) -> Metrics:
        """Appends a step's line, and returns it."""
        line = self._lines.make(step, metrics)
        append_line(self.path / "metrics.jsonl", json.dumps(line).encode())
        return line

    def add_eval_metrics(self, step: int, metrics: Metrics) -> Metrics:
        """Adds an eval's figures to its step's line, in the place of any earlier eval's, and returns them."""
        added = self._lines.make(step, metrics)
        path = self.path / "metrics.jsonl"
        stored = path.read_bytes()
        start = len(stored)
        lines: dict[int, Metrics] = {}
        while start and min(lines, default=math.inf) > step:  # Only the last few are parsed, however long the run is.
            end, start = start, stored.rfind(b"\n", 0, start - 1) + 1
            line = json.loads(stored[start:end])
            lines[line["step"]] = line
        lines[step] = {name: value for name, value in lines.get(step, {}).items() if not name.startswith("eval/")}
        lines[step] |= added
        with atomically(path) as partial, partial.open("wb") as file:
            file.write(memoryview(stored)[:start])
            file.writelines(json.dumps(lines[each]).encode() + b"\n" for each in sorted(lines))
        return added

    def awaiting_eval(self) -> list[layout.Checkpoint]:
        """Lists the checkpoints whose eval was begun and never logged."""
        evaluated = {line["step"] for line in layout.read_metrics(self.path) if "time/eval" in line}
        others = (each for each in layout.checkpoints(self.path) if each.step not in evaluated)
        return [each for each in others if each.is_resumable and layout.EVAL_KEY in each.position()]

    async def write_rollouts(self, step: int, mode: Mode, samples: list[RolloutState]) -> None:
        keep = self._args.keep_token_steps
        part = layout.Part(self.path, step, mode)
        await asyncio.to_thread(parquet.write, part, samples, with_tokens=keep != 0)
        if keep:
            bisect.insort(self._with_tokens, part, key=lambda each: each.step)  # An eval may end after later steps.
            old: list[Path] = []
            while self._with_tokens[0].step <= self._with_tokens[-1].step - keep:
                old += self._with_tokens.popleft().files[1:]
            await asyncio.to_thread(lambda: list(map(remove, old)))

    def write_position(self, step: int, position: dict[str, Any]) -> None:
        """A step is rebuilt from its tokens, so its position is kept for as long as they are."""
        if self._args.keep_token_steps != 0:
            path = layout.Part(self.path, step, "train").position
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(position))

    async def write_checkpoint(
        self, step: int, position: dict[str, Any], save: Callable[[Path], Awaitable[None]]
    ) -> Path:
        """Returns its folder. `save` writes the learner into the folder that it is given."""
        path = (self.path / "checkpoints" / f"step-{step}").absolute()
        partial = path.with_name(PARTIAL + path.name)
        try:
            partial.mkdir(parents=True)
            await save(partial)
            (partial / layout.POSITION_FILE).write_text(json.dumps(position | {"step": step}))
            await asyncio.to_thread(commit, partial, path)
            if not self._description[HAS_SAVED]:
                self._describe(**{HAS_SAVED: True})
        finally:
            await asyncio.to_thread(remove, partial)
        return path

    def take_back_checkpoint(self, path: Path) -> None:
        """Removes the only one, which is another run's too."""
        self._describe(**{HAS_SAVED: False})
        remove(path)

    async def remove_old_checkpoints(self, but: Container[int]) -> None:
        for old in layout.checkpoints(self.path)[: -self._args.keep_checkpoints]:
            if old.step not in but:
                await asyncio.to_thread(remove, old.path)

    def close(self) -> None:
        self._lock.close()
