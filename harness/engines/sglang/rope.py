"""Gives a server the job's rope, and refuses one with another. That would move logprobs too little to fail a step."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.files import model_config, name_and_revision
from harness.models.rope import rope_overrides, yarn_of

_FLAG = "json_model_override_args"


def rope_flags(args: Config) -> dict[str, Any]:
    """Any other overrides of `engine.args` stay."""
    ours = rope_overrides(args)
    return {_FLAG: _overrides(args.engine.args) | ours} if ours else {}


def check_rope(args: Config, source: str, flags: Mapping[str, Any]) -> None:
    """`flags` are those that a server reports, or those that it will be started with."""
    overrides = rope_overrides(args)
    ours = model_config(args.model) | overrides
    given = _overrides(flags)
    given |= given.get("text_config", {})
    path = flags.get("model_path")
    if rope := {key: value for key, value in given.items() if "rope" in key}:
        is_same = rope.items() <= ours.items() or (len(rope) == 1 and yarn_of(ours) == (yarn_of(rope) or {}))
    elif path == name_and_revision(args.model)[0]:
        is_same = yarn_of(ours) == yarn_of(model_config(args.model))
    elif path and Path(path, "config.json").is_file():
        is_same = yarn_of(ours) == yarn_of(model_config(path))
    else:  # Its model is out of sight.
        is_same = not overrides
    if is_same:
        return
    if overrides:
        raise UsageError(f"for rope_scaling, {source} must have --json-model-override-args '{json.dumps(overrides)}'")
    raise UsageError(
        f"{source} scales its rope in another way than {args.model!r}: "
        "give both the same, by rope_scaling or by the model's config.json"
    )


def _overrides(flags: Mapping[str, Any]) -> dict[str, Any]:
    given = flags.get(_FLAG) or {}
    try:
        return dict(json.loads(given) if isinstance(given, str) else given)
    except (TypeError, ValueError):
        raise UsageError(f"engine.args.{_FLAG} must be a table, or a JSON object") from None
