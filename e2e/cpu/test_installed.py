"""The installed package, by the commands that a user would type. SmolLM2-135M-Instruct really learns."""

import os
import shutil
import site
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.helpers.support import metrics

LOOPS = pytest.mark.parametrize("loop", ["localhost", pytest.param("sandbox", marks=pytest.mark.needs("bwrap"))])
ROOT = Path(__file__).parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN, capture_output=True, text=True, timeout=1800)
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
    """The `bin` folder of an environment with the built wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return install(folder / "venv", next(folder.glob("*.whl")))


def overview(wheel, folder):
    with subprocess.Popen([wheel / "harness", "view", folder], env=CLEAN, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            return urllib.request.urlopen(viewer.stdout.readline().strip()).read().decode()
        finally:
            viewer.terminate()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("key-lookup", "--steps 5"),
        pytest.param("key-lookup", "--engine.type sglang", marks=pytest.mark.long),
        pytest.param(
            "key-lookup", "--max-staleness 2 --trainer.lora.rank 16 --trainer.lr 2e-4", marks=pytest.mark.long
        ),
        pytest.param("file-hunt", "", marks=[pytest.mark.long, pytest.mark.needs("bwrap")]),
    ],
    ids=["key-lookup", "key-lookup on SGLang", "key-lookup, overlapped, with LoRA", "file-hunt"],
)
def test_held_out_pass_at_1_rises(wheel, tmp_path, name, flags):
    run(wheel / "harness", "train", name, *flags.split(), "--eval.interval=None", "--device=cpu", cwd=tmp_path)
    [folder] = tmp_path.glob("runs/*")
    shutil.rmtree(folder / "checkpoints")
    lines = metrics(folder)
    assert lines[0][f"eval/{name}/pass_groups"] == 32 and f"eval/{name}/pass@4" in lines[0]
    assert lines[0][f"eval/{name}/pass@1"] <= 0.4 and lines[-1][f"eval/{name}/pass@1"] >= 0.85
    assert max(line["train/logprob_gap"] for line in lines if "train/logprob_gap" in line) < 1e-3
    assert f"step {len(lines) - 1} of {len(lines) - 1}" in overview(wheel, folder)


@pytest.mark.long
def test_the_main_job_runs_from_a_git_url(tiny_model, tmp_path):
    harness = install(tmp_path / "venv", f"git+file://{ROOT}") / "harness"
    run(harness, "train", "key-lookup", "--model", tiny_model, "--steps=1", "--eval.n-tasks=1", cwd=tmp_path)
    assert [line["step"] for line in metrics(next(tmp_path.glob("runs/*")))] == [0, 1]


@pytest.mark.parametrize(
    "loop", ["localhost", pytest.param("sandbox", marks=[pytest.mark.long, pytest.mark.needs("bwrap")])]
)
def test_a_new_package_passes_its_tests_and_installs(wheel, tmp_path, loop):
    package = tmp_path / "my-env"
    run(wheel / "harness", "init", "my-env", "--loop", loop, cwd=tmp_path)
    (package / "test_light.py").write_text(
        "import pytest, sys\n@pytest.mark.asyncio\nasync def test_no_torch(play):\n"
        "    await play('train.toml', ['a'])\n    assert 'torch' not in sys.modules\n"
    )
    assert "3 passed" in run(wheel / "python", "-m", "pytest", cwd=package)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package)
    assert (tmp_path / "site/my_env.py").is_file()


@pytest.mark.long
@LOOPS
def test_a_new_package_passes_the_check_and_learns(wheel, tmp_path, loop):
    harness = wheel / "harness"
    run(harness, "init", "my-env", "--loop", loop, cwd=tmp_path)
    assert "FAIL" not in run(harness, "check", "train.toml", cwd=tmp_path / "my-env")
    shorter = ["--steps", 2, "--eval.n-tasks", 1] * (loop == "sandbox")
    run(harness, "train", "my-env", *shorter, "--output-dir", "run", cwd=tmp_path)
    lines = metrics(tmp_path / "run")
    assert lines[1]["train/skipped"] == 0
    assert shorter or lines[-1]["eval/my-env/pass@1"] > lines[0]["eval/my-env/pass@1"] + 0.1
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert f"step {len(lines) - 1} of {len(lines) - 1}" in overview(wheel, tmp_path / "run")
