"""What a worker process costs: CPU per rollout, and how long the manager's event loop stalls in a burst."""

import asyncio
import contextlib
import functools
import statistics
import time

from e2e.bench.common import apart, cpu_seconds, server_process
from e2e.bench.scale import Gathering, reply
from harness import eventloop
from harness.testing import ScriptedServer
from tests.support import SMOL, config, probe

ROUNDS = 5


@contextlib.asynccontextmanager
async def managing(url, workers, in_flight, steps):
    """A job's own set-up, up to its manager. One turn a rollout, where a worker's share of the cost is largest."""
    from harness.collector import loading_for_good
    from harness.jobs.plan import make_plan
    from harness.jobs.setup import Setup
    from harness.rollout.manager import RolloutManager
    from harness.rollout.tasks import TaskSource

    args = config(
        model=SMOL,
        env=probe({"reward": "parity"}, taskset={"size": 1000}),
        engine={"urls": [url]},
        rollout_workers=workers,
        rollout_batch_size=in_flight // 8,
        max_in_flight=in_flight,
        steps=steps,
    )
    async with contextlib.AsyncExitStack() as stack:
        setup = Setup(make_plan(args, "check"), stack)
        with loading_for_good():
            setup.load_hooks()
            setup.read_tasks()
            setup.build_worker()
            await setup.start_environments()
            await setup.start_engine()
        yield RolloutManager(args, setup.hooks, TaskSource(args, setup.tasksets), setup.workers)


async def collect(manager, steps):
    rewards = [sample.reward for step in steps for sample in (await manager.collect(step, 0)).samples]
    assert None not in rewards, "not the work asked for"
    return rewards


async def cpu(url, workers, in_flight, steps):
    async with managing(url, workers, in_flight, 1 + steps) as manager:
        await collect(manager, [1])
        start_up = cpu_seconds()
        rewards = await collect(manager, range(2, 2 + steps))
        spent = cpu_seconds() - start_up
    return {"cpu_ms": 1000 * spent / len(rewards), "start_up_cpu_s": start_up, "work": [len(rewards), sum(rewards)]}


async def stall(url, workers, in_flight, steps):
    """The longest wait for the event loop in each step. The loop's own clock would not show it."""
    longest = []

    async def watch():
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            longest[-1] = max(longest[-1], time.perf_counter() - before - 0.001)

    async with managing(url, workers, in_flight, steps) as manager:
        watching = asyncio.create_task(watch())
        for step in range(1, steps + 1):
            longest.append(0.0)
            await asyncio.sleep(0.01)
            await collect(manager, [step])
            await asyncio.sleep(0.01)
        watching.cancel()
    return [1000 * seconds for seconds in longest]


def on_a_jobs_loop(side, *args):
    return eventloop.run(side(*args))


def stalls(in_flight, steps):
    with server_process(functools.partial(Gathering, in_flight), SMOL, reply) as url:
        found = apart(on_a_jobs_loop, stall, url, 1, in_flight, steps)
    return {"in_flight": in_flight, "stall_ms": statistics.median(found), "worst_stall_ms": max(found)}


def compare(tiny):
    with server_process(ScriptedServer, SMOL, reply) as url:
        if tiny:
            return {"ours": apart(on_a_jobs_loop, cpu, url, 1, 8, 1) | stalls(8, 1)}
        pairs = [[apart(on_a_jobs_loop, cpu, url, workers, 256, 15) for workers in (1, 0)] for _ in range(ROUNDS)]
    assert all(one["work"] == none["work"] for one, none in pairs), "not the same work"
    pairs.sort(key=lambda pair: pair[0]["cpu_ms"] / pair[1]["cpu_ms"])
    ratios = [one["cpu_ms"] / none["cpu_ms"] for one, none in pairs]
    ours, baseline = pairs[ROUNDS // 2]
    small, large = (stalls(in_flight, ROUNDS) for in_flight in (400, 4000))
    return {
        "ratio": ratios[ROUNDS // 2],
        "ratios": ratios,
        "ours": ours,
        "baseline": baseline,
        "stall_ratio": large["stall_ms"] / small["stall_ms"],
        "stalls": [small, large],
    }
