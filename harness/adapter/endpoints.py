"""Judges and seats with an endpoint of their own: retried within a bound, and never hosted by default."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import tenacity
import verifiers.v1 as vf
from pydantic import BaseModel

RETRIES = 3


def falls_back_to_hosted(client: vf.BaseClientConfig, written: str) -> bool:
    """Whether `client` points at Verifiers' hosted service though the config, as `written`, does not."""
    hosted = (urlsplit(client.base_url).hostname or "").endswith("pinference.ai")
    return (hosted or client.base_url == vf.BaseClientConfig().base_url) and client.base_url not in written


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


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, vf.ProviderError) and (error.status_code >= 500 or error.status_code in (408, 429))


_retried = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    stop=tenacity.stop_after_attempt(RETRIES + 1),
    wait=tenacity.wait_random_exponential(0.5, 8),
    reraise=True,
)


class RetryingClient(vf.Client):
    def __init__(self, client: vf.Client) -> None:
        self._client = client

    @_retried
    async def get_response(self, *args: Any, **kwargs: Any) -> vf.Response:
        return await self._client.get_response(*args, **kwargs)

    @_retried
    async def relay(self, *args: Any, **kwargs: Any) -> Any:
        return await self._client.relay(*args, **kwargs)

    async def relay_aux(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return await self._client.relay_aux(*args, **kwargs)
