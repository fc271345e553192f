"""The flags of `harness export`."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from harness.state import FATES


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run folder")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--step", type=_steps, metavar="N|FIRST-LAST", help="only these steps", **several)
    parser.add_argument("--env", metavar="NAME", help="only these environments", **several)
    fates = f"only these of {', '.join(FATES)}; evaluated and masked ones are marked trainable only if named here"
    parser.add_argument("--fate", choices=FATES, metavar="FATE", help=fates, **several)
    parser.add_argument("--min-reward", type=float, metavar="X", help="only rewards of at least X")
    parser.add_argument("--max-reward", type=float, metavar="X", help="only rewards of at most X")


def _steps(text: str) -> range:
    found = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not found or not (steps := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a step nor a range such as 5-10")
    return steps


def print_rollouts(options: argparse.Namespace) -> None:
    from harness.store.export import Selection, export

    selection = Selection(
        steps=options.step,
        envs=options.env,
        fates=options.fate,
        min_reward=options.min_reward,
        max_reward=options.max_reward,
    )
    sys.stdout.buffer.writelines(export(options.run, selection))
