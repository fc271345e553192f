"""Calls the rollout function in this process, one task at a time, and holds it to its contract."""

import copy
from collections.abc import Iterable
from numbers import Real

from harness.adapter.rollout_fn import VerifiersRolloutFn
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.errors import EngineError
from harness.folding import fold_all, token_ids
from harness.models.files import load_tokenizer, vocab_size
from harness.rollout.hooks import Hook
from harness.rollout.request import RolloutRequest
from harness.rollout.workers import Assignment, stand_ins
from harness.seeds import derive_seed
from harness.state import Branch, Mode, RolloutState, Status
from harness.tenant import Escaped, Overdue, Tenant

DEADLINE_MARGIN_S = 1
"""Lets a function that wraps the default one report its own deadlines."""


class RolloutWorker:
    engine: Engine
    """Set once it is up: the function is built and checked before a model loads."""

    def __init__(self, args: Config) -> None:
        self._args = args
        self._tokenizer = None if args.client.base_url else load_tokenizer(args.model)
        self._hook = Hook(args, "rollout_function_path", "request", may_be_class=True)
        fn = self._hook.fn
        self.environments = fn.environments if isinstance(fn, VerifiersRolloutFn) else None
        self.is_custom = type(fn) is not VerifiersRolloutFn
        """The default function admits and times each episode by itself. A custom one is held to both from outside."""
        if self.environments and not self.is_custom:
            self.environments.take_over_global_generators()

    def check_sampling(self, modes: Iterable[Mode]) -> None:
        if self.environments:
            for mode in modes:
                self.environments.check_sampling(mode)

    async def start(self, modes: Iterable[Mode]) -> None:
        if self.environments:
            for mode in modes:
                await self.environments.start(mode)

    async def run(self, assignment: Assignment) -> list[RolloutState]:
        request = self._request(assignment)
        if self.environments and not self.is_custom:
            [group] = await self.environments.play(request, first=assignment.episode or 0)
            return [*group, *group.dropped]
        seconds = self._args.rollout_timeout_s + DEADLINE_MARGIN_S
        try:
            groups = await Tenant(self.engine.clock, seconds).run(lambda: self._hook(request))
        except Overdue as overdue:
            return stand_ins(request.n, Status.FAILED, "deadline", str(overdue))
        except Escaped as error:
            raise self._hook.broke_contract(f"failed: {error}") from None
        except EngineError as error:
            return stand_ins(request.n, Status.FAILED, "engine", str(error))
        samples = self._samples(groups, request.n)
        if self._tokenizer:
            self._check_ids(samples)
        for sample in samples:
            fold_all(sample.branches)
        return samples

    def _request(self, assignment: Assignment) -> RolloutRequest:
        draw = assignment.draw
        seed = derive_seed(draw.env, draw.position, draw.requeued, self._args.seed)
        return RolloutRequest(
            step=assignment.step,
            mode=assignment.mode,
            n=assignment.n,
            tasks=[draw.task],
            tokenizer=self._tokenizer,
            engine=self.engine,
            env=draw.env,
            seed=derive_seed(seed, assignment.part) if assignment.part else seed,
        )

    def _samples(self, groups: object, n: int) -> list[RolloutState]:
        if not isinstance(groups, list | tuple) or not all(isinstance(group, list | tuple) for group in groups):
            raise self._hook.broke_contract("must return a list of groups, each a list of RolloutState")
        if len(groups) > 1:
            raise self._hook.broke_contract(f"returned {len(groups)} groups for 1 task")
        samples = [self._checked(sample) for group in groups for sample in (*group, *getattr(group, "dropped", ()))]
        return samples or stand_ins(n, Status.FAILED, "no_rollouts", "the rollout function returned none")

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
        ours = copy.copy(sample)
        ours.branches = [copy.copy(branch) for branch in sample.branches]
        return ours

    def _check_ids(self, samples: list[RolloutState]) -> None:
        size = vocab_size(self._args.model)
        for sample in samples:
            for branch in sample.branches:
                ids = token_ids(branch)
                if ((ids < 0) | (ids >= size)).any():
                    raise self._hook.broke_contract("returned token ids outside the model's vocabulary")

    async def close(self) -> None:
        if close := getattr(self._hook.fn, "aclose", None):
            await close()
