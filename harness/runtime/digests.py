"""Tells whether two folders hold the same, wherever they lie and whenever they were written."""

import functools
import hashlib
import os
import stat
from pathlib import Path


def folder_digest(folder: Path) -> str:
    """Returns a digest of the names, modes, contents and link targets in `folder`."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        status = path.lstat()
        content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
        if stat.S_ISREG(status.st_mode):
            content = _file_digest(path, status.st_size, status.st_ctime_ns)
        digest.update(ascii((str(path.relative_to(folder)), status.st_mode, content)).encode())
    return digest.hexdigest()


@functools.lru_cache(maxsize=2**16)
def _file_digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
