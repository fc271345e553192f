"""Conversations of any length, as rows of `sft.data`."""

KINDS = ("words", "calls", "thoughts", "thoughts and calls")
TOOL = {
    "name": "look",
    "description": "Looks.",
    "parameters": {"type": "object", "properties": {"at": {"type": "integer"}}},
}


def long_conversation(turns, kind, first=0):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Start here, please."}]
    for turn in range(first, first + turns):
        reply = {"role": "assistant", "content": f"Answer {turn:06}:" + " some words of a reply" * 5}
        answer = {"role": "user", "content": f"Question {turn:06}:" + " more text here" * 15}
        if "thoughts" in kind:
            reply["reasoning_content"] = f"Thought {turn:06}:" + " thinking about it" * 5
        if "calls" in kind and turn < first + turns - 1:
            reply["tool_calls"] = [{"function": {"name": "look", "arguments": {"at": 100_000 + turn}}}]
            answer["role"] = "tool"
        messages += [reply, answer]
    return {"messages": messages[:-1], "tools": [TOOL] if "calls" in kind else None}
