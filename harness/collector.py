"""Keeps Python's garbage collector away from large numbers of objects that are no garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading_for_good() -> Iterator[None]:
    """torch and Verifiers bring a million objects. Collections would walk them, as they load and in every step."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


@contextmanager
def putting_off_full_collections() -> Iterator[None]:
    """For while a batch is gathered. Each would walk all its rollouts, and stall the event loop meanwhile."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 10_000)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
