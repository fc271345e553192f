"""Images as messages hold them: data URLs, in parts of OpenAI's form."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from harness.errors import BadImage

_HEAD = re.compile(r"data:[^,]{0,200};base64,")


def is_data_url(text: str) -> bool:
    return _HEAD.match(text) is not None and text.isascii()


def base64_of(url: str) -> str:
    if not is_data_url(url):  # It is not quoted, as it may hold a key.
        raise BadImage("an image must be a base64 `data:` URL: no address is fetched, and no file is read")
    return url.partition(",")[2]


def digest_of(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()


def image_urls(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
