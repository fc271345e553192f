"""The pages that set two evals, or two rollouts, side by side."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.errors import UsageError
from harness.jobs.compare.pairing import Pair, compare
from harness.state import RolloutState
from harness.store import layout
from harness.view.pages import PAGE_ROWS, Shown
from harness.view.query import BadRequest, Query
from harness.view.run import Run
from harness.view.stored import members_of, merit, openings_of


class Side(NamedTuple):
    """A side is one eval, or one step's training rollouts, of a run that the viewer shows."""

    run: Run
    part: layout.Part

    @property
    def address(self) -> str:
        return f"{self.run.number}:{self.part.step}:{self.part.mode}"

    @property
    def title(self) -> str:
        return self.run.name if self.run.is_eval else f"{self.run.name} at step {self.part.step}"

    def address_of(self, sample: RolloutState) -> str:
        return f"{self.address}:{sample.group_index}:{sample.index}"


def _side(runs: Sequence[Run], address: str) -> Side:
    number, step, mode, *_ = address.split(":")
    if int(number) >= len(runs):
        raise BadRequest(404, f"The viewer was started with no run number {number}.")
    return Side(runs[int(number)], runs[int(number)].part(int(step), mode))


def _evals_of(run: Run) -> list[Side]:
    return [Side(run, part) for part in run.table().parts.values() if part.mode == "eval"]


def comparison(runs: Sequence[Run], query: Query) -> Shown:
    """By default it compares the last evals of the first two runs, or one run's first eval with its last."""
    by_run = [sides for run in runs if (sides := _evals_of(run))]
    choices = [side for sides in by_run for side in sides]
    if len(choices) < 2:
        raise BadRequest(404, "A comparison needs two evals: start the viewer with both folders, `harness view A B`.")
    a = _side(runs, query.a) if query.a else by_run[0][-1] if len(by_run) > 1 else choices[0]
    b = _side(runs, query.b) if query.b else by_run[:2][-1][-1]
    if a not in choices or b not in choices:
        raise BadRequest(400, "Only evals can be compared.")
    shown: Shown = {"a": a, "b": b, "choices": choices}
    baseline = a.run.eval_at(a.part.step)
    try:
        found = compare(baseline, b.run.eval_at(b.part.step))
    except UsageError as refusal:  # The page stays, so that others can be chosen.
        return shown | {"refusal": str(refusal)}
    start = max(query.after or 0, 0)
    listed = {
        (env.name, verb): pairs[start : start + PAGE_ROWS]
        for env in found.envs
        for verb, pairs in (("won", env.won), ("lost", env.lost), ("tied", env.tied))
    }
    return shown | {
        "envs": found.envs,
        "notes": found.notes,
        "listed": {key: [(pair, *_telling(pair)) for pair in pairs] for key, pairs in listed.items()},
        "openings": openings_of(
            baseline, {pair.a.samples[0].group_index for pairs in listed.values() for pair in pairs}
        ),
        "next_tasks": start + PAGE_ROWS,
    }


def _telling(pair: Pair) -> tuple[RolloutState, RolloutState]:
    """Picks the rollouts that show why a task was won or lost: the winner's best, and the loser's worst."""
    pick_a, pick_b = (min, max) if pair.gain > (0, 0) else (max, min) if pair.gain < (0, 0) else (max, max)
    return pick_a(pair.a.samples, key=merit), pick_b(pair.b.samples, key=merit)


def pair(runs: Sequence[Run], query: Query) -> Shown:
    """Shows two transcripts, each with a choice of the others in its group."""
    columns = {}
    for name, address in (("a", query.a), ("b", query.b)):
        if address is None or address.count(":") != 4:
            raise BadRequest(400, "Pick two rollouts to read side by side, on the page of a group or a comparison.")
        side = _side(runs, address)
        group, index = map(int, address.split(":")[3:])
        members = members_of(side.part, group)
        sample = next((each for each in members if each.index == index), None)
        if sample is None:
            raise BadRequest(404, f"Group {group} has no rollout {index}.")
        columns[name] = side, sample, members
    return {"columns": columns}
