"""CPU time per model call, from the manager down, when one dimension grows tenfold. With compaction, also space."""

import asyncio
import contextlib
import functools
import gc
import tempfile
import time
from pathlib import Path

import psutil

from e2e.bench.common import apart, cpu_seconds, peak_mb, server_process, tool_tokenizer
from harness.store import parquet
from harness.store.layout import Part
from harness.testing import ScriptedServer
from tests.helpers.support import SMOL, config, probe, task_source

BASE = {"turns": 2, "in_flight": 400, "tasks": 1000, "steps": 5, "thinks": False, "compacts": False}
PAIRS = {
    "turns": ({"turns": 10, "in_flight": 64, "steps": 10}, {"turns": 100, "in_flight": 64, "steps": 1}),
    "in_flight": ({"in_flight": 400, "steps": 10}, {"in_flight": 4000, "steps": 1}),
    "tasks": ({"tasks": 10_000}, {"tasks": 100_000}),
    "many_in_flight": ({"in_flight": 1000, "steps": 10}, {"in_flight": 10_000, "steps": 1}),
    "turns_with_dropped_reasoning": (
        {"turns": 10, "in_flight": 64, "steps": 10, "thinks": True},
        {"turns": 100, "in_flight": 64, "steps": 1, "thinks": True},
    ),
    "turns_with_compaction": (
        {"turns": 20, "in_flight": 64, "steps": 10, "compacts": True},
        {"turns": 200, "in_flight": 64, "steps": 1, "compacts": True},
    ),
}
COMPACT_AT = 400
"""Prompt tokens, which about nine turns fill."""


class Gathering(ScriptedServer):
    """Answers once every rollout has asked, so that they really are in flight together."""

    def __init__(self, in_flight, *args, **options):
        super().__init__(*args, **options)
        self._everyone = asyncio.Barrier(in_flight)

    async def _queue(self, body):
        await self._everyone.wait()


def reply(prompt, seed):
    return f"Let me think about that for a moment. My answer is number {seed % 1000}."


def thoughtful_reply(prompt, seed):
    return (
        f"<think>\nThere are {seed % 100} ways to see it, and the first seems best.\n</think>\n\n{reply(prompt, seed)}"
    )


def stored_size(step, samples):
    with tempfile.TemporaryDirectory() as folder:
        parquet.write(Part(Path(folder), step, "train"), samples, with_tokens=True)
        return sum(path.stat().st_size for path in Path(folder).rglob("*.parquet"))


async def side(url, model, turns, in_flight, tasks, steps, thinks, compacts):
    from harness.engines.start import open_engine
    from harness.rollout.hooks import Hooks
    from harness.rollout.manager import RolloutManager
    from harness.workers.admission import Admission
    from harness.workers.caller import RolloutCaller

    followups = ["That is one way to see it. Please go on, and tell me some more."] * (turns - 1)
    agent = {"max_turns": turns, "harness": {"id": "chat", "compact": compacts and COMPACT_AT}}
    env = probe({"reward": "parity"}, followups=followups, taskset={"size": tasks}, agent=agent)
    args = config(
        model=model,
        renderer={"name": "qwen3" if thinks else "auto"},
        env=env,
        engine={"urls": [url]},
        rollout_batch_size=in_flight // 8,
        max_in_flight=in_flight,
        rollout_workers=0,
        steps=steps,
    )
    loading, source = cpu_seconds(), task_source(args)
    loading, worker, lags = cpu_seconds() - loading, RolloutCaller(args), []

    def is_as_asked(sample):
        branches = len(sample.branches)
        has_its_shape = branches > turns // 12 if compacts else branches == (turns if thinks else 1)
        return sample.reward is not None and has_its_shape

    async def watch():
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.01)
            lags.append(time.perf_counter() - before - 0.01)

    async with open_engine(args) as worker.engine:
        await worker.start(["train"])
        manager = RolloutManager(args, Hooks(args), source, Admission(args, worker))
        gc.freeze()  # As `harness train` does.
        watching, resident, started, calls = (
            asyncio.create_task(watch()),
            psutil.Process().memory_info().rss,
            cpu_seconds(),
            0,
        )
        disk_bytes = 0
        for step in range(1, steps + 1):
            samples = (await manager.collect(step, 0)).samples
            calls += sum(sample.metadata["turns"] for sample in samples if is_as_asked(sample))
            if compacts:  # Here the store's work counts too.
                disk_bytes += stored_size(step, samples)
            del samples
        spent = cpu_seconds() - started
        watching.cancel()
        await worker.close()
    assert calls == turns * in_flight * steps, "not the work asked for"
    kb_per_rollout = (peak_mb() * 1024 - resident / 1024) / in_flight
    space = {"kb_per_turn": kb_per_rollout / turns, "disk_bytes_per_turn": disk_bytes / calls} if compacts else {}
    return space | {
        "cpu_ms_per_call": 1000 * spent / calls,
        "kb_per_rollout": kb_per_rollout,
        "median_lag_ms": 1000 * sorted(lags or [0])[len(lags) // 2],
        "worst_lag_ms": 1000 * max(lags, default=0),
        "start_up_cpu_s": loading,
    }


def measure(size):
    server = functools.partial(Gathering, size["in_flight"])
    with (
        tool_tokenizer() if size["thinks"] else contextlib.nullcontext(SMOL) as model,
        server_process(server, model, thoughtful_reply if size["thinks"] else reply) as url,
    ):
        return size | apart(side, url, model, *size.values())


def compare(tiny):
    if tiny:
        return {"ours": measure(BASE | {"turns": 3, "in_flight": 8, "tasks": 10, "steps": 1, "thinks": True})}
    cases = {name: [measure(BASE | size) for size in pair] for name, pair in PAIRS.items()}
    growth = {name: large["cpu_ms_per_call"] / small["cpu_ms_per_call"] for name, (small, large) in cases.items()}
    small, large = cases["turns_with_compaction"]
    growth |= {f"{key}_with_compaction": large[key] / small[key] for key in ("kb_per_turn", "disk_bytes_per_turn")}
    return {"ratio": max(growth.values()), "growth": growth, **cases}
