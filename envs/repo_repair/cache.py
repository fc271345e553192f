"""Where sources, test tools and verdicts are kept. Processes and nodes may share it."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agent-rl-harness", "repo-repair")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def once(name: str, make: Callable[[Path], object]) -> Path:
    """A file or folder, which one process makes at the path that it is given. It appears whole or not at all."""
    path = root() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial = Path(f"{path}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                make(partial)
                partial.rename(path)
            Path(lock.name).unlink(missing_ok=True)
    return path
