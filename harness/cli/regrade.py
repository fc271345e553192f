"""This reads the flags of `harness regrade`, and runs it."""

import argparse
from pathlib import Path
from typing import Any

from harness.cli.export import _steps
from harness.jobs import api
from harness.runtime import eventloop


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # Every other flag is the config's.
    parser.usage = "harness regrade RUN [RECIPE] [--output-dir NEW] [--KEY VALUE ...]"
    parser.epilog = (
        "The environments are those of RUN/config.toml, or of RECIPE. Config flags change them and the rules for "
        "rewards, as in --env.taskset.task.KEY VALUE or --reward-key NAME."
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, which stays untouched")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--step", type=_steps, metavar="N|FIRST-LAST", help="only these steps", **several)
    keep = "take the stored results of these rewards, or of the task's `finalize`, such as one that needs the box"
    parser.add_argument("--keep", metavar="NAME", help=keep, **several)
    data = "which to grade by, where a task's data has changed since the run"
    parser.add_argument("--task-data", choices=("today", "stored"), help=data)


def run(options: argparse.Namespace, flags: list[str]) -> None:
    recipe = flags.pop(0) if flags and not flags[0].startswith("--") else None
    with api.as_a_job():
        from harness.jobs.regrade.job import Request, run_regrade  # Here, so that help is instant.

        request = Request(
            run=options.run,
            recipe=recipe,
            flags=flags,
            steps=options.step,
            keep=options.keep,
            task_data=options.task_data,
        )
        eventloop.run(run_regrade(request))
