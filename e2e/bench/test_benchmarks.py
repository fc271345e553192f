"""Runs our side of each benchmark at a tiny size, so that none rots. It asserts no timing."""

import json
import subprocess
import sys

import pytest

from e2e.bench.__main__ import BENCHMARKS


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.needs("bwrap")] * (n == "sandbox")) for n in BENCHMARKS]
)
def test_it_runs(name, request):
    done = subprocess.run(
        [sys.executable, "-m", "e2e.bench", name, "--tiny"],
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["name"] == name and result["ours"]
