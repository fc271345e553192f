"""Writes that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial-"


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
        if not path.name.startswith(PARTIAL):
            path = path.rename(path.with_name(PARTIAL + path.name))
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def commit(partial: Path, path: Path) -> None:
    for written in (*partial.rglob("*"), partial):
        _sync(written)
    partial.replace(path)
    _sync(path.parent)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields where to write the file that then takes `path`'s place."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        commit(partial, path)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def append_line(path: Path, line: bytes) -> None:
    """Makes one write. If only a part of it fits on the disk, that part is taken back."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        if file.write(line + b"\n") <= len(line):
            file.truncate(size)
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
