"""Keeps Python's garbage collector away from large numbers of objects that are no garbage."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import contextmanager

YOUNG_INTERVAL_S = 0.02
LOADING_PACE = (100_000, 10, 10)
"""torch and Verifiers bring a million objects, which Python's own pace would walk again and again as they load."""
PLAYING_PACE = (30_000, 3, 5)
"""Python's own pace walks each rollout's objects often, for a sixth of its CPU.

A job's process takes this one only while it gathers a batch, as a cycle there may hold the trainer's tensors.
"""


def is_frozen() -> bool:
    return gc.get_freeze_count() > 2000  # From Python 3.12 on, a few hundred immortal objects count too.


@contextmanager
def collecting_at(pace: tuple[int, int, int]) -> Iterator[None]:
    earlier = gc.get_threshold()
    gc.set_threshold(*pace)
    try:
        yield
    finally:
        gc.set_threshold(*earlier)


@contextmanager
def freezing_new_objects(*, unless_frozen: bool = False) -> Iterator[None]:
    """No later collection walks the objects that exist when the block ends."""
    freezes = not (unless_frozen and is_frozen())  # Ours could not be thawed without the caller's.
    with collecting_at(LOADING_PACE):
        try:
            yield
        finally:
            if freezes:
                gc.freeze()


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
    young, middle, _ = gc.get_threshold()
    try:
        with collecting_at((young, middle, 100_000)):
            yield
    finally:
        timer.cancel()
