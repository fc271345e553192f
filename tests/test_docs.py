"""Runs the manual's examples. A Python block that starts with `# NAME.py` is saved under that name."""

import re
import shlex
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
INDEX = ROOT / "docs/README.md"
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
    finished(Forked(pytest.main, ["test_addition.py", "test_calculator.py"]))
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


def test_every_flag_exists():
    lines = [line for code in blocks("sh") for line in code.replace("\\\n", " ").splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if re.match("harness (train|eval) ", line)]
    assert commands
    for _, _, recipe, *flags in commands:
        assert load_config(ROOT / recipe if recipe.startswith("recipes/") else "key-lookup", flags)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Yields the file and the anchor of each link that stays in the repository."""
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / file if file else page).resolve(), anchor


def anchors(page):
    """Returns the names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for file, anchor in links(page):
            assert file.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(file), f"{page.name}: {file.name}#{anchor}"


def test_the_index_lists_every_page():
    pages = {page.resolve() for page in ROOT.glob("docs/**/*.md") if page != INDEX}
    assert pages and pages <= {file for file, _ in links(INDEX)}


def test_every_page_that_the_source_names_exists():
    files = [ROOT / name for name in ("Makefile", "conftest.py", "pyproject.toml")]
    for folder in ("harness", "loops", "envs", "recipes", "tests", "e2e"):
        files += [
            file for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".in", ".toml", ".sh", ".sbatch")
        ]
    named = [(file, page) for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())]
    assert named and not [(file, page) for file, page in named if not (ROOT / page).is_file()]


def test_the_way_of_a_rollout_names_what_exists():
    page = (ROOT / "docs/reference/architecture.md").read_text()
    places = re.findall(r"`(\w+/[\w/]+\.py)`(?: `(?:\w+\.)?(\w+)`)?", page)
    for file, name in places:
        paths = [path for folder in ("", "harness") if (path := ROOT / folder / file).is_file()]
        assert paths and (not name or f"def {name}(" in paths[0].read_text()), (file, name)
    assert len(places) > 30


def test_the_table_of_models_is_the_conformance_suites():
    assert conformance.table() in (ROOT / "docs/reference/models.md").read_text()
