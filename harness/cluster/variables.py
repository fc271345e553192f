"""Hands the launching shell's variables to Ray's actors, which on a running cluster would have only their node's.

They travel as an argument, because Ray writes a `runtime_env` to its logs.
"""

import os
import re
from collections.abc import Mapping

_OF_ONE_MACHINE = re.compile(r"CUDA_VISIBLE_DEVICES|HOSTNAME|TMPDIR|XDG_RUNTIME_DIR|(LD|RAY|SLURM|SLURMD)_.*")
"""These stay behind. `LD_` ones would come too late for a rank, which would then load another NCCL than SGLang."""
_NODE_DECIDES = re.compile(r"(NCCL|GLOO)_SOCKET_IFNAME|NCCL_IB_.*|HOME|PYTHONPATH")
"""The shell's value counts only where the node has none."""


def shell_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OF_ONE_MACHINE.fullmatch(name)}


def adopt_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not (name in os.environ and _NODE_DECIDES.fullmatch(name)):
            os.environ[name] = value
