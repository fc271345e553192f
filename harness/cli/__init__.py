"""The `harness` command. Each subcommand imports what it needs, so that help and config errors are instant."""

import argparse
import os
import resource
import sys
from collections.abc import Coroutine, Sequence
from pathlib import Path

from harness import eventloop
from harness.cli import export, terminal
from harness.cluster import prepare_environment
from harness.cluster.start import start_node
from harness.config.load import BUNDLED, load_config, read_recipe
from harness.config.verifiers_eval import translate
from harness.errors import RunError
from harness.logs import logging_to_stderr
from harness.signals import exiting_at_once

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
    pull = images.add_parser("pull", help="fetch the images that a recipe's tasks name; takes the config's flags too")
    pull.add_argument("recipe", metavar="RECIPE")
    view = commands.add_parser("view", help="browse the curves and rollouts of one run or several")
    view.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    view.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: a free one)")
    export.add_flags(commands.add_parser("export", help="print a run's rollouts as JSON Lines"))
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
    summary = "instead of the model, play each environment's tasks, or N of them, with their solutions and with none"
    parser.add_argument("--solutions", nargs="?", type=_count, default=0, metavar="N", help=summary)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of tasks")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 0 done, 1 the run failed, 2 bad input, 75 stopped by a signal and ready to resume."""
    words = list(sys.argv[1:] if argv is None else argv)
    _prepare_process()
    with logging_to_stderr(), exiting_at_once():
        try:
            _dispatch(words)
        except Exception as error:
            return terminal.report(error)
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
        try:
            return eventloop.run(_job(words[0], recipe, flags, options))
        except SystemExit as error:  # Only a finished job may exit with 0.
            raise RunError(f"an environment or a hook called sys.exit({error.code!r})") from None
    options = _parser().parse_args(words)
    if options.command == "view":
        from harness.view.server import serve

        serve(options.runs, options.port)
    elif options.command == "export":
        export.print_rollouts(options)
    elif options.command == "init":
        from harness.cli.init import write_package

        write_package(options.name, options.loop)
    else:
        from harness.engines.sglang.install import install
        from harness.models.hardware import detect_device

        print(install(options.device or detect_device(), options.dir))


def _job(
    command: str, recipe: str | None, flags: list[str], options: argparse.Namespace
) -> Coroutine[None, None, None]:
    if command == "sglang":
        from harness.cli.serve import serve

        return serve(recipe, flags)
    if command == "eval":
        args = load_config(translate(read_recipe(recipe)), flags)
        from harness.jobs.eval import evaluate

        return evaluate(args)
    args = load_config(recipe, flags)
    if command == "check":
        from harness.jobs.check import check

        return check(args, options.solutions)
    if command == "images":
        from harness.jobs.images import pull_images

        return pull_images(args)
    from harness.jobs.outcome import print_outcome

    if command == "sft":
        from harness.jobs.sft import sft

        return print_outcome(sft(args), recipe)
    from harness.jobs.train import train

    return print_outcome(train(args), recipe)


def _prepare_process() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for torch: page faults take a tenth of a CPU step.
    # Each rollout in flight holds a connection, and each box a few pipes.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 10_240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
