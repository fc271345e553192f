"""The package as a user gets it: outside the checkout, in an empty folder."""

import os
import shutil
import site
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support import metrics

ROOT = Path(__file__).parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    """A new environment with only this package, which borrows the gigabytes that it depends on from ours."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(site.getsitepackages()[0])
    assert str(folder) in run(python, "-c", "import harness; print(harness.__file__)", cwd=folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return install(folder / "venv", next(folder.glob("*.whl")))


@pytest.fixture
def git_url(tmp_path_factory):
    return install(tmp_path_factory.mktemp("git") / "venv", f"git+file://{ROOT}")


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_main_job_runs(source, request, tmp_path):
    run(
        request.getfixturevalue(source) / "harness",
        "train",
        "key-lookup",
        "--steps",
        1,
        "--eval.n-tasks",
        1,
        cwd=tmp_path,
    )
    assert [line["step"] for line in metrics(next(tmp_path.glob("runs/*")))] == [0, 1]
    shutil.rmtree(tmp_path / "runs")


@pytest.mark.parametrize("loop", ["localhost", pytest.param("sandbox", marks=pytest.mark.needs("bwrap"))])
def test_an_author_goes_from_init_to_view(wheel, tmp_path, loop):
    harness, package = wheel / "harness", tmp_path / "my-env"
    run(harness, "init", "my-env", "--loop", loop, cwd=tmp_path)
    (package / "test_light.py").write_text(
        "import pytest, sys\n@pytest.mark.asyncio\nasync def test_no_torch(play):\n"
        "    await play('train.toml', ['a'])\n    assert 'torch' not in sys.modules\n"
    )
    assert "3 passed" in run(wheel / "python", "-m", "pytest", cwd=package)
    assert "FAIL" not in run(harness, "check", "train.toml", cwd=package)
    run(harness, "train", "my-env", "--steps", 2, "--eval.n-tasks", 1, "--output-dir", "run", cwd=tmp_path)
    assert metrics(tmp_path / "run")[1]["train/skipped"] == 0
    shutil.rmtree(tmp_path / "run/checkpoints")
    with subprocess.Popen(
        [harness, "view", "run"], cwd=tmp_path, env=CLEAN, stdout=subprocess.PIPE, text=True
    ) as viewer:
        try:
            assert b"step 2 of 2" in urllib.request.urlopen(viewer.stdout.readline().strip()).read()
        finally:
            viewer.terminate()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package)
    assert (tmp_path / "site/my_env.py").is_file()
