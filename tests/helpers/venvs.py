"""Third-party programs, installed from their makers' packages into a cache."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path


def cached(key, install):
    """The folder that `install(folder)` has filled, in this run or an earlier one."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agent-rl-harness")
    folder = cache / f"peer-{hashlib.sha256(repr((sys.base_prefix, key)).encode()).hexdigest()[:10]}"
    if not (folder / ".ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        (folder / ".ready").touch()
    return folder


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-2000:]


def venv_with(*requirements):
    def install(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/python", "-m", "pip", "install", *requirements)

    return cached(requirements, install)


def packages_in_a_folder(*words):
    return cached(words, lambda folder: run(sys.executable, "-m", "pip", "install", "--target", folder, *words))


def trl_python():
    """TRL gets the same torch and transformers as we have."""
    same = (f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers"))
    return venv_with("trl==1.20.0", *same) / "bin/python"
