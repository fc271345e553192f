"""Builds the simulated driver, and runs a command whose Python processes all use it."""

import fcntl
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from harness.hardware.devices import detect_device

HERE = Path(__file__).parent
CARDS = 8
_HEADERS = ("nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include")


def build():
    """Returns the folder of the library, which is kept in the virtual environment."""
    sources = sorted(HERE.glob("*.cpp"))
    text = b"".join(path.read_bytes() for path in (*sources, HERE / "cards.h"))
    folder = Path(sys.prefix, "simulated", hashlib.sha256(text).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "libnvidia-ml.so.1").exists():
            return folder
        includes = [Path(sysconfig.get_path("platlib"), part) for part in _HEADERS]
        if not all(path.is_dir() for path in includes):
            version = importlib.metadata.version("torch")
            sys.exit(f"error: simulated cards need Linux and torch's build for CUDA 13, and this is torch {version}")
        flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{p}" for p in includes)]
        subprocess.run(["c++", *flags, *sources, "-o", folder / "libcuda.so.1"], check=True)
        (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder


def main(command):
    if detect_device() == "cuda":
        os.execvp(command[0], command)
    print(f"No GPU was found, so this runs on {CARDS} simulated H200s. See docs/reference/gpus.md.", file=sys.stderr)
    library = build()
    first = {"PATH": [HERE / "bin"], "PYTHONPATH": [HERE / "site", HERE.parents[1]], "LD_LIBRARY_PATH": [library]}
    paths = {
        name: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
        for name, folders in first.items()
    }
    with tempfile.TemporaryDirectory(prefix="simulated-") as sockets:
        variables = {
            "SIMULATED_CARDS": str(CARDS),
            "SIMULATED_SOCKETS": sockets,
            # Nothing that was compiled for these may be found by a real card.
            "TORCHINDUCTOR_CACHE_DIR": str(library / "inductor"),
            "TRITON_CACHE_DIR": str(library / "triton"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        return subprocess.call(command, env=os.environ | paths | variables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
