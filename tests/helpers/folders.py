"""Shows that a folder was left as it was."""

from pathlib import Path


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
