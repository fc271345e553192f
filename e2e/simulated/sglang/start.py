"""Stands in for the interpreter of SGLang's CUDA build: `start.py CPU_PYTHON ARGUMENTS`."""

import argparse
import json
import os
import sys
from pathlib import Path

from harness.engines.sglang.launcher import CPU_FLAGS, CPU_VARIABLES, command_line


def main(python, *arguments):
    if arguments[0] == "-I":  # It is asked for its torch and NCCL, which are the receiver's.
        os.execv(sys.executable, [sys.executable, *arguments])
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda"])
    parser.add_argument("--base-gpu-id", type=int, default=0)
    parser.add_argument("--mem-fraction-static", type=float)
    for flag in ("--enable-memory-saver", "--enable-weights-cpu-backup"):
        parser.add_argument(flag, action="store_true")
    for_cuda, others = parser.parse_known_args(arguments[2:])
    on_the_card = {name: os.environ[name] for name in os.environ if not name.startswith("HARNESS_")}
    simulated = {"flags": vars(for_cuda), "python": sys.executable, "variables": on_the_card}
    env = {name: os.environ[name] for name in os.environ.keys() - {"PYTHONPATH", "LD_LIBRARY_PATH"}}
    env |= CPU_VARIABLES | {"SIMULATED_SERVER": json.dumps(simulated), "CUDA_VISIBLE_DEVICES": ""}
    flags = [*command_line({"device": "cpu"} | CPU_FLAGS), *others]
    os.execve(python, [python, "-P", Path(__file__).with_name("boot.py"), *flags], env)


if __name__ == "__main__":
    main(*sys.argv[1:])
