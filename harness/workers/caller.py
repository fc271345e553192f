"""Calls the rollout function, one task at a time, and holds it to its contract."""

import copy
from collections.abc import Iterable
from functools import partial
from numbers import Real
from typing import Any

from harness.adapter.rollout_fn import VerifiersRolloutFn
from harness.config.rules import check_cut
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.errors import EngineError
from harness.models.files import load_tokenizer, vocab_size
from harness.rollout.hooks import Hook
from harness.rollout.request import EpisodeRequest, RolloutRequest
from harness.rollout.workers import Assignment, failed_group
from harness.runtime.scope import DeadlineExceeded, EpisodeScope, FatalExit
from harness.runtime.seeds import derive_seed
from harness.state import Branch, Mode, RolloutGroup, RolloutState, Status, all_samples, has_run
from harness.state.compact import compact_all, token_ids
from harness.workers.call_engine import CallEngine

DEADLINE_MARGIN_S = 1
"""A call's deadline comes this much after its episodes', so that each of those can report its own."""


class RolloutCaller:
    """This calls the rollout function. The default one and a user's are held to the same contract."""

    engine: Engine
    """Set once it is up: the function is built and checked before a model loads."""

    def __init__(self, args: Config) -> None:
        self._args = args
        self._tokenizer = None if args.client.base_url else load_tokenizer(args.model)
        self._vocab_size = vocab_size(args.model) if self._tokenizer else None
        self._hook = Hook(args, "rollout_function_path", "request", may_be_class=True)
        self.loops = self._hook.fn.loops if isinstance(self._hook.fn, VerifiersRolloutFn) else {}
        """A job checks and starts these before a model loads. A user's function brings none."""

    def check_sampling(self, modes: Iterable[Mode]) -> None:
        for mode in modes:
            for loop in self.loops.get(mode, {}).values():
                loop.runner.check_sampling(mode)
                for seat in loop.runner.seats.values() if mode == "train" else ():
                    if seat.plays_the_model:  # Whether it trains shows only in play, and any cut can be mended.
                        check_cut(self._args, seat.sampling[mode])

    async def start(self, modes: Iterable[Mode]) -> None:
        for mode in modes:
            for loop in self.loops.get(mode, {}).values():
                await loop.start()

    async def run(self, assignment: Assignment) -> RolloutGroup:
        """Waits for the function to return, or for its deadline."""
        own_engine = None if self._args.has_default_rollouts else CallEngine(self._args, self.engine, assignment.mode)
        request = self._request(assignment, own_engine or self.engine)
        scope = EpisodeScope(
            self.engine.clock,
            self._args.rollout_timeout_s + DEADLINE_MARGIN_S,
            overtime=lambda _: own_engine.overtime() if own_engine else 0,
        )
        try:
            groups = await scope.run(lambda: self._hook(request))
        except DeadlineExceeded as exceeded:
            return failed_group(assignment, "deadline", str(exceeded))
        except FatalExit as error:
            raise self._hook.broke_contract(f"failed: {error}") from None
        except EngineError as error:
            return failed_group(assignment, "engine", str(error))
        finally:
            if own_engine:
                own_engine.session.close()
        if not isinstance(groups, list | tuple) or not all(isinstance(group, list | tuple) for group in groups):
            raise self._hook.broke_contract("must return a list of groups, each a list of RolloutState")
        if len(groups) > 1:
            raise self._hook.broke_contract(f"returned {len(groups)} groups for 1 task")
        returned = groups[0] if groups else []
        group = RolloutGroup(map(self._checked, returned), map(self._checked, getattr(returned, "dropped", ())))
        if not all_samples(group):
            return failed_group(assignment, "no_rollouts", "the rollout function returned none")
        if own_engine:
            for sample in filter(has_run, group):
                own_engine.annotate(sample)
        for sample in all_samples(group):
            compact_all(sample.branches)
        return group

    def _request(self, assignment: Assignment, engine: Engine | CallEngine) -> RolloutRequest:
        draw = assignment.draw
        seed = derive_seed(draw.env, draw.position, draw.requeued, self._args.seed)
        kind: Any = (
            RolloutRequest if assignment.episode is None else partial(EpisodeRequest, episode=assignment.episode)
        )
        return kind(
            step=assignment.step,
            mode=assignment.mode,
            n=assignment.n,
            tasks=[draw.task],
            tokenizer=self._tokenizer,
            engine=engine,
            env=draw.env,
            seed=derive_seed(seed, assignment.part) if assignment.part else seed,
        )

    def _checked(self, sample: object) -> RolloutState:
        """A copy, because a function may hand out one object twice, and the manager writes to it."""
        if not isinstance(sample, RolloutState):
            raise self._hook.broke_contract(f"returned a {type(sample).__name__} as a RolloutState")
        if sample.status not in list(Status):
            raise self._hook.broke_contract(f"returned the status {sample.status!r}")
        if not isinstance(sample.reward, Real | None):
            raise self._hook.broke_contract(f"returned a {type(sample.reward).__name__} as a reward")
        if not all(isinstance(branch, Branch) for branch in sample.branches):
            raise self._hook.broke_contract("returned branches that are not Branch objects")
        for ids in map(token_ids, sample.branches):
            if self._vocab_size and len(ids) and (ids.min() < 0 or ids.max() >= self._vocab_size):
                raise self._hook.broke_contract("returned token ids outside the model's vocabulary")
        ours = copy.copy(sample)
        ours.branches = [copy.copy(branch) for branch in sample.branches]
        return ours

    async def close(self) -> None:
        if close := getattr(self._hook.fn, "aclose", None):
            await close()
