"""One SGLang server, as the harness controls it."""

import asyncio
import time
from enum import Enum, auto
from typing import Any

from harness.engines.sglang.http import Http, ServerError
from harness.engines.sglang.launcher import Process
from harness.models.files import model_config


class Standing(Enum):
    SERVING = auto()
    BEHIND = auto()
    """Up, but without traffic until the coming update reaches it."""
    OUT = auto()
    """Down, or not proved to hold the current weights. Its watcher is mending it."""
    ABANDONED = auto()


class Server:
    """It has a `process` if the harness started it, and otherwise only a `url`."""

    def __init__(self, http: Http, timeout_s: float, url: str = "", process: Process | None = None) -> None:
        self.url = url
        self.process = process
        self.standing = Standing.SERVING
        self.info: dict[str, Any] = {}
        self._http = http
        self._timeout_s = timeout_s

    @property
    def is_up(self) -> bool:
        return self.standing in (Standing.SERVING, Standing.BEHIND)

    def dtype(self, model: str) -> str:
        """By torch's name for it."""
        dtype = self.info["dtype"]
        if dtype == "auto":  # SGLang takes the model's, but never float32.
            config = model_config(model)
            dtype = "bfloat16" if (config.get("dtype") or config.get("torch_dtype")) == "bfloat16" else "half"
        return {"half": "float16", "float": "float32"}.get(dtype, dtype)

    async def launch(self) -> None:
        assert self.process
        self.url = await self.process.start()
        deadline = time.monotonic() + self._timeout_s
        while not await self.answers():
            if why := await self.process.failure():
                raise ServerError(f"SGLang did not start: {why}")
            if time.monotonic() > deadline:
                raise ServerError(f"SGLang did not start in {self._timeout_s:g} s; see engine.startup_timeout_s")
            await asyncio.sleep(0.25)
        await self.inspect()

    async def answers(self) -> bool:
        """By /ready, because /health generates a token and does not answer during a pause."""
        try:
            await self._http.call(self.url, "/ready", seconds=10)
        except ServerError:
            return False
        return True

    async def inspect(self) -> None:
        info = await self._http.call(self.url, "/server_info")
        if not isinstance(info, dict) or "max_req_input_len" not in info:
            raise ServerError(f"{self.url} is not an SGLang server")
        self.info = info

    async def label(self) -> str:
        """The weight version that it says it serves."""
        return str((await self._http.call(self.url, "/model_info", seconds=10))["weight_version"])

    async def control(self, route: str, **body: Any) -> Any:
        return await self._http.call(self.url, route, body, admin=True, seconds=self._timeout_s)

    async def checksums(self, names: list[str] | None) -> dict[str, list[str]]:
        """The SHA-256 of each tensor that it holds, by tensor-parallel rank."""
        ranks = (await self.control("/weights_checker", action="raw_checksum", names=names))["ranks"]
        ranks.sort(key=lambda rank: rank["parallelism_info"][0]["tp_rank"])
        return {name: [rank["checksums"][name] for rank in ranks] for name in ranks[0]["checksums"]}


async def find_workers(http: Http, url: str) -> list[str]:
    """The servers behind a router, which passes on no control call; or `url` itself."""
    try:
        listed = await http.call(url, "/workers")
    except ServerError as error:
        if error.status is None:
            raise
        return [url]
    workers = listed.get("workers") if isinstance(listed, dict) else None
    if not workers:
        raise ServerError(f"{url} lists no workers")
    return [worker["url"].rstrip("/") for worker in workers]
