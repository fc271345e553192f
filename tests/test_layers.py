"""`make lint` holds the layers. This holds that they leave nothing out."""

import pkgutil
import tomllib
from pathlib import Path

import harness


def test_every_package_has_a_row():
    contracts = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["tool"]["importlinter"]
    [rows] = [contract["layers"] for contract in contracts["contracts"] if contract["type"] == "layers"]
    packages = {f"harness.{found.name}" for found in pkgutil.iter_modules(harness.__path__)}
    assert {name.strip() for row in rows for name in row.split("|")} == packages | {"loops"}
