"""math-verify limits its time with signals, which only a process's main thread gets."""

import asyncio
import functools
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor


def _verify(answer: str, reply: str) -> bool:
    import math_verify

    return math_verify.verify(math_verify.parse(f"\\boxed{{{answer}}}"), math_verify.parse(reply))


@functools.cache
def _helper() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


async def same_value(answer: str, reply: str) -> bool:
    if threading.current_thread() is threading.main_thread():
        return _verify(answer, reply)
    return await asyncio.wrap_future(_helper().submit(_verify, answer, reply))
