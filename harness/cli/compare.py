"""`harness compare` prints how two evals differ, task by task."""

import argparse
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.jobs.compare.pairing import EnvComparison
    from harness.jobs.compare.stored_eval import StoredEval
    from harness.store.layout import Part

_OPENING_LENGTH = 60


def add_flags(parser: argparse.ArgumentParser) -> None:
    spellings = "a run folder, for its last eval; or RUN:STEP or RUN/checkpoints/step-STEP"
    parser.add_argument("a", metavar="A", help=f"the baseline: {spellings}")
    parser.add_argument("b", metavar="B", help="the eval to compare with it, named likewise")
    parser.add_argument("--tasks", type=_count, default=5, metavar="N", help="list N won and N lost (default: 5)")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no number of tasks")
    return int(text)


def run(options: argparse.Namespace) -> None:
    from harness.jobs.compare.pairing import compare
    from harness.jobs.compare.stored_eval import find_eval

    a, b = find_eval(options.a), find_eval(options.b)
    comparison = compare(a, b)
    lines = [f"A: {_title(a.part)}", f"B: {_title(b.part)}", *comparison.notes]
    for env in comparison.envs:
        lines += ["", *_figures(env), *_tasks(env, a, options.tasks)]
    folders = dict.fromkeys(str(side.part.run) for side in (a, b))
    lines += ["", f"For their transcripts, open Compare in: harness view {shlex.join(folders)}"]
    for line in lines:  # A task's text must not steer the terminal.
        print("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line))


def _title(part: "Part") -> str:
    from harness.store import layout

    is_alone = not part.step and layout.read_description(part.run).get("command") not in ("train", "sft", None)
    return str(part.run) if is_alone else f"{part.run} at step {part.step}"


def _figures(env: "EnvComparison") -> Iterator[str]:
    from harness.jobs.compare.pairing import written_setting

    yield f"{env.name}: {len(env.pairs)} tasks paired"
    rows = [["", "A", "B", "B - A", "95% interval", "won", "lost", "tied", ""]] if env.differences else []
    for each in env.differences:
        rows.append([each.name, *each.written(), *map(str, (each.won, each.lost, each.tied)), each.verdict])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells, verdict in rows:
        yield f"  {name:<{widths[0]}}  {'  '.join(map(str.rjust, cells, widths[1:]))}  {verdict}".rstrip()
    yield from (f"  {note}" for note in env.notes)
    if env.settings:
        yield "  Settings that differ:"
    yield from (f"    {written_setting(*each)}" for each in env.settings)


def _tasks(env: "EnvComparison", a: "StoredEval", limit: int) -> Iterator[str]:
    from harness.view.stored import openings_of
    from harness.view.text import short_key

    lists = {"won": env.won, "lost": env.lost}
    openings = openings_of(a, {pair.a.samples[0].group_index for pairs in lists.values() for pair in pairs[:limit]})
    for verb, pairs in lists.items():
        if pairs and limit:
            more = f"; the top {limit} (see --tasks)" if len(pairs) > limit else ""
            yield f"  B {verb} {len(pairs)}{more}:"
        for pair in pairs[:limit]:
            figures = [name for name in ("pass@1", "reward") if pair.has(name)]
            moves = "  ".join(f"{name} {pair.a.scores[name]:.3f} to {pair.b.scores[name]:.3f}" for name in figures)
            opening = " ".join(openings.get(pair.a.samples[0].group_index, "").split())
            yield f"    {short_key(pair.a.key)}  {moves}  {opening[:_OPENING_LENGTH]}".rstrip()
