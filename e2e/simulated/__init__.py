"""Simulated H200s, on which the unchanged harness runs with `device = "cuda"`.

docs/reference/gpus.md says what they can show.

`python -m e2e.simulated COMMAND` runs a command on them, or on the machine's own cards if it has any.
"""

import os


def is_simulated():
    return "SIMULATED_CARDS" in os.environ


def kernels():
    """How this process treats kernels, which $SIMULATED_KERNELS chooses. A real card ignores it.

    - `plain`: operators have the CPU's numbers, and a compiled graph runs as those operators.
    - `interpreted`: Inductor compiles graphs, and Triton's interpreter runs its kernels, slowly.
    - `shapes`: Inductor and ptxas compile, and outputs are allocated, but nothing is computed. Any size runs.
    """
    return os.environ.get("SIMULATED_KERNELS", "plain")
