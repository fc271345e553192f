"""Harbor task folders, and a network of the test's own in which their graders find a package server."""

import os
import subprocess

SERVER = "192.0.2.1"

_NETWORK = f"""
busybox ip link set lo up; busybox ip addr add {SERVER}/32 dev lo
mount -t tmpfs none /dev/shm
busybox httpd -p {SERVER}:80 -h "$0"; busybox httpd -p 127.0.0.1:80 -h "$0"
"$@"
"""


def write_task(folder, *, grader="test -e done", solution="touch done", settings="", files=None):
    """`grader` is a command that must succeed. `files` replace the others, and one that is None is left out."""
    files = {
        "instruction.md": "Do what is needed.",
        "task.toml": f'version = "1.0"\n{settings}\n',
        "solution/solve.sh": solution,
        "tests/test.sh": f"if {grader}; then echo 1; else echo 0; fi | tail -1 > /logs/verifier/reward.txt\n",
    } | (files or {})
    files = {path: text for path, text in files.items() if text is not None}
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def run_beside_a_server(served, *command, **options):
    """The folder `served` is at `http://SERVER/`, and on loopback. Nothing else can be reached."""
    alone = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    alone += ["--map-root-user"] * bool(os.geteuid())
    words = [*alone, "sh", "-ec", _NETWORK, served, *command]
    return subprocess.run(words, capture_output=True, text=True, timeout=600, **options)
