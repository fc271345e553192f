"""Runs' configs, key by key."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.view.run import config_of


def settings_of(run: Path) -> dict[str, Any]:
    return dict(_flattened("", config_of(run)))


def differences_of(runs: Sequence[Path]) -> dict[str, list[Any]]:
    """Each run's value of every key on which they differ, or None where a run has none."""
    settings = list(map(settings_of, runs))
    keys = dict.fromkeys(key for each in settings for key in each if key != "output_dir")
    values = {key: [each.get(key) for each in settings] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}" if key else name, inner)
    elif isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
        for number, inner in enumerate(value):
            yield from _flattened(f"{key}[{number}]", inner)
    else:
        yield key, value
