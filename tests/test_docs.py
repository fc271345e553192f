"""Runs the manual's examples. A Python block that starts with `# NAME.py` is saved under that name."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from e2e import conformance
from harness import load_config, read_rollouts
from harness.cli import main
from tests.helpers.forking import Forked, finished
from tests.helpers.harbor import write_task
from tests.helpers.images import copy_image, needs_builds, system_layer, write_image
from tests.helpers.support import write_recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(language):
    return [
        code for page in PAGES for code in re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)
    ]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for code in blocks("python"):
        if name := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / name[1]).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def run_script(code):
    exec(code, {"__name__": "__main__"})


@pytest.mark.slow
def test_the_python_examples_run(folder):
    (folder / "runs").mkdir()
    (folder / "runs/demo").symlink_to(ROOT / "tests/run/format-1")
    # Those that train have tests of their own.
    scripts = [code for code in blocks("python") if not re.match("# |import harness", code)]
    assert len(scripts) == 3
    finished(Forked(pytest.main, ["test_addition.py"]))
    for code in scripts:
        finished(Forked(run_script, code))


@pytest.mark.long
@pytest.mark.parametrize("script", ["train_echo.py", "own_loop.py"])
def test_the_scripts_that_train_run(folder, script):
    subprocess.run([sys.executable, script], check=True)
    assert len(list(folder.glob("runs/*/checkpoints/step-1"))) == 1


def write_containers(folder, settings):
    """Makes the files that the recipes for images name, and audits their tasks."""
    image = write_image(folder / "oci", system_layer("bash"), WorkingDir="/app")
    copy_image(image, f"docker-archive:{folder}/base.tar")
    write_task(folder / "tasks/one", files={"environment/Dockerfile": "FROM team/base:1"})
    shutil.copytree(folder / "tasks/one/environment", folder / "environment")
    settings["env"]["sandbox"] |= {"images": {"team/base:1": "base.tar"}, "image_cache": "cache", "scratch": "boxes"}
    assert main(["check", str(write_recipe(folder, settings)), "--solutions", "1"]) == 0


RECIPES = [pytest.param(each, marks=needs_builds * ("[env.sandbox]" in each)) for each in blocks("toml")]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_the_recipes_run(folder, scripted, recipe):
    settings = {key: scripted[key] for key in ("model", "engine")} | {"steps": 1} | tomllib.loads(recipe)
    if "/opt/agents" in recipe:  # The end-to-end suite installs and runs it.
        assert load_config(settings).env[0].loop == "sandbox"
        return
    if "[env.sandbox]" in recipe:
        write_containers(folder, settings)
    assert main(["train", str(write_recipe(folder, settings)), "--output-dir", "run"]) == 0
    assert all(sample.reward is not None for sample in read_rollouts("run"))


def test_every_flag_and_link_exists():
    commands = [line.partition("#")[0].rstrip("& ").split() for code in blocks("sh") for line in code.splitlines()]
    recipes = [words[3:] for words in commands if words[:2] in (["harness", "train"], ["harness", "eval"])]
    assert all(load_config("key-lookup", flags) for flags in recipes) and recipes
    for page in PAGES:
        for link in re.findall(r"\]\((?!https://)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_way_of_a_rollout_names_what_exists():
    page = (ROOT / "docs/reference/architecture.md").read_text()
    places = re.findall(r"`(\w+/[\w/]+\.py)`(?: `(?:\w+\.)?(\w+)`)?", page)
    for file, name in places:
        paths = [path for folder in ("", "harness") if (path := ROOT / folder / file).is_file()]
        assert paths and (not name or f"def {name}(" in paths[0].read_text()), (file, name)
    assert len(places) > 30


def test_the_table_of_models_is_the_conformance_suites():
    assert conformance.table() in (ROOT / "docs/reference/models.md").read_text()
