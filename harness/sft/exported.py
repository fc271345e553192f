"""Reads a line of `harness export`, which may hold several conversations, as rows."""

from typing import Any

from harness.errors import UsageError
from harness.sft.conversation import Row
from harness.state.conversations import SAMPLED, Conversation, is_sampled, sampled_at_the_end
from harness.store.conversations import from_export, is_exported


def as_trained(conversation: Conversation, columns: dict[str, Any]) -> Row:
    """`columns` are the keys that all of a rollout's conversations have in common."""
    return Row.model_validate(columns | {"messages": list(conversation), "tools": conversation.tools})


def rows_of(line: dict[str, Any]) -> list[Row]:
    """Returns a row for each conversation. The last has its text from `messages`, so that an edit there counts."""
    if not is_exported(line.get("conversations")):
        return [Row.model_validate(line)]
    try:
        *earlier, last = from_export(line["conversations"], line.get("tools") or [])
        is_alike = [each["role"] for each in last] == [each["role"] for each in line["messages"]]
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"`conversations` is not as `harness export` writes it: {error!r}") from None
    if is_alike and line.get("sampled_turns") in (None, sampled_at_the_end(last)):
        last[:] = [said | {SAMPLED: is_sampled(each)} for each, said in zip(last, line["messages"], strict=True)]
    elif line["messages"]:
        raise UsageError(
            "`messages` and `sampled_turns` give other turns than the last of `conversations`: to train by those "
            "two alone, remove `conversations`"
        )
    columns = {key: value for key, value in line.items() if key != "conversations"}
    return [as_trained(conversation, columns) for conversation in (*earlier, last)]
