"""CPU time per model call of an agent that speaks HTTP: our endpoint, against Verifiers' with its training client."""

import asyncio
import gc
import os
import socket
import threading

import aiohttp
import orjson
from aiohttp import web

from e2e.bench.common import apart, cpu_seconds, managing, on_a_jobs_loop, server_process, tool_tokenizer
from e2e.bench.reading import ReaderServer
from harness.runtime.garbage import PLAYING_PACE
from tests.envs.reading_env import passage
from tests.helpers.stock import stock_environment

TURNS, WORDS, CHARACTERS = 40, 70, 975
"""A turn adds about 100 sampled tokens and 300 of a tool's."""
TABLE = {"taskset": {"id": "reading-env", "tools": False}}
AGENT = {"id": "reading-env"}
NUMBERS = {"type": "object", "properties": {"place": {"type": "integer"}, "length": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "files_read", "description": "Read source.", "parameters": NUMBERS}}]


class AgentServer:
    """One long-lived process, which plays a rollout for each request."""

    def __init__(self, *_, **__):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/"

    def __enter__(self):
        app = web.Application()
        app.router.add_post("/", self._play)
        options = {"sock": self._socket, "handle_signals": False, "print": None}
        threading.Thread(target=web.run_app, args=(app,), kwargs=options, daemon=True).start()
        return self

    def __exit__(self, *_):
        pass

    async def _play(self, request):
        job = await request.json()
        messages = [{"role": "user", "content": job["prompt"]}]
        headers = {"Authorization": f"Bearer {job['secret']}", "Content-Type": "application/json"}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
            while True:
                body = orjson.dumps({"model": "m", "messages": messages, "tools": TOOLS})
                async with session.post(f"{job['endpoint']}/chat/completions", data=body) as answer:
                    messages.append((await answer.json())["choices"][0]["message"])
                if not (calls := messages[-1].get("tool_calls")):
                    return web.Response()
                content = passage(**orjson.loads(calls[0]["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": content})


async def measure(play, at_once, rounds):
    """`play(step)` gives each rollout's turns, branches and tokens. The first round warms up."""
    await play(1)
    started = cpu_seconds()
    rollouts = [rollout for step in range(2, 2 + rounds) for rollout in await play(step)]
    spent = cpu_seconds() - started
    assert [rollout[:2] for rollout in rollouts] == [(TURNS, 1)] * at_once * rounds, "not the work asked for"
    return {
        "cpu_ms_per_call": 1000 * spent / len(rollouts) / TURNS,
        "tokens": sum(r[2] for r in rollouts) / len(rollouts),
    }


async def ours(model, url, at_once, rounds):
    settings = {"model": model, "env": TABLE | {"agent": {"harness": AGENT}}, "renderer": {"name": "qwen3"}}
    async with managing(url, at_once, 1 + rounds, **settings) as manager:

        async def play(step):
            samples = (await manager.collect(step, 0)).samples
            assert not samples[0].error, samples[0].error
            return [(len(sample.turns), len(sample.branches), sample.turns[-1].end) for sample in samples]

        return await measure(play, at_once, rounds)


async def stock(model, url, at_once, rounds):
    env, ctx = stock_environment(TABLE, AGENT, model, url)
    tasks = iter(env.taskset)

    async def play(step):
        slots = [slot for _ in range(at_once // 8) for slot in env.slots(next(tasks), 8)]
        traces = [episode.traces[0] for episode in await asyncio.gather(*(env.run_slot(slot, ctx) for slot in slots))]
        return [(trace.num_turns, len(trace.branches), len(trace.branches[0].token_ids)) for trace in traces]

    async with env.serving():
        gc.freeze()  # These two as in our worker.
        gc.set_threshold(*PLAYING_PACE)
        return await measure(play, at_once, rounds)


def compare(tiny):
    size = (8, 1) if tiny else (32, 2)
    with (
        tool_tokenizer() as model,
        server_process(ReaderServer, model, (TURNS - 1, WORDS, CHARACTERS)) as url,
        server_process(AgentServer, None, None) as os.environ["AGENT_URL"],
    ):
        mine = apart(on_a_jobs_loop, ours, model, url, *size)
        if tiny:
            return {"ours": mine}
        theirs = apart(stock, model, url, *size)
    assert abs(mine["tokens"] / theirs["tokens"] - 1) < 0.05, f"not the same work: {mine} {theirs}"
    return {"ratio": theirs["cpu_ms_per_call"] / mine["cpu_ms_per_call"], "ours": mine, "baseline": theirs}
