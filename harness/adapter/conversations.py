"""Reads a run's conversations out of Verifiers' graph of messages, which has a path for each."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.clients.train import tool_to_wire
from verifiers.v1.dialects.chat import message_to_wire, parse_tools

from harness.runtime.redaction import without_secrets
from harness.state.conversations import SAMPLED, Conversation, Message, sampled, unmarked


def conversations_in(trace: vf.Trace, originals: Mapping[int, vf.AssistantMessage]) -> list[Conversation]:
    """`originals` are the replies that the agent got in another form, by node. Each ends a conversation of its own."""
    nodes = trace.nodes
    wires = [_wire(node.message) for node in nodes]
    as_given = [wire | {SAMPLED: False} for wire in wires]
    turns = dict(zip((number for number, node in enumerate(nodes) if node.sampled), itertools.count()))
    unmarked_turns = {number: turn for number, turn in turns.items() if number not in originals}
    parents = {node.parent for node in nodes}
    schemas: dict[int, list[dict[str, Any]]] = {}

    def ending_at(last: int | None, root: int) -> Conversation:
        messages = []
        while last is not None:
            turn = unmarked_turns.pop(last, None)
            messages.append(as_given[last] if turn is None else sampled(wires[last], turn))
            root, last = last, nodes[last].parent
        if root not in schemas:
            schemas[root] = list(map(_schema, nodes[root].tools))
        return Conversation(reversed(messages), schemas[root])

    found = []
    for number in reversed(range(len(nodes))):  # The latest conversation is the first to mark its replies.
        if number not in parents:
            found.append(ending_at(number, number))
        if number in originals:
            found.append(ending_at(nodes[number].parent, number))
            found[-1].append(sampled(_wire(originals[number]), turns[number]))
    return found[::-1]


def messages_by_node(
    conversations: list[Conversation], parents: list[int | None], originals: Collection[int]
) -> tuple[list[Message], dict[int, list[dict[str, Any]]]]:
    """Undoes `conversations_in`. Returns each node's message, and each root's tools."""
    messages: dict[int, Message] = {}
    tools = {}
    inner = set(parents)
    remaining = iter(conversations)
    for leaf in range(len(parents)):
        if leaf in originals:
            next(remaining, None)
        if leaf not in inner:
            conversation = next(remaining, Conversation())
            node: int | None = leaf
            for message in reversed(conversation):
                if node is None or node in messages:
                    break
                messages[node] = unmarked(message)
                if parents[node] is None:
                    tools[node] = conversation.tools
                node = parents[node]
    return [messages.get(node, {}) for node in range(len(parents))], tools


def tools_of(schemas: list[dict[str, Any]]) -> list[vf.Tool]:
    return parse_tools(schemas) or []


def _wire(message: vf.Message) -> Message:
    return without_secrets(message_to_wire(message))


def _schema(tool: vf.Tool) -> dict[str, Any]:
    """Only with a chat endpoint can it be another than a plain function."""
    return tool_to_wire(tool) if tool.type == "function" and not tool.namespace else tool.model_dump(exclude_none=True)
