"""Starts one of our modules in a Python that has the standard library alone."""

import sys
from pathlib import Path

_START = """
import sys
sys.modules["loops"] = type(sys)("loops")  # Without its __init__, which imports Verifiers.
sys.modules["loops"].__path__ = [sys.argv.pop(1)]
from {module} import main
main()
"""


def command_for(module: str) -> list[str]:
    """Returns the command that calls the module's `main`. Further words are its arguments."""
    python = str(Path(sys.executable).resolve())
    return [python, "-I", "-S", "-c", _START.format(module=module), str(Path(__file__).parents[1])]
