"""A server that speaks SGLang's protocol and says what it is told to. For speed, and for faults."""

import asyncio
import hashlib
import itertools
import json
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import orjson
from aiohttp import web

from harness.config.schema import VisionConfig
from harness.engines.protocol import Generation
from harness.errors import EngineError
from harness.models.files import eos_token_ids, model_folder
from harness.models.vision.encoder import ImageEncoder
from harness.testing.policy import Replies, Script, logprob_of

_PARAMETERS = {
    *("max_new_tokens", "temperature", "top_p", "top_k", "stop", "stop_token_ids", "sampling_seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _error(message: str, status: int = 400) -> web.Response:
    return _json({"error": {"message": message}}, status)


def _checksums(folder: Path) -> dict[str, str]:
    """Hashes the tensors as they are on disk. SGLang joins some of them."""
    sums = {}
    for file in folder.glob("*.safetensors"):
        raw = memoryview(file.read_bytes())
        size = int.from_bytes(raw[:8], "little")
        for name, entry in json.loads(bytes(raw[8 : 8 + size])).items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                sums[name] = hashlib.sha256(raw[8 + size :][start:end]).hexdigest()
    return sums


def _extras(body: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
    """What a request asks for besides its reply. A scripted token was the only one to choose from."""
    meta: dict[str, Any] = {}
    if body.get("return_sampling_mask"):
        meta["output_token_sampling_mask"] = [[token] for token in tokens]
        meta["output_token_sampling_logprobs"] = [0.0] * len(tokens)
    if "logprob_start_len" in body:
        first, *rest = body["input_ids"][body["logprob_start_len"] :]
        meta["input_token_logprobs"] = [[None, first, None], *([logprob_of(token), token, None] for token in rest)]
        if asked := body.get("token_ids_logprob"):
            meta["input_token_ids_logprobs"] = [None, *[[[logprob_of(each), each, None] for each in asked]] * len(rest)]
    return meta


class ScriptedServer:
    """Serves on loopback, from a thread, inside `with`. `replies` are as for `ScriptedPolicy`.

    `fault(request)` may answer a /generate request with "error", "reset", "hang", "abort" or "garbled".
    Its logprobs are made up, so a run that trains on them needs a large `trainer.max_logprob_gap`.
    """

    cache_tokens = 2**40
    """What it reports as the size of its cache."""

    def __init__(
        self,
        model: str,
        replies: Replies,
        *,
        admin_key: str | None = None,
        context_length: int = 2**20,
        seconds_per_token: float = 0.0,
        fault: Callable[[dict[str, Any]], str | None] | None = None,
    ) -> None:
        self._script = Script(model, replies)
        self._image_encoder = ImageEncoder(model, VisionConfig(enabled=True, max_images=2**20))
        self._eos_ids = eos_token_ids(model)
        self._admin_key = admin_key
        self._context = context_length
        self._seconds_per_token = seconds_per_token
        self._fault = fault
        self._label = "default"
        self._weights = model_folder(model)
        self._sums: dict[str, str] | None = None
        self._running: dict[str, asyncio.Event] = {}  # Each is set to abort its request.
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(self._app(), handler_cancellation=True, shutdown_timeout=0.05, keepalive_timeout=5)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

        async def start() -> None:
            await self._runner.setup()
            await web.SockSite(self._runner, self._socket, backlog=4096).start()

        asyncio.run_coroutine_threadsafe(start(), self._loop).result(30)
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result(30)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(30)
            self._loop.close()

    def _app(self) -> web.Application:
        app = web.Application(client_max_size=2**30)
        app.router.add_post("/generate", self._generate)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_get("/{route:ready|health|model_info|server_info}", self._info)
        app.router.add_post("/{route}", self._control)
        return app

    async def _info(self, request: web.Request) -> web.Response:
        if request.match_info["route"] == "ready" and not self._unpaused.is_set():
            return web.Response(status=503)
        return _json(
            {
                "weight_version": self._label,
                "max_req_input_len": self._context,
                "max_total_num_tokens": self.cache_tokens,
                "dtype": "float32",
                "device": "cpu",
                "tp_size": 1,
            }
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        return _json({"text": self._script.tokenizer.batch_decode((await request.json())["tokens"])})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        if "image_data" in body:
            try:
                body["input_ids"] = self._image_encoder.expand_now(body["input_ids"], body["image_data"]).ids.tolist()
            except ValueError as error:
                return _error(str(error))
        prompt = body["input_ids"]
        params = body.get("sampling_params", {})
        budget = params.get("max_new_tokens", 128)
        if "logit_bias" in params:  # Only the search for a teacher's stop ids sends it, with one id.
            token = int(*params["logit_bias"])
            reason = {"type": "stop", "matched": token} if token in self._eos_ids else {"type": "length"}
            return _json({"meta_info": {"finish_reason": reason}})
        if unknown := params.keys() - _PARAMETERS:
            return _error(f"unknown sampling parameters {sorted(unknown)}")
        if len(prompt) + budget > self._context:
            return _error("Requested token count exceeds the model's maximum context length.")
        if body.get("return_sampling_mask") and params.get("top_k", -1) < 1:
            return _error("return_sampling_mask requires a finite top_k")
        fault = self._fault(body) if self._fault else None
        if fault == "error":
            return web.Response(status=500, text="Internal Server Error")
        if fault == "reset" and request.transport:
            request.transport.abort()
            return web.Response()
        try:
            reply = self._script.generate(
                prompt,
                params.get("sampling_seed") or 0,
                budget,
                params.get("stop") or (),
                params.get("stop_token_ids") or (),
            )
        except EngineError as error:
            return _error(str(error))
        rid = body.get("rid") or str(id(request))
        labels: list[str] = []  # The weight version of each token given so far.
        aborted = self._running[rid] = asyncio.Event()
        try:
            await (aborted.wait() if fault == "hang" else self._queue(body))
            for _ in reply.tokens[: len(reply.tokens) // 2 if fault == "abort" else None]:
                if self._seconds_per_token:
                    await asyncio.sleep(self._seconds_per_token)
                await self._unpaused.wait()
                if aborted.is_set():
                    break
                labels.append(self._label)
        finally:
            del self._running[rid]
        answer = self._answer(rid, reply, labels)
        answer["meta_info"] |= _extras(body, answer["output_ids"])
        if body.get("return_prompt_token_ids"):
            answer["prompt_token_ids"] = prompt
        return web.Response(body=orjson.dumps(answer)[:-9]) if fault == "garbled" else _json(answer)

    async def _queue(self, body: dict[str, Any]) -> None:
        """Where a subclass makes a request wait."""

    def _answer(self, rid: str, reply: Generation, labels: list[str]) -> dict[str, Any]:
        tokens = reply.tokens[: len(labels)]
        spans: list[dict[str, Any]] = []
        for label, run in itertools.groupby(labels):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": label, "start": start, "end": start + len(list(run))})
        meta: dict[str, Any] = {
            "id": rid,
            "finish_reason": {"type": reply.finish_reason if tokens == reply.tokens else "abort"},
        }
        if tokens:
            logprobs = [[logprob, token, None] for logprob, token in zip(reply.logprobs, tokens, strict=False)]
            meta |= {
                "output_token_logprobs": logprobs,
                "weight_versions": spans,
                "weight_version": labels[-1],
            }
        return {"output_ids": tokens, "meta_info": meta}

    async def _control(self, request: web.Request) -> web.Response:
        if self._admin_key is None:
            return _json({"error": "Forbidden"}, 403)
        if request.headers.get("Authorization") != f"Bearer {self._admin_key}":
            return _json({"error": "Unauthorized"}, 401)
        body = await request.json()
        match request.match_info["route"]:
            case "abort_request":
                if body.get("abort_all") or body.get("rid"):
                    self._abort("" if body.get("abort_all") else body["rid"])
            case "pause_generation":
                self._unpaused.clear()
            case "continue_generation":
                self._unpaused.set()
            case "update_weight_version":
                self._label = body["new_version"]
                if body.get("abort_all_requests", True):
                    self._abort("")
            case "update_weights_from_disk":
                return self._update(Path(body["model_path"]), body.get("weight_version") or self._label)
            case "weights_checker":
                sums = self._sums = self._sums or _checksums(self._weights)
                held = {name: sums[name] for name in body.get("names") or sums}
                return _json({"success": True, "ranks": [{"checksums": held, "parallelism_info": [{"tp_rank": 0}]}]})
            case _:
                return _error("Not Found", 404)
        return _json({"success": True})

    def _abort(self, prefix: str) -> None:
        for rid, aborted in self._running.items():
            if rid.startswith(prefix):
                aborted.set()

    def _update(self, folder: Path, label: str) -> web.Response:
        if not any(folder.glob("*.safetensors")):
            return _json({"success": False, "message": f"no weights in {folder}"}, 400)
        self._sums = _checksums(folder)
        self._label = label
        return _json({"success": True})
