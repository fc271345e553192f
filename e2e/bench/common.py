"""Processes, clocks and the scripted server that the benchmarks share."""

import asyncio
import contextlib
import inspect
import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from harness.runtime import eventloop
from tests.helpers.support import ADMIN_KEY, SMOL, config

ROOT = Path(__file__).parents[2]
SPAWN = multiprocessing.get_context("spawn")

sys.path.append(str(ROOT / "tests/envs"))
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests/envs"), str(ROOT)])
os.environ["SGLANG_ADMIN_API_KEY"] = ADMIN_KEY
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _call(fn, *args):
    return asyncio.run(fn(*args)) if inspect.iscoroutinefunction(fn) else fn(*args)


def apart(fn, *args):
    """`fn(*args)` in a new process, which prints to stderr."""
    with ProcessPoolExecutor(1, SPAWN, initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(_call, fn, *args).result()


def cpu_seconds():
    """Of this process and all its descendants, living or ended."""
    total = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def peak_mb():
    # Not getrusage, whose peak a process inherits from its parent.
    return (
        int(next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line).split()[1])
        / 1024
    )


@contextlib.contextmanager
def tool_tokenizer():
    """SmolLM2's tokenizer with the markers that the qwen3 renderer needs."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOL, unk_token=None)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        yield folder


def _serve(pipe, kind, model, replies):
    with kind(model, replies, admin_key=ADMIN_KEY) as server:
        pipe.send(server.url)
        with contextlib.suppress(EOFError):
            pipe.recv()


@contextlib.contextmanager
def server_process(kind, model, replies):
    """Its CPU time is no side's, as it is a child of neither."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=_serve, args=(theirs, kind, model, replies))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        ours.close()
        process.join()


def on_a_jobs_loop(side, *args):
    return eventloop.run(side(*args))


@contextlib.asynccontextmanager
async def managing(url, in_flight, steps, **settings):
    """A job's own set-up, up to its manager. A step has `in_flight` rollouts."""
    from harness.jobs.plan import make_plan
    from harness.jobs.setup import Setup
    from harness.rollout.manager import RolloutManager
    from harness.rollout.tasks import TaskSource
    from harness.runtime.garbage import freezing_new_objects

    sizes = {"rollout_batch_size": in_flight // 8, "max_in_flight": in_flight, "steps": steps}
    args = config(engine={"urls": [url]}, **sizes, **settings)
    async with contextlib.AsyncExitStack() as stack:
        setup = Setup(make_plan(args, "check"), stack)
        with freezing_new_objects():
            setup.load_hooks()
            setup.read_tasks()
            setup.build_caller()
            await setup.start_environments()
            await setup.start_engine()
        yield RolloutManager(args, setup.hooks, TaskSource(args, setup.tasksets), setup.workers)
