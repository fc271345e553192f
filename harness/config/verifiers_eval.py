"""Reads a TOML that was written for Verifiers' own eval command."""

import logging
from typing import Any

from harness.config.schema import SamplingConfig

log = logging.getLogger(__name__)

_RENAMED = {"m": "model", "c": "max_in_flight", "max_concurrent": "max_in_flight"}
_GROUP_SIZE = ("num_rollouts", "rollouts_per_example", "group_size", "r")
_IGNORED = ("run", "rich", "push", "verbose", "v", "dry_run", "clean", "serve", "o")
_IGNORED_SAMPLING = ("reasoning_effort", "extra_body", "chat_template_kwargs", "min_p", "seed")


def translate(recipe: dict[str, Any]) -> dict[str, Any]:
    """Rename Verifiers' keys to ours, and name those that mean nothing here."""
    ignored = [key for key in _IGNORED if recipe.pop(key, None) is not None]
    for theirs, ours in _RENAMED.items():
        if theirs in recipe:
            recipe[ours] = recipe.pop(theirs)
    for key in _GROUP_SIZE:
        if key in recipe:
            recipe.setdefault("eval", {})["n_samples"] = recipe.pop(key)
    if isinstance(select := recipe.pop("select", None), dict):
        for short, full in (("n", "limit"), ("s", "shuffle")):
            if short in select:
                select[full] = select.pop(short)
        for env in recipe.get("env", []):
            env["select"] = select
    if isinstance(sampling := recipe.get("sampling"), dict):
        if "max_completion_tokens" in sampling:
            sampling["max_tokens"] = sampling.pop("max_completion_tokens")
        for key in _IGNORED_SAMPLING:
            if key not in SamplingConfig.model_fields and sampling.pop(key, None) is not None:
                ignored.append(f"sampling.{key}")
    if ignored:
        log.warning("ignoring these keys of Verifiers' eval command: %s", ", ".join(ignored))
    return recipe
