"""Folders that an image or a model has filled: of any depth, and with parts that even their owner may not enter."""

import os
import subprocess
from pathlib import Path

from loops.linux.ids import as_owner


def disk_bytes(folder: Path, less: Path | None = None) -> int:
    """Files that have hard links in `less` are not counted."""
    words = [*as_owner(), "du", "-sk0", *map(str, filter(None, [less, folder]))]
    counted = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
    return 1024 * int(counted.rstrip(b"\0").rpartition(b"\0")[2].partition(b"\t")[0] or 0)


def remove(*folders: Path) -> None:
    """Only folders are unlocked, as a file may be another layer's too."""
    if folders and subprocess.run([*as_owner(), "rm", "-rf", *folders], stderr=subprocess.DEVNULL).returncode:
        unlock = ["-type", "d", "!", "-perm", "-700", "-execdir", "chmod", "u+rwx", "{}", ";"]
        subprocess.run(["find", *folders, *unlock], env={"PATH": os.defpath}, stderr=subprocess.DEVNULL)
        subprocess.run(["rm", "-rf", *folders], stderr=subprocess.DEVNULL)
