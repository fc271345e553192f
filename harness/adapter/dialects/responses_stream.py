"""A finished response, as the events in which OpenAI would have streamed it."""

from collections.abc import Iterator

from harness.adapter.dialects.exchange import event
from harness.adapter.dialects.fields import Json

_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}


def stream_events(response: Json) -> list[bytes]:
    head: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    events = [
        ("created", {"response": head}),
        ("in_progress", {"response": head}),
        *(each for index, item in enumerate(response["output"]) for each in _item_events(index, item)),
        (response["status"], {"response": response}),
    ]
    return [event(f"response.{kind}", sequence_number=number, **data) for number, (kind, data) in enumerate(events)]


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    place = {"output_index": index, "item_id": item["id"]}
    key = _CALL_TEXTS.get(item["type"])
    empty: Json = {key: ""} if key else {"content": []}
    yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
    if key:
        yield f"{item['type']}_{key}.delta", place | {"delta": item[key]}
        yield f"{item['type']}_{key}.done", place | {key: item[key], "name": item["name"]}
    for number, part in enumerate(item.get("content", ())):
        within = place | {"content_index": number}
        yield "content_part.added", within | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", within | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", within | {"text": part["text"], "logprobs": []}
        yield "content_part.done", within | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
