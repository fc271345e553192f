"""Keeps Python's garbage collector away from what a process loads once and holds for good."""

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
