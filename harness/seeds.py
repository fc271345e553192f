"""Every random choice is derived from the run's seed and its place in the run, so a resume repeats it."""

import hashlib
import random
import sys

import numpy as np


def derive_seed(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 11  # 53 bits survive any JSON parser.


def seed_globals(*parts: object) -> None:
    """For hooks and environments that draw from the global generators."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
