import tomllib
from pathlib import Path

import pytest

from e2e.job import run_main_job

pytestmark = pytest.mark.gpus(2)


@pytest.mark.parametrize("loop", ["localhost", pytest.param("sandbox", marks=pytest.mark.needs("bwrap"))])
def test_the_2xh200_job(loop, tmp_path):
    recipe = tomllib.loads((Path(__file__).parents[2] / "recipes/2xh200.toml").read_text())
    run_main_job(recipe, loop, tmp_path, tolerance=5e-2)
