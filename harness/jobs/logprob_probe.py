"""Finds current tokens on which to compare engine and trainer, when all of a batch's are off-policy."""

import asyncio
import contextlib
from itertools import islice

from harness.adapter.token_log import TokenLog
from harness.algorithms.algorithm import Algorithm
from harness.algorithms.batch import Row
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.errors import EngineError
from harness.rollout.manager import RolloutManager
from harness.rollout.scoring import has_finite_logprobs
from harness.state import Branch, RolloutState
from harness.state.compact import token_ids, trained_positions, trained_versions

ROWS_PER_PROBE = 16
"""A probe row needs no backward pass, so they add about 2% to a step's work."""
PROBE_PROMPT = 2048
PROBE_TOKENS = 16
PROBE_TIMEOUT_S = 10


def has_tokens_of(version: int, branch: Branch) -> bool:
    return version in trained_versions(branch)


async def find_probe_rows(args: Config, manager: RolloutManager, engine: Engine, stale: list[Row]) -> list[Row]:
    """Rollouts that wait for a later batch, which show wrong tokens too. Failing those, a fresh reply."""
    algorithm = Algorithm(args)
    waiting = (row for sample in manager.waiting() for row in algorithm.rows_to_score(sample))
    sound = (row for row in waiting if has_finite_logprobs(row.branch))  # The others fail once a step takes them.
    current = (row for row in sound if has_tokens_of(engine.version, row.branch))
    if rows := list(islice(current, 1 + len(stale) // ROWS_PER_PROBE)):
        return rows
    branch = stale[0].branch
    length = min(trained_positions(branch)[0], PROBE_PROMPT)
    if branch.pictures:  # A cut might fall within one.
        length = trained_positions(branch)[0]
    pictures = tuple(picture for picture in branch.pictures if picture.start < length)
    prompt = token_ids(branch)[:length].tolist()
    sampling = {"max_tokens": PROBE_TOKENS, "seed": args.seed, "pictures": pictures}
    tokens = TokenLog()
    with contextlib.suppress(EngineError, TimeoutError):  # The batch's own drift is still held to its limit.
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            tokens.record(prompt, await engine.generate(prompt, sampling), pictures)
    return list(algorithm.rows_to_score(RolloutState(branches=tokens.branches)))
