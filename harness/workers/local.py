"""Calls the rollout function, one task at a time, and holds it to its contract."""

import asyncio
import copy
from collections.abc import Iterable
from numbers import Real
from typing import Protocol

import numpy as np

from harness import activity
from harness.adapter.rollout_fn import VerifiersRolloutFn
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.errors import EngineError
from harness.models.files import load_tokenizer, vocab_size
from harness.rollout.hooks import Hook
from harness.rollout.request import RolloutRequest
from harness.rollout.tasks import Draw
from harness.seeds import derive_seed
from harness.state import Branch, Mode, RolloutState, Status


class Workers(Protocol):
    """Where groups run: in this process, or on a cluster."""

    async def run(self, draw: Draw, mode: Mode, step: int, n: int) -> list[RolloutState]:
        """Every sample of the group, failed ones included."""

    async def waits(self) -> list[tuple[str, float]]: ...


def stand_ins(n: int, status: Status, cause: str, error: str | None = None) -> list[RolloutState]:
    """Samples for episodes that gave none, so that the counts add up to the rollouts started."""
    return [RolloutState(status=status, cause=cause, error=error) for _ in range(n)]


class RolloutWorker:
    engine: Engine
    """Set once it is up: the function is built and checked before a model loads."""

    def __init__(self, args: Config) -> None:
        self._args = args
        self._tokenizer = None if args.client.base_url else load_tokenizer(args.model)
        self._hook = Hook(args, "rollout_function_path", "request")
        self._slots = asyncio.Semaphore(max(1, args.max_in_flight // args.n_samples_per_prompt))

    @property
    def verifiers(self) -> VerifiersRolloutFn | None:
        return self._hook.fn if isinstance(self._hook.fn, VerifiersRolloutFn) else None

    async def check(self, mode: Mode, draws: Iterable[Draw]) -> None:
        if self.verifiers:
            await self.verifiers._check(mode, draws)

    async def run(self, draw: Draw, mode: Mode, step: int, n: int) -> list[RolloutState]:
        request = RolloutRequest(
            step=step,
            mode=mode,
            n=n,
            tasks=[draw.task],
            tokenizer=self._tokenizer,
            engine=self.engine,
            env=draw.env,
            seed=derive_seed(draw.env, draw.position, draw.requeued, self._args.seed),
        )
        if type(self._hook.fn) is VerifiersRolloutFn:  # It admits and times each episode by itself.
            return self._samples(await self._hook(request), n)
        with activity.tracked("queue") as current:
            async with self._slots:
                current.set("rollout function")
                # The margin lets a function that wraps the default one report its own deadlines.
                seconds = self._args.rollout_timeout_s + 1
                try:
                    async with self.engine.clock.timeout(seconds):
                        groups = await self._hook(request)
                except TimeoutError:
                    return stand_ins(n, Status.FAILED, "deadline", f"not finished in {seconds:g} s")
                except EngineError as error:
                    return stand_ins(n, Status.FAILED, "engine", str(error))
        samples = self._samples(groups, n)
        for ids in (np.asarray(branch.tokens) for sample in samples for branch in sample.branches):
            if self._tokenizer and ((ids < 0) | (ids >= vocab_size(self._args.model))).any():
                raise self._hook.broke_contract("returned token ids outside the model's vocabulary")
        return samples

    def _samples(self, groups: object, n: int) -> list[RolloutState]:
        if not isinstance(groups, list | tuple) or not all(isinstance(g, list | tuple) for g in groups):
            raise self._hook.broke_contract("must return a list of groups, each a list of RolloutState")
        if len(groups) > 1:
            raise self._hook.broke_contract(f"returned {len(groups)} groups for 1 task")
        samples = [sample for group in groups for sample in (*group, *getattr(group, "dropped", ()))]
        for sample in samples:
            if not isinstance(sample, RolloutState):
                raise self._hook.broke_contract(f"returned a {type(sample).__name__} as a RolloutState")
            if sample.status not in list(Status):
                raise self._hook.broke_contract(f"returned the status {sample.status!r}")
            if not isinstance(sample.reward, Real | None):
                raise self._hook.broke_contract(f"returned a {type(sample.reward).__name__} as a reward")
            if not all(isinstance(branch, Branch) for branch in sample.branches):
                raise self._hook.broke_contract("returned branches that are not Branch objects")
        # Copies, because a function may hand out one object twice, and the manager writes to them.
        samples = [copy.copy(sample) for sample in samples]
        for sample in samples:
            sample.branches = [copy.copy(branch) for branch in sample.branches]
        return samples or stand_ins(n, Status.FAILED, "no_rollouts", "the rollout function returned none")

    async def waits(self) -> list[tuple[str, float]]:
        return activity.waits()

    async def close(self) -> None:
        if close := getattr(self._hook.fn, "aclose", None):
            await close()
