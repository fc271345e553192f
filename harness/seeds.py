"""Every random choice is derived from the run's seed and its place in the run, so a resume repeats it."""

import hashlib
import random
import sys
from collections.abc import Callable

import numpy as np


def derive_seed(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 11  # 53 bits survive any JSON parser.


def seed_globals(*parts: object) -> None:
    """For hooks and environments that draw from the global generators."""
    seed = derive_seed(*parts)
    _seed_cpu_generators(seed)
    if torch := sys.modules.get("torch"):
        torch.cuda.manual_seed_all(seed)


def _seed_cpu_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _snapshot() -> Callable[[], None]:
    """A function that puts the global generators back to where they are now."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch = sys.modules.get("torch")
    torch_state = torch and torch.get_rng_state()

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)

    return restore


class TaskRandomness:
    """The global generators, as code that makes tasks sees them.

    Inside `with`, they start from `seed` alone, and go on from where the last `with` left them. So a taskset is
    the same in every command and process, whatever else has drawn a number, and it disturbs nobody else's draws.
    """

    def __init__(self, seed: int) -> None:
        self._resume: Callable[[], None] = lambda: _seed_cpu_generators(derive_seed(seed, "tasks"))

    def __enter__(self) -> None:
        self._give_back = _snapshot()
        self._resume()

    def __exit__(self, *exception: object) -> None:
        self._resume = _snapshot()
        self._give_back()
