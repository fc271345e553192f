"""Keeps secrets out of the run folder, the trackers and the terminal.

A config is written down through `redact`. Its secrets are also remembered, for the whole process, so that `scrub`
can take them out of any text that quotes them, such as an endpoint's error.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "<redacted>"
MIN_LENGTH = 6
"""Shorter values are placeholders, and would match other text by chance."""

_SECRET_NAME = re.compile(
    r"(^|_|api|access|auth|private|secret)"
    r"(key|token|secret|password|passwd|passphrase|credential|authorization|auth|cookie)s?(_?\d+)?$"
)
# "key" and "token" are also everyday words of datasets and tokenizers.
_DATA_NAME = re.compile(
    r"(^|_)(answer|column|context|data|field|group|id|image|info|input|label|messages?|metadata|metric|output|problem"
    r"|prompt|question|response|reward|solution|sort|split|target|task|text)_keys?$"
    r"|(^|_)(bos|end|eos|mask|max|min|num|pad|sep|special|start|stop|unk|batch)(_[a-z]+)?_tokens?$"
    r"|^(keys|tokens)$"
)
_SECRET_TABLES = ("headers", "env")
"""Any of their values may be a secret, whatever it is called."""

_URL = re.compile(r"\b[a-z][a-z0-9+]{1,15}://[^\s\"'<>]+")
_URL_PARTS = re.compile(r"(?<=://)(?P<login>[^/?#]+)(?=@)|(?<=[?&])(?P<name>[^=&#]+)=(?P<value>[^&#]+)")

_remembered: tuple[str, ...] = ()
"""Longest first, so that a secret which holds another goes whole."""


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _DATA_NAME.search(words)


def _in_urls(text: str, hide: Callable[[str], str], *, whole_query: bool) -> str:
    """Pass each URL's login through `hide`, and its query's values: all, or those named like a secret."""

    def in_part(part: re.Match[str]) -> str:
        if part["login"]:
            return hide(part["login"])
        if whole_query or _is_secret_name(part["name"]):
            return f"{part['name']}={hide(part['value'])}"
        return part[0]

    return _URL.sub(lambda url: _URL_PARTS.sub(in_part, url[0]), text)


def _in_config(value: Any, hide: Callable[[str], str], *, secret: bool = False) -> Any:
    """A copy of `value` without unset keys, in which each secret has passed through `hide`."""
    if isinstance(value, Mapping):
        return {
            name: _in_config(item, hide, secret=secret or _holds_secrets(str(name), item))
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple):
        return [_in_config(item, hide, secret=secret) for item in value if item is not None]
    if isinstance(value, str):
        return hide(value) if secret else _in_urls(value, hide, whole_query=True)
    if secret and isinstance(value, int) and len(str(value)) >= MIN_LENGTH:  # A flag reads digits as a number.
        return hide(str(value))
    return value


def _holds_secrets(name: str, value: object) -> bool:
    if isinstance(value, int) and name.endswith("s"):  # A count, such as `think_tokens`.
        return False
    return _is_secret_name(name) or (name in _SECRET_TABLES and isinstance(value, Mapping))


def redact(config: Mapping[str, Any]) -> dict[str, Any]:
    """A dumped config as it may be stored."""
    return _in_config(config, lambda secret: REDACTED)


def remember_secrets(config: Mapping[str, Any]) -> None:
    """Those in a dumped config, in the variables that it names, and in variables that are named like one."""
    global _remembered
    found = set(_remembered)

    def note(secret: str) -> str:
        # An error may quote a login's password or a header's token alone, and may escape either.
        bare = re.sub(r"^(Bearer |Basic |Token |[^:/\s]*:(?!//))", "", secret)
        for text in (secret, bare):
            found.update((text, quote(text, safe=""), unquote(text), repr(text)[1:-1]))
        return secret

    _in_config(config, note)
    _in_config(os.environ, note)
    for variable in _variables_named(config):
        note(os.environ.get(variable, ""))
    _remembered = tuple(sorted((text for text in found if len(text) >= MIN_LENGTH), key=len, reverse=True))


def _variables_named(value: object, *, names_one: bool = False) -> list[str]:
    if isinstance(value, Mapping):
        return [
            variable
            for name, item in value.items()
            for variable in _variables_named(item, names_one=names_one or str(name).endswith(("_key_var", "_env")))
        ]
    if isinstance(value, list | tuple):
        return [variable for item in value for variable in _variables_named(item, names_one=names_one)]
    return [value] if names_one and isinstance(value, str) else []


def scrub(text: str) -> str:
    """`text` without any secret that is remembered, or that stands in a URL. Call it before cutting a text short."""
    for secret in _remembered:
        text = text.replace(secret, REDACTED)
    return _in_urls(text, lambda secret: REDACTED, whole_query=False) if "://" in text else text
