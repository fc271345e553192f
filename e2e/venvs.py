"""Third-party programs, each in a cached virtual environment of its own."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path


def venv_with(*requirements):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agent-rl-harness")
    folder = cache / f"peer-{hashlib.sha256(repr((sys.base_prefix, requirements)).encode()).hexdigest()[:10]}"
    if not (folder / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        done = subprocess.run(
            [folder / "bin/python", "-m", "pip", "install", *requirements], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-2000:]
        (folder / ".ready").touch()
    return folder
