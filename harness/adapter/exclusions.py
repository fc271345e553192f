"""Reads and writes `env.exclude_file`: a task's key on each line, and after a `#` why it is left out."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from harness.errors import UsageError
from harness.store.files import atomically

_LINE = re.compile(r'\s*(?:(?P<quoted>"(?:\\.|[^"\\])*")|(?P<plain>[^#\s].*?))\s*(?:\s#.*)?')
_PLAIN = re.compile(r"[\w./:@+-]+")


def _lines(path: Path) -> list[tuple[str | None, str]]:
    """Returns each line with its key, if it has one."""
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").splitlines()
        found = map(_LINE.fullmatch, lines)
        return [(each and (each["plain"] or json.loads(each["quoted"])), line) for each, line in zip(found, lines)]  # noqa: B905
    except FileNotFoundError:
        raise UsageError(f"env.exclude_file: {path} does not exist; `harness check --solutions` writes it") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"env.exclude_file: {path} cannot be read as UTF-8 text: {error}") from None


def read_exclusions(path: Path | None) -> set[str]:
    return {key for key, _ in _lines(path) if key} if path else set()


def update_exclusions(path: Path, findings: Mapping[str, str | None]) -> None:
    """Lists the keys that have a finding, and takes off those that have None. All other lines stay."""
    lines = [line for key, line in _lines(path) if key not in findings] if path.exists() else []
    for key, finding in findings.items():
        if finding:
            lines.append(f"{key if _PLAIN.fullmatch(key) else json.dumps(key)}  # {' '.join(finding.split())}")
    with atomically(path) as partial:
        partial.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", errors="replace")
