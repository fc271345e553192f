"""Keeps Python's garbage collector away from large numbers of objects that are no garbage."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import contextmanager

YOUNG_INTERVAL_S = 0.02


def is_frozen() -> bool:
    return gc.get_freeze_count() > 2000  # From Python 3.12 on, a few hundred immortal objects count too.


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """torch and Verifiers bring a million objects, which collections would walk again and again as they load."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def freezing_new_objects(*, unless_frozen: bool = False) -> Iterator[None]:
    """No later collection walks the objects that exist when the block ends."""
    freezes = not (unless_frozen and is_frozen())  # Ours could not be thawed without the caller's.
    with collecting_rarely():
        try:
            yield
        finally:
            if freezes:
                gc.freeze()


def collect_seldom() -> None:
    """A worker calls this, as Python's own pace walks each rollout's objects often, for a sixth of its CPU.

    The job's process keeps that pace, as a cycle there may hold the trainer's tensors.
    """
    gc.set_threshold(30_000, 3, 5)


@contextmanager
def collecting_in_small_steps() -> Iterator[None]:
    """This holds while a batch is gathered, so that no collection stalls the event loop to walk all its rollouts.

    Full ones are put off. Young ones go by the clock: Python counts objects made less objects freed, and so would let
    the young pile up while finished rollouts take the place of running ones.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def collect_the_young() -> None:
        nonlocal timer
        gc.collect(1)
        timer = loop.call_later(YOUNG_INTERVAL_S, collect_the_young)

    timer = loop.call_later(YOUNG_INTERVAL_S, collect_the_young)
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 100_000)
    try:
        yield
    finally:
        timer.cancel()
        gc.set_threshold(young, middle, old)
