"""Runs where the tests do: `python3 suite.py REPORT [TEST...]` runs pytest here, and writes what passed as JSON.

It adds one test that must fail. Code that makes pytest pass everything makes that one pass too.
"""

import json
import os
import sys
import uuid
from typing import Any

import pytest


def _fail() -> None:
    raise AssertionError


class Report:
    def __init__(self, only: "set[str]") -> None:
        self.passed: dict[str, bool] = {}
        self.canary = ""
        self._only = only

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: "list[Any]") -> None:
        items[:] = [item for item in items if not self._only or item.nodeid in self._only]
        for module in [module for item in items if (module := item.getparent(pytest.Module))][:1]:
            items.append(pytest.Function.from_parent(module, name=f"test_{uuid.uuid4().hex}", callobj=_fail))
            self.canary = items[-1].nodeid

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.passed[report.nodeid] = self.passed.get(report.nodeid, True) and report.passed


def main(path: str, *tests: str) -> None:
    report = Report(set(tests))
    files = sorted({test.partition("::")[0] for test in tests})
    options = ["-q", "--tb=no", "--assert=plain", "--maxfail=0", "--continue-on-collection-errors"]
    pytest.main([*options, *files], plugins=[report])
    is_honest = not report.passed.pop(report.canary, False)
    with open(path, "w") as file:
        json.dump(report.passed if is_honest else {}, file)
    sys.stdout.flush()
    os._exit(0)  # A test may have left a thread running.


if __name__ == "__main__":
    main(*sys.argv[1:])
