"""Reads the few rollouts that a page shows, each with all its turns.

Formats 1 and 2 kept only a rollout's last conversation as messages, which may begin with a summary. The turns before
that are decoded from its tokens.
"""

import itertools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from harness.jobs.compare.stored_eval import StoredEval
from harness.state import RolloutState
from harness.state.compact import token_ids
from harness.state.conversations import TURN, Conversation, given, is_sampled, sampled
from harness.state.rewards import is_scored
from harness.store import layout, parquet
from harness.view.query import BadRequest
from harness.view.run import tokenizer_of
from harness.view.transcript import opening_of

_DECODED = "prompt, decoded from its tokens"


def members_of(part: layout.Part, group_index: int | None) -> list[RolloutState]:
    samples = list(parquet.read(part, only_group=group_index, with_images=False, needs_tokens=False))
    if not samples:
        raise BadRequest(404, f"Step {part.step} has no group {group_index}.")
    for sample in samples:
        if 0 < _turns_without_messages(sample) <= len(sample.turns) and (part.run / "tokenizer.json").exists():
            sample.conversations[:0] = _decoded(part.run, sample)
    return samples


def openings_of(stored: StoredEval, groups: Collection[int | None]) -> dict[int | None, str]:
    """Returns the last words of each group's opening prompt."""
    found = {}
    for sample in parquet.read_one_of_each(stored.part, stored.samples, groups):
        if _turns_without_messages(sample):
            sample = next(each for each in members_of(stored.part, sample.group_index) if each.index == sample.index)
        found[sample.group_index] = opening_of(sample)
    return found


def merit(sample: RolloutState) -> float:
    """Orders rollouts by their reward. One without a score comes first."""
    return (sample.reward or 0) if is_scored(sample) else -math.inf


def _turns_without_messages(sample: RolloutState) -> int:
    turns = (message.get(TURN) for each in sample.conversations for message in each if is_sampled(message))
    return min((turn for turn in turns if isinstance(turn, int)), default=0)


def _decoded(run: Path, sample: RolloutState) -> list[Conversation]:
    conversations = []
    lacking = enumerate(sample.turns[: _turns_without_messages(sample)])
    for branch, turns in itertools.groupby(lacking, lambda each: each[1].branch):
        ids = token_ids(sample.branches[branch]).tolist()
        conversation, start = Conversation(), 0
        for number, turn in turns:
            prompt, reply = tokenizer_of(run).decode_batch([ids[start : turn.start], ids[turn.start : turn.end]])
            opening = _task_prompt(sample) if number == 0 else []
            conversation += map(given, opening or [{"role": _DECODED, "content": prompt.strip()}])
            conversation.append(sampled({"role": "assistant", "content": reply}, number))
            start = turn.end
        conversations.append(conversation)
    return conversations


def _task_prompt(sample: RolloutState) -> list[Any]:
    """Format 1 has no task data, and a task may have no prompt."""
    prompt, system = sample.task_data.get("prompt"), sample.task_data.get("system_prompt")
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return [{"role": "system", "content": system}] * bool(system) + messages if prompt else []
