"""`harness check --solutions` audits tasks: each must score 0 for doing nothing, and 1 with any solution it has."""

import asyncio
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import verifiers.v1 as vf

from harness.adapter.exclusions import update_exclusions
from harness.adapter.solutions import SolutionRunner, has_solution
from harness.config.schema import Config, EnvConfig
from harness.errors import TaskRefused
from harness.rollout.scoring import GRADER_LACKS, UNGRADABLE
from harness.rollout.tasks import Draw
from harness.runtime.aio import in_thread
from harness.runtime.digests import folder_digest
from harness.runtime.redaction import scrub
from harness.state import RolloutState
from harness.state.rewards import passes

log = logging.getLogger(__name__)

PLAYS = 3
"""Each of the two is played this often, to find a grader that gives two answers."""
PROGRESS_INTERVAL_S = 10
MAX_ERROR_CHARACTERS = 600


def exclude_file_of(env: EnvConfig) -> Path:
    return (env.exclude_file or Path(re.sub(r"[^\w.-]", "_", env.name) + ".exclude.txt")).expanduser()


class Journal:
    """The journal keeps each verdict as it comes, for an audit that is interrupted."""

    def __init__(self, exclude_file: Path) -> None:
        self.path = exclude_file.with_name(f"{exclude_file.name}.progress")
        self.verdicts: dict[str, str | None] = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # The interruption has cut it.
                self.verdicts.update([json.loads(line)])

    def add(self, digest: str, finding: str | None) -> None:
        self.verdicts[digest] = finding
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps([digest, finding])}")


@dataclass
class Audit:
    """An audit plays tasks with no model, and writes what it finds to each environment's exclude file."""

    args: Config
    limit: int | None
    """It tries at most this many tasks of each environment."""
    tried: int = 0
    solved: int = 0
    """This many of them have a solution."""
    findings: list[str] = field(default_factory=list)
    files: dict[Path, dict[str, str | None]] = field(default_factory=dict)
    """Each exclude file has the findings by task key."""

    async def run(self, parts: Sequence[tuple[Sequence[EnvConfig], Sequence[Draw]]]) -> None:
        for envs, draws in parts:
            for name, own in groupby((draw for draw in draws if draw.env), lambda draw: draw.env):
                tasks = {draw.key: draw.task for draw in own}
                env = next(env for env in envs if env.name == name)
                await self._audit(env, list(tasks.values())[: self.limit])
        for path, findings in self.files.items():
            if path.exists() or any(findings.values()):
                update_exclusions(path, findings)
            Journal(path).path.unlink(missing_ok=True)

    async def _audit(self, env: EnvConfig, tasks: list[vf.Task]) -> None:
        journal = Journal(exclude_file_of(env))
        settings = env.model_dump_json(exclude={"select"}, warnings=False, fallback=repr)
        findings: dict[str, str | None] = dict.fromkeys(task.key for task in tasks)
        waiting = iter(tasks)
        done = 0
        shown_at = time.monotonic()

        async def work(solutions: SolutionRunner) -> None:
            nonlocal done, shown_at
            for task in waiting:
                digest = await in_thread(_digest, task, f"{settings} {self.args.rollout_timeout_s}")
                if digest not in journal.verdicts:
                    finding = await _examine(solutions, task, has_boxes=env.loop == "sandbox")
                    journal.add(digest, finding and scrub(f"{task.data.name or task.key}: {finding}"))
                findings[task.key] = journal.verdicts[digest]
                done += 1
                if time.monotonic() - shown_at > PROGRESS_INTERVAL_S:
                    shown_at = time.monotonic()
                    log.info("%s: %d of %d tasks audited", env.name, done, len(tasks))

        if journal.verdicts:
            log.info("%s: going on from %s", env.name, journal.path)
        async with AsyncExitStack() as stack:
            solutions = SolutionRunner(self.args, env)
            stack.push_async_callback(solutions.aclose)
            async with asyncio.TaskGroup() as group:
                for _ in range(os.cpu_count() or 1):
                    group.create_task(work(solutions))  # Graders compute, and have deadlines.
        self.tried += len(tasks)
        self.solved += sum(map(has_solution, tasks))
        self.findings += [f"{env.name} {finding}" for finding in findings.values() if finding]
        in_file = self.files.setdefault(exclude_file_of(env), {})
        in_file |= {key: finding or in_file.get(key) for key, finding in findings.items()}


def _digest(task: vf.Task, settings: str) -> str:
    """A verdict holds for as long as this stays."""
    files = None
    if folder := getattr(task.data, "task_dir", None):
        with suppress(OSError):  # Its play will say what cannot be read.
            files = folder_digest(Path(folder))
    return hashlib.sha256(ascii([settings, task.hash, files]).encode()).hexdigest()


async def _examine(solutions: SolutionRunner, task: vf.Task, *, has_boxes: bool) -> str | None:
    """Returns what is wrong with the task, if anything."""
    try:
        solutions.check_task(task)
    except TaskRefused as refusal:
        return f"is refused: {refusal.args[0]}"
    empty = await _plays(solutions.with_nothing, task)
    if empty[0].cause == "image":
        return _error_of(empty[0])
    solved = await _plays(solutions.with_solution, task) if has_solution(task) else []
    for plays, given in ((empty, "doing nothing"), (solved, "its solution")):
        if len({_score(play) for play in plays}) > 1:
            return f"gives two answers for {given}: {_outcome(plays[0])}, then {_outcome(plays[-1])}"
    if solved:
        # A solution that passes shows that whatever the grader lacked is the agent's to install.
        is_sound = _score(empty[0]) == 0 and passes(solved[:1], 1) and (solved[0].reward or 0) <= 1
        return None if is_sound else f"with its solution {_outcome(solved[0])}, with none {_outcome(empty[0])}"
    if (empty[0].reward or 0) > 0:
        return f"pays {empty[0].reward:g} for doing nothing"
    # Outside a box, a reward may well need a reply to read.
    is_broken = empty[0].cause == GRADER_LACKS or (has_boxes and _score(empty[0]) is None)
    return f"with no solution {_outcome(empty[0])}" if is_broken else None


async def _plays(play: Callable[[vf.Task], Awaitable[RolloutState]], task: vf.Task) -> list[RolloutState]:
    """It stops at the first that differs."""
    plays = [await play(task)]
    while len(plays) < PLAYS and _score(plays[-1]) == _score(plays[0]) and plays[0].cause != "image":
        plays.append(await play(task))
    return plays


def _score(sample: RolloutState) -> float | None:
    """Beside a rollout that is graded, these two causes would be scored as the model's doing."""
    return 0 if sample.cause in (UNGRADABLE, GRADER_LACKS) else sample.reward


def _outcome(sample: RolloutState) -> str:
    return f"fails ({sample.cause}: {_error_of(sample)})" if sample.reward is None else f"{sample.reward:g}"


def _error_of(sample: RolloutState) -> str:
    text = " ".join((sample.error or "").split())
    half = MAX_ERROR_CHARACTERS // 2
    return text if len(text) <= MAX_ERROR_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
