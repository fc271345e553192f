"""The flags of `harness regrade`, and its way out on a signal."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from harness.cli.export import _steps
from harness.jobs import api
from harness.runtime import eventloop
from harness.runtime.signals import EXIT_STOPPED, STOP_SIGNALS, Stopped, restoring_handlers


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
        eventloop.run(_until_a_signal(run_regrade(request)))


async def _until_a_signal(work: Coroutine[Any, Any, None]) -> None:
    """The first signal cancels `work`, which takes back what it wrote. A second ends the process at once."""
    loop = asyncio.get_running_loop()
    task = loop.create_task(work)

    def stop(*_: object) -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        loop.call_soon_threadsafe(task.cancel)

    with restoring_handlers():
        handlers = {number: signal.signal(number, stop) for number in STOP_SIGNALS}
        await asyncio.wait([task])
    if task.cancelled():
        print("stopped: nothing was written", file=sys.stderr)
        raise Stopped(EXIT_STOPPED)
    task.result()
