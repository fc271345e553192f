"""An `engine.python` with which a real SGLang server starts in seconds."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from harness.engines.sglang import boot
from harness.engines.sglang.install import install

PARENT = Path(__file__).with_name("sglang_parent.py")


@contextlib.contextmanager
def forking_python():
    python = install("cpu")
    variables = {"SGLANG_USE_CPU_ENGINE": "1", "TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/socket"
        stand_in = Path(folder, "python")
        stand_in.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), "-I", str(PARENT), "ask", address])} "$@"\n')
        stand_in.chmod(0o700)
        command = [python, "-P", PARENT, "serve", address, Path(boot.__file__).parent]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as parent:
            assert b"ready\n" in parent.stdout
            yield str(stand_in)
