"""One SGLang server, as the harness controls it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any

from harness.engines.sglang.http import Http, ServerError
from harness.engines.sglang.launcher import Process
from harness.models.files import model_config
from harness.runtime.aio import cancel

log = logging.getLogger(__name__)

STRAGGLER_S = 20
"""How long healthy servers wait for one that hangs."""


class ServerState(Enum):
    SERVING = auto()
    BEHIND = auto()
    """Up, but without traffic until the coming update reaches it."""
    RESERVED = auto()
    """Up, and left at the version of an eval, which alone it serves."""
    OUT = auto()
    """Down, or not proved to hold the current weights. Its watcher is recovering it."""
    ABANDONED = auto()


class Server:
    """It has a `process` if the harness started it, and otherwise only a `url`."""

    def __init__(self, http: Http, timeout_s: float, url: str = "", process: Process | None = None) -> None:
        self.url = url
        self.process = process
        self.state = ServerState.SERVING
        self.info: dict[str, Any] = {}
        self._has_released_memory = False
        self._http = http
        self._timeout_s = timeout_s

    @property
    def is_up(self) -> bool:
        return self.state in (ServerState.SERVING, ServerState.BEHIND)

    @property
    def capacity(self) -> int:
        """The tokens that its KV cache holds. It reports those of one replica."""
        return self.info["max_total_num_tokens"] * (self.info.get("dp_size") or 1)

    def dtype(self, model: str) -> str:
        """Returns torch's name for it."""
        dtype = self.info["dtype"]
        if dtype == "auto":  # SGLang takes the model's, but never float32.
            config = model_config(model)
            dtype = "bfloat16" if (config.get("dtype") or config.get("torch_dtype")) == "bfloat16" else "half"
        return {"half": "float16", "float": "float32"}.get(dtype, dtype)

    async def launch(self) -> None:
        assert self.process
        self._has_released_memory = False
        self.url = await self.process.start()
        deadline = asyncio.get_running_loop().time() + self._timeout_s
        while not await self._answers("/ready"):  # /health would generate a token.
            if why := await self.process.failure():
                raise ServerError(f"SGLang did not start: {why}")
            if asyncio.get_running_loop().time() > deadline:
                raise ServerError(f"SGLang did not start in {self._timeout_s:g} s; see engine.startup_timeout_s")
            await asyncio.sleep(0.25)
        await self.inspect()

    async def answers(self) -> bool:
        """It answers during a pause too, in which it is not /ready."""
        return await self._answers("/model_info")

    async def _answers(self, route: str) -> bool:
        try:
            await self._http.call(self.url, route, seconds=10)
        except ServerError:
            return False
        return True

    async def inspect(self) -> None:
        info = await self._http.call(self.url, "/server_info")
        if not isinstance(info, dict) or not info.keys() >= {"max_req_input_len", "max_total_num_tokens"}:
            raise ServerError(f"{self.url} is not an SGLang server")
        self.info = info

    async def label(self) -> str:
        """The weight version that it says it serves."""
        return str((await self._http.call(self.url, "/model_info", seconds=10))["weight_version"])

    async def weights_name(self) -> str:
        """Returns the path and the version of the weights that it says it serves."""
        info = await self._http.call(self.url, "/model_info", seconds=10)
        return f"{info.get('model_path')} {info['weight_version']}"

    async def relabel(self, label: str, *, abort: bool = False) -> None:
        await self.control("/update_weight_version", new_version=label, abort_all_requests=abort)

    async def pause(self) -> None:
        """Running requests are held, and lose their KV cache."""
        await self.control("/pause_generation", mode="retract")

    async def release_memory(self) -> None:
        await self.pause()
        self._has_released_memory = True  # Before the call, which may fail halfway. Resuming too much is harmless.
        await self.control("/release_memory_occupation")

    async def release_memory_or_stop(self) -> None:
        assert self.process
        try:
            async with asyncio.timeout(STRAGGLER_S):
                await self.release_memory()
        except (ServerError, TimeoutError):
            log.warning("stopping the server at %s, which keeps memory that the trainer needs", self.url)
            await self.process.stop()

    async def go_on(self) -> None:
        """Undoes `pause` or `release_memory`, and is harmless after neither."""
        if self._has_released_memory:
            await self.control("/resume_memory_occupation")
            self._has_released_memory = False
        await self.control("/continue_generation")

    async def control(self, route: str, **body: Any) -> Any:
        return await self._http.call(self.url, route, body, admin=True, seconds=self._timeout_s)

    async def checksums(self, names: list[str] | None) -> dict[str, list[str]]:
        """The SHA-256 of each tensor that it holds, by tensor-parallel rank."""
        ranks = (await self.control("/weights_checker", action="raw_checksum", names=names))["ranks"]
        ranks.sort(key=lambda rank: rank["parallelism_info"][0]["tp_rank"])
        return {name: [rank["checksums"][name] for rank in ranks] for name in ranks[0]["checksums"]}


async def on_each(servers: list[Server], act: Callable[[Server], Awaitable[object]]) -> list[ServerError]:
    """On those that are up. One that fails, or lags far behind the first, gets no traffic until it recovers."""
    started = time.monotonic()
    tasks = {asyncio.ensure_future(act(server)): server for server in servers if server.is_up}
    pending = set(tasks)
    try:
        while pending and all(task.exception() for task in tasks if task.done()):
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if pending:
            _, pending = await asyncio.wait(pending, timeout=STRAGGLER_S + time.monotonic() - started)
    finally:
        await cancel(pending)
    errors = []
    for task, server in tasks.items():
        try:
            if task in pending:
                raise ServerError(f"{server.url} did not answer, long after another server had")
            task.result()
        except ServerError as error:
            server.state = ServerState.OUT
            errors.append(error)
            log.warning("a server is out of the pool: %s", error)
    return errors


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
