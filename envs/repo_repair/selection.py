"""Which bugs become tasks: the same ones, in the same order, however many cores validate them."""

import hashlib
import itertools
import logging
import os
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

from repo_repair.bugs import Bug, possible_bugs
from repo_repair.project import Project

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.15
PROGRESS_INTERVAL_S = 30

Split = Literal["train", "eval", "all"]


class Breakage(NamedTuple):
    project: Project
    bug: Bug
    failing: list[str]


def candidates(project: Project, split: Split, seed: int) -> list[Bug]:
    by_file = {path: possible_bugs(path, project.files[path]) for path in project.code}
    held_out = _held_out({path: len(bugs) for path, bugs in by_file.items() if bugs})
    files = [path for path in by_file if split == "all" or (path in held_out) == (split == "eval")]
    bugs = [bug for path in files for bug in by_file[path]]
    random.Random(f"{project.name}-{seed}").shuffle(bugs)
    return bugs


def _held_out(counts: dict[str, int]) -> set[str]:
    """Whole files, and the same for every seed. The smallest, if none fits the share."""
    room = HELD_OUT_SHARE * sum(counts.values())
    chosen = set()
    for path in sorted(counts, key=lambda path: hashlib.sha256(path.encode()).digest()):
        if counts[path] <= room:
            chosen.add(path)
            room -= counts[path]
    return chosen or set(sorted(counts, key=counts.__getitem__)[: len(counts) > 1])


def breakages(projects: Sequence[Project], split: Split, seed: int) -> Iterator[Breakage]:
    """The projects take turns. Validation runs only a little ahead of the reader."""
    lists = [[(project, bug) for bug in candidates(project, split, seed)] for project in projects]
    turns = (each for row in itertools.zip_longest(*lists) for each in row if each)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    reported_at = time.monotonic()
    found = 0
    pool = ThreadPoolExecutor(cores)
    try:
        started = ((project, bug, pool.submit(project.broken_by, bug)) for project, bug in turns)
        ahead = deque(itertools.islice(started, 2 * cores))
        while ahead:
            project, bug, verdict = ahead.popleft()
            ahead.extend(itertools.islice(started, 1))
            if failing := verdict.result():
                found += 1
                yield Breakage(project, bug, failing)
            if not ahead or time.monotonic() - reported_at < PROGRESS_INTERVAL_S or ahead[-1][2].done():
                continue
            reported_at = time.monotonic()
            log.warning("repo-repair is validating bugs, which happens once: %d %s tasks so far", found, split)
    finally:
        # The garbage collector closes a reader that stopped early, in any thread. Joining there can deadlock.
        pool.shutdown(wait=False, cancel_futures=True)
    if not found:
        raise ValueError(f"none of the {sum(map(len, lists))} bugs that could be planted for {split!r} breaks a test")
