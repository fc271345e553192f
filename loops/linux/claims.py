"""Folders of a box or a pull, which a later process can tell were abandoned: their owner holds a lock on them."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "harness-box-"


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, how)
        yield
    finally:
        os.close(fd)


class Claim:
    def __init__(self, parent: Path) -> None:
        self.path = parent / f"{_PREFIX}{uuid.uuid4().hex}"
        with _locked(parent, fcntl.LOCK_SH):  # Or it could be taken for abandoned before it has its lock.
            self.path.mkdir(0o700)
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def release(self) -> None:
        os.close(self._lock)


def abandoned_in(parent: Path) -> list[Path]:
    found = []
    with _locked(parent, fcntl.LOCK_EX):
        for folder in parent.glob(f"{_PREFIX}*"):
            with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                found.append(folder)
    return found
