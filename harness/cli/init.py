"""`harness init`: a new environment package that passes its test and trains."""

import importlib.util
import keyword
import re
from pathlib import Path
from string import Template

from harness.errors import UsageError


def write_package(target: str, loop: str) -> None:
    folder = Path(target)
    name = folder.name.lower().replace("_", "-")
    module = name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or keyword.iskeyword(module):
        raise UsageError(f"{folder.name!r} cannot name a package: use letters, digits and dashes, as in my-env")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already")
    if (spec := importlib.util.find_spec(module)) and spec.origin:
        raise UsageError(f"a module called {module} is installed already; choose another name")
    values = {"name": name, "module": module, "Name": name.title().replace("-", ""), "loop": loop}
    files = {
        "pyproject.toml": "pyproject.toml",
        f"{module}.py": f"{loop}.py",
        "train.toml": f"{loop}.toml",
        f"test_{module}.py": f"test_{loop}.py",
    }
    folder.mkdir(parents=True, exist_ok=True)
    for written, source in files.items():
        template = Template((Path(__file__).with_name("templates") / f"{source}.in").read_text(encoding="utf-8"))
        (folder / written).write_text(template.substitute(values), encoding="utf-8")
    print(f"wrote {', '.join(files)} in {folder}. Next:")
    print(f"  cd {folder}\n  pytest\n  harness check train.toml\n  harness train train.toml")
