"""Reads `sft.data` into samples. All of it is read and checked before a model loads."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness.adapter.token_log import TokenLog
from harness.chat.format import ChatFormat, chat_format
from harness.config.schema import Config
from harness.errors import BadImage, UsageError
from harness.models.files import has_vocabulary_of
from harness.models.rope import context_limit
from harness.runtime.error_text import describe
from harness.sft.conversation import Row
from harness.sft.exported import as_trained, rows_of
from harness.sft.tokens import LeftOut, play_back
from harness.state import FATES, RolloutState, Status, conversations_of
from harness.state.compact import token_count, token_ids, trained_count
from harness.state.conversations import TURN, Conversation, marked
from harness.state.rewards import least_to_reach
from harness.store import layout, parquet
from harness.store.export import flags_samples, is_trainable
from harness.store.lineage import warn_of_inherited_steps

log = logging.getLogger(__name__)

_PRUNED = "its messages were not kept; see keep_token_steps"

Entry = tuple[str, Callable[[], RolloutState]]
"""Where an example stands, and how to make it."""


def read_examples(args: Config, data: Path) -> list[RolloutState]:
    chat = chat_format(args)
    context = context_limit(args) or 2**20
    examples = []
    left_out: dict[str, list[str]] = {}  # why -> places
    for place, make in _passing_rollouts(args, chat, data) if data.is_dir() else _lines(args, chat, data):
        try:
            with _blaming(f"{data}, {place}"):
                example = make()
                if max(map(token_count, example.branches)) > context:
                    raise LeftOut(f"its tokens exceed the context of {context:,}")
            example.metadata = {"source": place}
            examples.append(example)
        except LeftOut as why:
            left_out.setdefault(str(why), []).append(place)
    reasons = "".join(f"\n  {len(places)}, such as {places[0]}: {why}" for why, places in left_out.items())
    if not examples:
        nothing = f"it has no training rollout that reaches the pass_threshold, {args.pass_threshold:g}"
        why_not = reasons or (f" {nothing}" if data.is_dir() else " it is empty")
        raise UsageError(f"sft.data: {data} gives nothing to train on:{why_not}")
    if left_out:
        log.warning("%d conversations of %s are left out:%s", sum(map(len, left_out.values())), data, reasons)
    return examples


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except LeftOut:
        raise
    except ValidationError as error:
        fault = max(error.errors(), key=lambda each: len(each["loc"]))  # Of a union, the member that fits best.
        key = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))  # Less the names of unions' members.
        why = f"{key}: {fault['msg']}" if key else fault["msg"].removeprefix("Value error, ")
        raise UsageError(f"{place}: {why}") from None
    except (BadImage, UsageError) as error:
        raise UsageError(f"{place}: {error}") from None
    except Exception as error:  # A template can raise anything.
        raise UsageError(f"{place}: {describe(error)[:300]}") from None


def _lines(args: Config, chat: ChatFormat, path: Path) -> Iterator[Entry]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield f"line {number}", partial(_from_line, args, chat, line)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"sft.data: cannot read {path} as UTF-8 JSON Lines: {error}") from None


def _from_line(args: Config, chat: ChatFormat, line: str) -> RolloutState:
    try:
        row = json.loads(line, parse_constant=lambda _: None)  # pandas fills an empty cell with NaN.
    except ValueError as error:
        raise UsageError(f"each line must be one JSON object: {error}") from None
    if not isinstance(row, dict):
        raise UsageError("each line must be one JSON object")
    if row.get("fate") in FATES:
        _screen_exported(args, row)
    if row.get("messages") is None:
        raise UsageError(f"messages: Field required. Put the conversation there; {', '.join(row):.200} cannot serve")
    return _rendered(chat, rows_of(row))


def _screen_exported(args: Config, row: dict[str, Any]) -> None:
    """An export gives what its run folder would, and beyond that what its flags asked for."""
    fate, reward = row["fate"], row.get("reward")
    if fate in ("failed", "cancelled", "skipped"):
        raise LeftOut(f"its fate is {fate!r}")
    mark = row.get("trainable")  # An export of the last release has none.
    if (fate in ("evaluated", "masked")) if mark is None else not mark:
        raise LeftOut(f"its fate is {fate!r}, and it is not marked trainable; `harness export --fate {fate}` does so")
    if reward is not None and not row.get("selected_by_reward") and not _passes(args, reward):
        raise LeftOut(f"its reward is below the pass_threshold, {args.pass_threshold:g}")
    if not (row.get("messages") or row.get("conversations")):
        raise LeftOut(_PRUNED)


def _passes(args: Config, reward: float | None) -> bool:
    return reward is not None and reward >= least_to_reach(args.pass_threshold)


def _rendered(chat: ChatFormat, rows: list[Row]) -> RolloutState:
    """Makes one example of a rollout's conversations."""
    status = rows[-1].others.get("status")
    if status in (Status.FAILED, Status.ABORTED):
        raise LeftOut(f"its status is '{status}'")
    if not any(row.replies for row in rows):
        if rows[-1].sampled_turns == 0:
            raise LeftOut("the model took no turn in it")
        raise UsageError("it has no assistant message to train")
    if not (rows := [row for row in rows if row.trained]):
        raise LeftOut("its marks say that none of it is trained")
    ends = [
        each.others.get("finish_reason") for row in rows for each in (row, *(row.messages[at] for at in row.trained))
    ]
    if status == Status.TRUNCATED or "length" in ends:
        raise LeftOut("it was truncated, and a reply that was cut short would be trained as a whole one")
    tokens = TokenLog()
    example = RolloutState(branches=tokens.branches, turns=tokens.turns)
    for row in rows:
        if (trained := row.trained)[0] == 0:
            raise UsageError("it begins with an assistant message, which has no prompt")
        messages = row.wire_messages()
        if chat.config.enable_thinking is False:
            messages = [{key: value for key, value in each.items() if key != "reasoning_content"} for each in messages]
        example.messages = messages
        example.tools = row.wire_tools() or []
        example.conversations.append(Conversation(marked(messages, trained, len(tokens.turns)), example.tools))
        play_back(_thinking_as(chat, row.enable_thinking), messages, row.wire_tools(), trained, tokens)
    return example


def _thinking_as(chat: ChatFormat, wanted: bool | None) -> ChatFormat:
    if wanted is None or wanted == chat.config.enable_thinking:
        return chat
    if chat.config.enable_thinking is not None:
        raise UsageError("its enable_thinking contradicts renderer.enable_thinking: remove one of them")
    return chat.with_thinking(wanted)


def _passing_rollouts(args: Config, chat: ChatFormat, run: Path) -> Iterator[Entry]:
    """A training run's evals stay held out. A folder of `harness eval` has nothing else."""
    mode, asked_fates = ("eval", ["evaluated"]) if layout.is_an_eval(run) else ("train", [])
    same_ids = (run / "tokenizer.json").exists() and has_vocabulary_of(args.model, run / "tokenizer.json")
    run_flags_samples = flags_samples(run)
    warn_of_inherited_steps(run)
    for part in layout.parts(run):
        for sample in parquet.read(part, needs_tokens=False) if part.mode == mode else ():
            if is_trainable(sample, run_flags_samples, asked_fates) and _passes(args, sample.reward):
                yield f"step {sample.step}, rollout {sample.index}", partial(_from_rollout, chat, sample, same_ids)


def _from_rollout(chat: ChatFormat, sample: RolloutState, same_ids: bool) -> RolloutState:
    """The very tokens that were sampled, if this model would have been prompted with them."""
    if not (sample.branches or sample.messages):
        raise LeftOut(_PRUNED)
    try:
        rows = [as_trained(each, {"status": sample.status}) for each in conversations_of(sample)]
    except ValidationError:  # A rollout function may store anything, and its tokens may still serve.
        rows = []
    rows = [row for row in rows if row.trained]
    lacks_schemas = not any(row.tools for row in rows) and any(each.tool_calls for row in rows for each in row.messages)
    can_render = bool(rows) and not lacks_schemas
    has_tokens = same_ids and any(map(trained_count, sample.branches))
    if has_tokens and _sees_alike(chat, sample) and (not can_render or _opens_alike(chat, rows, sample)):
        kept = ("branches", "turns", "messages", "tools", "conversations")
        example = RolloutState(**{name: getattr(sample, name) for name in kept})
        for branch in example.branches:
            branch.streams = {}
    elif lacks_schemas:
        raise UsageError("its tokens are another tokenizer's, and its tools' schemas were not stored")
    elif not can_render:
        raise LeftOut("it has neither a reply nor tokens of this tokenizer")
    else:
        example = _rendered(chat, rows)
    example.env = sample.env
    example.task = sample.task
    return example


def _sees_alike(chat: ChatFormat, sample: RolloutState) -> bool:
    """Other `[vision]` settings make other tokens of an image."""
    for picture in {picture for branch in sample.branches for picture in branch.pictures}:
        expansion = chat.image_encoder.processor().expansion(picture.url)
        if (len(expansion.ids), expansion.width) != (picture.end - picture.start, picture.width):
            return False
    return True


def _opens_alike(chat: ChatFormat, rows: list[Row], sample: RolloutState) -> bool:
    """Models with one vocabulary may still differ in their templates."""
    first = min(rows, key=lambda row: row.messages[row.trained[0]].others.get(TURN) or 0)
    prompt = chat.prompt_now(first.wire_messages()[: first.trained[0]], first.wire_tools()).ids.tolist()
    return any(token_ids(branch)[: len(prompt)].tolist() == prompt for branch in sample.branches)
