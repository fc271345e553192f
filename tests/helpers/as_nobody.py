"""`python -m tests.helpers.as_nobody IDS COMMAND...`, run as root, runs it as an ordinary user with a home of its own.

The user has IDS subordinate ids, which may be 0.
Python and this project may lie under a folder that only root may enter. In a mount namespace of the command's own,
such a folder is replaced by an open one that holds just those.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NOBODY = 65534
NEW_MOUNTS = 0x20000


def mount(*words, **options):
    subprocess.run(["mount", "--no-canonicalize", *map(str, words)], check=True, **options)


def open_the_way_to(paths):
    assert not ctypes.CDLL(None).unshare(NEW_MOUNTS)
    mount("--make-rprivate", "/")
    needed = {path: os.open(path, os.O_RDONLY) for path in sorted(paths)}
    for path, fd in needed.items():
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & 1:
                mount("-t", "tmpfs", "-o", "mode=755", "none", parent)
        if not path.exists():
            path.mkdir(parents=True)
            mount("--rbind", f"/proc/self/fd/{fd}", path, pass_fds=[fd])


if __name__ == "__main__":
    open_the_way_to({Path(path).resolve() for path in (sys.prefix, sys.base_prefix, os.getcwd())})
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        Path(home, "ids").write_text(f"nobody:200000:{sys.argv[1]}\n" * bool(int(sys.argv[1])))
        for file in ("/etc/subuid", "/etc/subgid"):
            mount("--bind", Path(home, "ids"), file)
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "PYTEST_"))}
        variables |= {"HOME": home, "TMPDIR": home, "USER": "nobody", "LOGNAME": "nobody"}
        sys.exit(subprocess.run(sys.argv[2:], user=NOBODY, group=NOBODY, extra_groups=[], env=variables).returncode)
