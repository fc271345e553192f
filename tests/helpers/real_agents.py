"""Other people's agents, installed and set up by the very commands and recipes of the manual."""

import functools
import os
import re
import sys
import tomllib
from pathlib import Path

from tests.helpers.venvs import cached, run

PAGES = ("docs/guides/bring-an-agent.md", "docs/reference/agent-recipes.md")
MANUAL = "".join((Path(__file__).parents[2] / page).read_text() for page in PAGES)
HOME = "/opt/agents"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", MANUAL, re.M | re.S)


@functools.cache
def installed():
    """Returns the folder that stands for `/opt/agents`."""
    script = "\n".join(block for block in blocks("sh") if HOME in block)

    def install(folder):
        run("micromamba", "create", "-y", "-p", folder / "node", "-c", "conda-forge", "nodejs=22.19.0")
        path = os.pathsep.join([str(folder / "node/bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        run("bash", "-ec", script.replace(HOME, str(folder)), env=os.environ | {"PATH": path})

    folder = cached(script, install)
    for code in blocks("python"):
        if name := re.match(r"# (with_\w+\.py)\n", code):
            (folder / "venv" / name[1]).write_text(code)
    return folder


def as_documented(word, *changes):
    [recipe] = [block for block in blocks("toml") if word in block]
    for old, new in ((HOME, str(installed())), *changes):
        assert old in recipe
        recipe = recipe.replace(old, new)
    env = tomllib.loads(recipe)["env"]
    env["sandbox"]["mounts"].append(sys.base_prefix)
    return {key: value for key, value in env.items() if key != "taskset"}
