"""`harness export`: stored rollouts as JSON Lines, which `harness sft` and other trainers read."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.state import RolloutState, conversations_of
from harness.state.conversations import sampled_at_the_end
from harness.state.rewards import UNGRADED, is_scored, least_to_reach
from harness.store import layout, parquet
from harness.store.conversations import for_export
from harness.store.journal import read_unfinished
from harness.store.json_text import to_json
from harness.store.lineage import warn_of_inherited_steps

log = logging.getLogger(__name__)

_FIELDS = (
    *("step", "env", "task", "group_index", "index", "episode", "agent", "status", "cause", "error", "fate"),
    *("reward", "rewards", "metrics", "advantage", "metadata", "task_data"),
)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What is left empty lets all through."""

    steps: Sequence[range] = ()
    envs: Sequence[str] = ()
    fates: Sequence[str] = ()
    min_reward: float | None = None
    max_reward: float | None = None

    def has_step(self, step: int) -> bool:
        return not self.steps or any(step in steps for steps in self.steps)

    def has(self, sample: RolloutState) -> bool:
        reward = math.nan if sample.reward is None else sample.reward
        return (
            (not self.envs or sample.env in self.envs)
            and (not self.fates or sample.fate in self.fates)
            and (self.min_reward is None or reward >= least_to_reach(self.min_reward))
            and (self.max_reward is None or -reward >= least_to_reach(-self.max_reward))
        )


def flags_samples(run: Path) -> bool:
    stored = layout.read_config(run)
    return bool(stored.get("rollout_sample_filter_path") or stored["trainer"].get("mask_truncated"))


def is_trainable(sample: RolloutState, run_flags_samples: bool, asked_fates: Sequence[str]) -> bool:
    """Says whether a rollout may be imitated, if its reward is high enough. A failed one never may."""
    if not is_scored(sample) or UNGRADED in sample.metadata:
        return False
    if sample.fate in asked_fates:
        return True
    if run_flags_samples:  # A group that was rejected never came before the filter.
        return sample.fate in ("trained", "tied")
    return sample.fate not in ("evaluated", "masked") and not sample.remove_sample


def as_row(sample: RolloutState) -> dict[str, Any]:
    """Returns its text, in the keys that `harness sft` reads."""
    held = conversations_of(sample)
    return {
        "messages": sample.messages,
        "tools": sample.tools,
        "sampled_turns": sampled_at_the_end(held[-1]) if held else 0,
        "conversations": for_export(held, sample.tools),
    }


def export(run: Path, selection: Selection) -> Iterator[bytes]:
    parts = [part for part in layout.parts(run) if selection.has_step(part.step)]
    warn_of_inherited_steps(run)
    run_flags_samples = flags_samples(run)
    by_reward = selection.min_reward is not None or selection.max_reward is not None
    envs: set[str | None] = set()
    printed = without_messages = 0
    unfinished = read_unfinished(run) if selection.has_step(0) and not layout.parts(run) else []
    for part in parts or (None,):
        summaries = parquet.read_summary(part) if part else unfinished
        envs.update(sample.env for sample in summaries)
        if not any(map(selection.has, summaries)):
            continue
        for sample in filter(selection.has, parquet.read(part, needs_tokens=False) if part else unfinished):
            printed += 1
            without_messages += bool(part and not part.tokens.exists())
            marks = {
                "trainable": is_trainable(sample, run_flags_samples, selection.fates),
                "selected_by_reward": by_reward,
            }
            yield _line({name: getattr(sample, name) for name in _FIELDS} | marks | as_row(sample))
    if parts and (unknown := set(selection.envs) - envs):
        raise UsageError(f"those steps of {run} have no environment {min(unknown)!r}, only {sorted(map(str, envs))}")
    if without_messages:
        log.warning("%d of %d rollouts no longer have their messages; see keep_token_steps", without_messages, printed)
    if not printed:
        log.warning("no rollout of %s matches", run)


def _line(record: dict[str, Any]) -> bytes:
    """NaN becomes null, as JSON has no word for it. Half a surrogate pair becomes its escape."""
    strict = json.loads(to_json(record), parse_constant=lambda _: None)
    return json.dumps(strict, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
