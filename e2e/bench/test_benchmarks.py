"""Runs our side of each benchmark at a tiny size, so that none rots. It asserts no timing."""

import json
import multiprocessing
import runpy
import sys

import pytest

from e2e.bench.__main__ import BENCHMARKS
from e2e.bench.ideal import ideal_seconds
from tests.helpers.forking import Forked, finished
from tests.helpers.images import needs_builds, needs_images


def run_tiny(name):
    from e2e.bench import common

    common.SPAWN = multiprocessing.get_context("fork")  # Nothing is measured, so the sides may share their imports.
    sys.argv = ["e2e.bench", name, "--tiny"]
    runpy.run_module("e2e.bench", run_name="__main__")


NEEDS = dict.fromkeys(("sandbox", "tree-agent"), (pytest.mark.needs("bwrap"),)) | {"image": needs_images}
NEEDS["layers"] = needs_builds


@pytest.mark.long
@pytest.mark.parametrize("name", [pytest.param(name, marks=NEEDS.get(name, ())) for name in BENCHMARKS])
def test_it_runs(name):
    result = json.loads(finished(Forked(run_tiny, name)).stdout.splitlines()[-1])
    assert result["name"] == name and result["ours"]


@pytest.mark.parametrize(("staleness", "slots", "seconds"), [(0, 9, 15), (1, 9, 12), (2, 9, 11), (2, 1, 13)])
def test_the_ideal_schedule_is_what_one_finds_by_hand(staleness, slots, seconds):
    groups = [[10], [1], [1]]
    assert ideal_seconds(groups, per_step=1, staleness=staleness, slots=slots, step_seconds=1) == seconds
