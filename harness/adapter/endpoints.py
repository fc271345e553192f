"""Judges and seats with an endpoint of their own: waited for when down, and never hosted by default."""

import asyncio
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import urlsplit

import verifiers.v1 as vf
from pydantic import BaseModel
from verifiers.v1.dialects import Dialect

from harness.adapter.rejections import CONTEXT_FULL, Fault, PromptTooLong, tells_of_an_overflow
from harness.config.schema import EnvConfig
from harness.engines.protocol import Engine
from harness.errors import UsageError
from harness.runtime.outages import waiting_out
from harness.runtime.redaction import without_secrets

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_MEDIA = ("image", "image_url", "video", "video_url", "audio", "audio_url", "file_url", "image_data", "video_data")
_SCHEMAS = ("parameters", "input_schema")


def falls_back_to_hosted(client: vf.BaseClientConfig, written: str) -> bool:
    """Whether `client` points at Verifiers' hosted service though the config, as `written`, does not."""
    hosted = (urlsplit(client.base_url).hostname or "").endswith("pinference.ai")
    return (hosted or client.base_url == vf.BaseClientConfig().base_url) and client.base_url not in written


def check_judge_is_named(client: vf.BaseClientConfig, env: EnvConfig) -> None:
    if falls_back_to_hosted(client, str(env.extras)):
        raise UsageError("a judge would call Verifiers' hosted service; give it a base_url of its own")


def check_reachable_from(engine: Engine | None, client: vf.BaseClientConfig, who: str) -> None:
    """Keeps a scripted test from an endpoint that may cost money."""
    host = urlsplit(client.base_url).hostname or ""
    if engine and not engine.remote_endpoints and not _LOOPBACK.fullmatch(host):
        raise UsageError(
            f"{who} would call {host} in a scripted test: point it at a mock on loopback, "
            "or give `play` or `ScriptedPolicy` remote_endpoints=True"
        )


def clients_in(value: object, path: str) -> Iterator[tuple[str, vf.BaseClientConfig]]:
    """Every endpoint in a config, with its dotted key."""
    if isinstance(value, vf.BaseClientConfig):
        yield path, value
    elif isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            yield from clients_in(item, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from clients_in(item, path)


def _addresses(value: object, *, is_media: bool = False) -> Iterator[str]:
    """Whatever a request, in any dialect, gives as the place of an image, a sound, a video or a file."""
    if isinstance(value, str) and is_media:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _addresses(item, is_media=is_media)
    elif isinstance(value, dict):
        for key, item in value.items():
            is_table = isinstance(item, dict)
            if not (is_table and key in (*_SCHEMAS, "input")):  # A tool's own fields, or a call's, may have any name.
                names_media = key in _MEDIA or (key == "source" and is_table) or (key == "url" and is_media)
                yield from _addresses(item, is_media=names_media)


class RetryingClient(vf.Client):
    """This client repeats a request while its endpoint is down."""

    def __init__(self, client: vf.Client, may_name: Collection[str] | None = None) -> None:
        """An endpoint fetches what a request names. With `may_name`, no other address gets that far."""
        self._client = client
        self._may_name = may_name
        self.queued_s = 0.0
        """The time that it has waited for the endpoint to come back."""
        self.rejection: Fault | None = None
        """It is set while the agent's latest request is one that overflowed."""

    @property
    def waited_s(self) -> float:
        return self.queued_s

    def _check(self, body: dict[str, Any]) -> None:
        if self._may_name is None:
            return
        if any(not address.startswith("data:") and address not in self._may_name for address in _addresses(body)):
            raise vf.ProviderError("an agent in a box must send its images and files as `data:` URLs", status_code=400)

    async def get_response(self, dialect: Dialect, body: dict[str, Any], *args: Any, **kwargs: Any) -> vf.Response:
        return await self._send(self._client.get_response, dialect, body, *args, **kwargs)

    async def relay(self, dialect: Dialect, body: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return await self._send(self._client.relay, dialect, body, *args, **kwargs)

    async def _send(self, send: Callable[..., Any], dialect: Dialect, body: Any, *args: Any, **kwargs: Any) -> Any:
        self._check(body)
        body = without_secrets(body)
        now = asyncio.get_running_loop().time
        sent_at = []

        def attempt() -> Any:
            sent_at.append(now())
            return send(dialect, body, *args, **kwargs)

        self.rejection = None
        try:
            answer = await waiting_out(f"the endpoint of {body.get('model')}", attempt)
        except vf.ProviderError as error:
            if error.status_code not in (400, 413) or not tells_of_an_overflow(error):
                raise
            self.rejection = Fault(CONTEXT_FULL, str(error))
            raise PromptTooLong(str(error)) from None
        self.rejection = None
        self.queued_s += sent_at[-1] - sent_at[0]
        return answer

    async def relay_aux(self, dialect: Dialect, route: str, body: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._check(body)
        return await self._client.relay_aux(dialect, route, body, *args, **kwargs)
