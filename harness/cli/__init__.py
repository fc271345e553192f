"""The `harness` command. Each subcommand imports what it needs, so that help and config errors are instant."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from harness.cli import compare, export, regrade
from harness.cluster import prepare_environment
from harness.cluster.start import start_node
from harness.config.load import BUNDLED, load_config
from harness.errors import RunError, UsageError, first_error
from harness.jobs import api
from harness.jobs.outcome import print_outcome
from harness.runtime import eventloop
from harness.runtime.logs import logging_to_stderr
from harness.runtime.signals import EXIT_STOPPED, Stopped, ending_with_the_reader, exiting_at_once

_RECIPE_COMMANDS = {
    "train": "train a model",
    "sft": "train a model on conversations, or on a run's passing rollouts",
    "eval": "measure pass@k, on an engine or an OpenAI-compatible endpoint",
    "check": "find what would go wrong in a run",
}


def _parser() -> argparse.ArgumentParser:
    from harness.config.reference import flag_help

    parser = argparse.ArgumentParser(prog="harness", description="Reinforcement learning on agent tasks.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _RECIPE_COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            usage=f"harness {name} RECIPE [--KEY VALUE ...]",
            epilog=flag_help(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("recipe", metavar="RECIPE", help=f"a TOML file or an environment: {', '.join(BUNDLED)}")
        if name == "check":
            _add_solutions_flag(command)
    images = commands.add_parser("images", help="prepare container images").add_subparsers(dest="action", required=True)
    pull = images.add_parser("pull", help="fetch or build the images of a recipe's tasks; takes the config's flags too")
    pull.add_argument("recipe", metavar="RECIPE")
    view = commands.add_parser("view", help="browse the curves and rollouts of one run or several")
    view.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    view.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: a free one)")
    export.add_flags(commands.add_parser("export", help="print a run's rollouts as JSON Lines"))
    regrade.add_flags(commands.add_parser("regrade", help="score stored rollouts with today's rewards"))
    compare.add_flags(commands.add_parser("compare", help="pair two evals by task, and tell a difference from noise"))
    init = commands.add_parser("init", help="write a new environment package")
    init.add_argument("name")
    init.add_argument("--loop", choices=("localhost", "sandbox"), default="localhost")
    sglang = commands.add_parser("sglang", help="install or start SGLang").add_subparsers(dest="action", required=True)
    install = sglang.add_parser("install", help="make SGLang's virtual environment")
    install.add_argument("--device", choices=("cpu", "cuda"), help="default: this machine's")
    install.add_argument("--dir", type=Path, help="default: under ~/.cache/agent-rl-harness")
    serve = sglang.add_parser("serve", help="start a server for engine.urls; takes the config's flags too")
    serve.add_argument("recipe", nargs="?", metavar="RECIPE|MODEL")
    ray = commands.add_parser("ray", help="start a node of a cluster").add_subparsers(dest="action", required=True)
    ray.add_parser("start", help="`ray start`, with its flags, less the parts of Ray that contact other hosts")
    return parser


def _add_solutions_flag(parser: argparse.ArgumentParser) -> None:
    summary = "audit each environment's tasks, or N of them, with no model, and write env.exclude_file"
    parser.add_argument("--solutions", nargs="?", type=_count, default=0, metavar="N", help=summary)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of tasks")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 0 done, 1 the run failed, 2 bad input, 75 stopped by a signal and ready to resume."""
    words = list(sys.argv[1:] if argv is None else argv)
    with logging_to_stderr(), exiting_at_once():
        try:
            _dispatch(words)
        except Stopped:
            return EXIT_STOPPED
        except Exception as raised:
            error = first_error(raised)
            if isinstance(error, UsageError | RunError | OSError):
                print(f"error: {error}", file=sys.stderr)
            else:  # Only an error that nobody foresaw gets a traceback. It is in one piece, so that no secret is split.
                sys.stderr.write("".join(traceback.format_exception(raised)))
            return 2 if isinstance(error, UsageError) else 1
    return 0


def _dispatch(words: list[str]) -> None:
    if words[:2] == ["ray", "start"]:
        prepare_environment(is_private=False)
        return start_node(words[2:])
    # Config flags are not argparse's to know: an environment brings its own.
    has_action = words[:2] == ["sglang", "serve"] or (words[:2] == ["images", "pull"] and len(words) > 2)
    takes_recipe = has_action or (len(words) > 1 and words[0] in _RECIPE_COMMANDS)
    if takes_recipe and not {"-h", "--help"} & set(words):
        rest = words[2:] if has_action else words[1:]
        recipe = rest.pop(0) if rest and not rest[0].startswith("--") else None
        own = argparse.ArgumentParser(prog=f"harness {words[0]}", add_help=False, allow_abbrev=False)
        if words[0] == "check":
            _add_solutions_flag(own)
        options, flags = own.parse_known_args(rest)
        return _run_recipe(words[0], recipe, flags, options)
    if words[:1] == ["regrade"]:
        return regrade.run(*_parser().parse_known_args(words))
    options = _parser().parse_args(words)
    if options.command == "view":
        from harness.view.server import serve

        serve(options.runs, options.port)
    elif options.command == "export":
        with ending_with_the_reader():
            export.print_rollouts(options)
    elif options.command == "compare":
        with ending_with_the_reader():
            compare.run(options)
    elif options.command == "init":
        from harness.cli.init import write_package

        write_package(options.name, options.loop)
    else:
        from harness.engines.sglang.install import install
        from harness.hardware.devices import detect_device

        print(install(options.device or detect_device(), options.dir))


def _run_recipe(command: str, recipe: str | None, flags: list[str], options: argparse.Namespace) -> None:
    if command == "train":
        return print_outcome(api.train(recipe, flags=flags), recipe, flags)
    if command == "eval":
        api.evaluate(recipe, flags=flags)
        return
    with api.as_a_job():
        if command == "sglang":
            from harness.cli.serve import serve

            return eventloop.run(serve(recipe, flags))
        args = load_config(recipe, flags)
        if command == "check":
            from harness.jobs.check.preflight import check

            eventloop.run(check(args, options.solutions))
        elif command == "images":
            from harness.jobs.images import pull_images

            eventloop.run(pull_images(args))
        else:
            from harness.jobs.sft import run_sft

            print_outcome(eventloop.run(run_sft(args)), recipe, flags)
