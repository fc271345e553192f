"""Runs the checks of `harness check` in order, and prints a line for each."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from harness.adapter.token_log import TokenLog
from harness.algorithms.algorithm import Algorithm
from harness.chat.findings import findings
from harness.config.schema import Config
from harness.errors import RunError, UsageError
from harness.filters import reward_varies
from harness.hardware.devices import Hardware, detect_device
from harness.jobs.check.answers import answer_of, try_answers
from harness.jobs.check.node import Node
from harness.jobs.check.solutions import Audit
from harness.jobs.health import gap_limit
from harness.jobs.plan import make_plan
from harness.jobs.setup import Setup
from harness.jobs.tasks import content
from harness.models.rope import context_limit
from harness.rollout.scoring import check_group
from harness.rollout.tasks import Draw, TaskSource, check_has_lists
from harness.rollout.workers import Assignment
from harness.runtime.aio import in_thread
from harness.runtime.error_text import describe
from harness.runtime.redaction import scrub
from harness.state import Mode, RolloutState, Status, all_samples, is_skipped
from harness.state.compact import trained_count
from harness.state.rewards import is_scored

GROUPS_PER_ENV = 4
PROMPTS_PER_ENV = 1000
_ANSWERS_REMEDY = "choose another column or grader; if the reward needs more than the answer, add a `validate` method"


class CheckFailure(RunError):
    """What a check found wrong."""

    def __init__(self, summary: str, details: Sequence[str] = ()) -> None:
        super().__init__(summary)
        self.details = details


class CheckWarning(CheckFailure):
    """What may be wrong. It is shown, and fails nothing."""


class Skipped(Exception):
    """Why a check does not apply."""


class Check(NamedTuple):
    name: str
    run: Callable[[], Awaitable[str]]
    """Returns what it saw, or raises."""
    needs: str | None
    remedy: str


async def check(args: Config, solutions: int | None = 0) -> None:
    """`solutions` is how many tasks of each environment to try with their reference solutions. None is all."""
    async with AsyncExitStack() as stack:
        preflight = Preflight(args, stack)
        failures = await _report(preflight.checks() if solutions == 0 else preflight.solution_checks(solutions))
    if failures:
        raise RunError("some checks failed")


async def _report(checks: list[Check]) -> int:
    """Print a line per check, and count those that fail. One whose prerequisite did not pass is skipped."""
    passed: set[str | None] = {None}
    failures = 0
    for name, run, needs, remedy in checks:
        try:
            if needs not in passed:
                raise Skipped(f"needs {needs}")
            line = f"ok   {name:<10}{await run()}"
            passed.add(name)
        except Skipped as why:
            line = f"skip {name:<10}{why}"
        except (UsageError, RunError) as error:
            details = map(scrub, error.details) if isinstance(error, CheckFailure) else ()
            word = "warn" if isinstance(error, CheckWarning) else "FAIL"
            line = f"\n{'':15}".join([f"{word} {name:<10}{describe(error)}", *details, f"remedy: {remedy}"])
            failures += not isinstance(error, CheckWarning)
        print(line, flush=True)
    return failures


class Preflight:
    """Runs a training job's own set-up, stage by stage, and looks at what each gives."""

    _setup: Setup

    def __init__(self, args: Config, stack: AsyncExitStack) -> None:
        self._args = args
        self._stack = stack
        self._fits = False
        self._audits = False
        self._has_its_teacher = not args.teacher.is_set
        self._first_draws: list[Draw] = []
        self._groups: list[list[RolloutState]] = []

    def _environment_checks(self) -> list[Check]:
        return [
            Check("config", self._config, None, "correct the recipe; docs/reference/config.md lists every key"),
            Check("hooks", self._hooks, "config", "see the contracts in docs/reference/hooks.md"),
            Check("tasks", self._tasks, "config", "correct the taskset or its settings"),
            Check("overlap", self._overlap, "tasks", "give [[eval.envs]] another split, seed or select"),
            Check("template", self._template, "tasks", "choose another model, renderer.name or agent"),
            Check("prompts", self._prompts, "template", "shorten or exclude those tasks, or raise the context length"),
            Check(
                "sandbox",
                self._sandbox,
                "template",
                "see docs/reference/sandbox.md, or for a worker docs/reference/workers.md",
            ),
        ]

    def checks(self) -> list[Check]:
        return [
            *self._environment_checks(),
            Check("answers", self._answers, "sandbox", _ANSWERS_REMEDY),
            *self._node_checks(),
            *(
                [Check("teacher", self._teacher, "config", "see docs/reference/distillation.md")]
                if self._args.teacher.is_set
                else []
            ),
            Check("memory", self._memory, "config", "see the memory plan in docs/reference/memory-plan.md"),
            Check("engine", self._engine, "sandbox", "see docs/reference/sglang.md, or try engine.type = 'embedded'"),
            Check("rollouts", self._rollouts, "engine", "mend the part that the cause names"),
            Check("rewards", self._rewards, "engine", "read some rollouts; try partial credit or easier tasks"),
            Check("logprobs", self._logprobs, "engine", "serve the weights and dtype of `model`, with its tokenizer"),
            Check("weights", self._weights, "logprobs", "servers need the admin key, and must see this folder"),
        ]

    def solution_checks(self, limit: int | None) -> list[Check]:
        """They need no engine, so they run on a node without GPUs."""
        self._audits = True
        remedy = "mend those tasks or the sandbox's settings, or leave them out with env.exclude_file"
        return [*self._environment_checks(), Check("solutions", partial(self._solutions, limit), "sandbox", remedy)]

    async def _solutions(self, limit: int | None) -> str:
        args = self._args
        setup = self._setup
        audit = Audit(args, limit)
        trained = sorted([*setup.known_tasks(), *self._first_draws], key=lambda draw: str(draw.env))
        await audit.run([(args.env, trained), (args.eval.envs, setup.held_out if args.eval.envs else [])])
        if not audit.tried:
            raise CheckFailure("the recipe has no environment")
        if audit.findings:
            files = ", ".join(str(path) for path, findings in audit.files.items() if any(findings.values()))
            raise CheckFailure(
                f"{len(audit.findings)} of {audit.tried} tasks are unsound, and now in {files}", audit.findings
            )
        if audit.solved < audit.tried:
            return f"{audit.tried} tasks pay nothing for doing nothing, and the {audit.solved} with a solution score 1"
        return f"{audit.tried} tasks score 1 with their solution, and 0 with none"

    def _draws_by_mode(self) -> dict[Mode, list[Draw]]:
        return {"train": self._setup.known_tasks() or self._first_draws, "eval": self._setup.held_out}

    async def _answers(self) -> str:
        args = self._args
        setup = self._setup
        if not (loops := setup.caller.loops):
            raise Skipped("a custom rollout function gives the rewards")
        tried = 0
        missed = []
        for mode, draws in self._draws_by_mode().items():
            for env in args.env if mode == "train" else args.eval.envs:
                tasks = [draw.task for draw in draws if draw.env == env.name]
                verdicts = await try_answers(loops[mode][env.name], tasks)
                tried += len(verdicts)
                missed += [
                    f"{env.name}, task {task.data.idx}: {answer_of(task) or task.data.prompt_text!r:.200}"
                    for task, passes in verdicts
                    if not passes
                ]
        if missed:
            raise CheckWarning(
                f"{len(missed)} of {tried} reference answers would not pass their own grader", missed[:3]
            )
        if not tried:
            raise Skipped("no localhost task has a `validate` method, or an `answer` that can be tried")
        return f"{tried} reference answers pass their own grader"

    def _node_checks(self) -> list[Check]:
        if Hardware.for_trainer(self._args).device != "cuda":
            return []
        node = Node(self._args)
        return [
            Check(look.__name__, partial(in_thread, look), "config", remedy)
            for look, remedy in (
                (node.versions, "install agent-rl-harness[cuda]; see docs/guides/run-on-a-node.md"),
                (node.driver, "run the check on a GPU node, with a current NVIDIA driver"),
                (node.compiler, "install g++, and point CUDA_HOME at a CUDA of SGLang's major version"),
                (node.network, "name the interface by which the nodes reach each other"),
            )
        ]

    async def _config(self) -> str:
        args = self._args
        self._setup = Setup(make_plan(args, "check"), self._stack)
        self._setup.check_model()
        return f"{args.model}, {args.steps} steps of {args.rollout_batch_size} x {args.n_samples_per_prompt}"

    async def _hooks(self) -> str:
        self._setup.load_hooks()
        return f"{sum(hook is not None for hook in vars(self._setup.hooks).values())} set"

    async def _tasks(self) -> str:
        setup = self._setup
        for env in (*self._args.env, *self._args.eval.envs) if self._audits else ():
            if env.exclude_file and not env.exclude_file.expanduser().exists():
                env.exclude_file.expanduser().parent.mkdir(parents=True, exist_ok=True)
                env.exclude_file.expanduser().touch()
        setup.read_tasks()
        if self._args.task_sampler_path:
            check_has_lists(setup.tasksets)
        for taskset in setup.tasksets:
            source = TaskSource(self._args, [taskset])
            self._first_draws += [source.draw() for _ in range(GROUPS_PER_ENV)]
        return f"{len(setup.known_tasks()) or 'endless'} to train on, {len(setup.held_out)} held out"

    async def _overlap(self) -> str:
        if not self._args.eval.envs:
            raise Skipped("no [[eval.envs]]")
        held_out = self._setup.held_out
        trained = {content(draw.task) for draw in (*self._setup.known_tasks(), *self._first_draws) if draw.env}
        if both := sum(content(draw.task) in trained for draw in held_out):
            raise CheckFailure(f"{both} of {len(held_out)} eval tasks are also training tasks")
        return "no eval task is a training task"

    async def _template(self) -> str:
        self._setup.build_caller()
        if not (loops := self._setup.caller.loops):
            return "left to the rollout function"
        chat = loops["train"][self._args.env[0].name].runner.chat
        assert chat
        tools = "shows tools" if chat.shows_tools else "cannot show tools, and none are used"
        return "; ".join([f"the {chat.renderer.name} renderer {tools}", *findings(chat)])

    async def _prompts(self) -> str:
        setup = self._setup
        if not (loops := setup.caller.loops):
            raise Skipped("a custom rollout function makes the prompts")
        context = context_limit(self._args) or 2**20
        seen: Counter[tuple[Mode, str | None]] = Counter()
        lengths = []
        for mode, draws in self._draws_by_mode().items():
            for draw in draws:
                seen[mode, draw.env] += 1
                if seen[mode, draw.env] <= PROMPTS_PER_ENV:
                    lengths.append(loops[mode][draw.env].runner.prompt_length(draw.task))
        longest = max(lengths)
        if over := sum(length >= context for length in lengths):
            raise CheckFailure(
                f"{over} of {len(lengths)} prompts exceed the context of {context}; the longest has {longest}"
            )
        return f"the longest of {len(lengths)} has {longest} tokens, in a context of {context}"

    async def _sandbox(self) -> str:
        await self._setup.start_environments(checks_tasks=not self._audits)
        used = any(env.loop == "sandbox" for env in (*self._args.env, *self._args.eval.envs))
        return "a box starts and runs a command" if used else "not used"

    async def _teacher(self) -> str:
        await self._setup.connect_teacher()
        self._has_its_teacher = True
        return "it has the model's tokenizer"

    async def _memory(self) -> str:
        memory = await self._setup.plan_memory(await self._setup.trainer_host())
        self._fits = True
        if not memory:
            raise Skipped("this model's step cannot be traced")
        if memory.risk:
            raise CheckFailure(memory.risk)
        return str(memory)

    async def _engine(self) -> str:
        if not self._fits:
            raise Skipped("needs memory")
        if not self._has_its_teacher:
            raise Skipped("needs teacher")
        runs_here = not self._args.cluster and not self._args.engine.urls
        if runs_here and self._args.device == "cuda" and await in_thread(detect_device) != "cuda":
            raise Skipped("needs a GPU")
        await self._setup.start_engine()
        return f"{self._args.engine.type}, with a context of {self._setup.engine.context_length}"

    async def _rollouts(self) -> str:
        n = self._args.n_samples_per_prompt
        assignments = [Assignment(draw=draw, mode="train", step=1, n=n) for draw in self._first_draws]
        self._groups = list(map(all_samples, await asyncio.gather(*map(self._setup.workers.run, assignments))))
        for draw, group in zip(self._first_draws, self._groups, strict=True):
            check_group(group, self._args, draw.env, "train")
        samples = [sample for group in self._groups for sample in group]
        # A reward that is not finite is the next check's finding.
        if failed := [s for s in samples if s.status == Status.FAILED and s.cause != "non_finite_reward"]:
            raise CheckFailure(f"{len(failed)} of {len(samples)} failed; {failed[0].cause}: {failed[0].error}")
        skipped = sum(map(is_skipped, samples))
        if skipped == len(samples):
            raise CheckFailure("the environment skipped every task: no trainable seat took a turn")
        counts = f"{len(samples) - skipped} ran, {sum(s.status == Status.TRUNCATED for s in samples)} truncated"
        return f"{counts}, {skipped} skipped" if skipped else counts

    async def _rewards(self) -> str:
        if bad := [s for group in self._groups for s in group if s.cause == "non_finite_reward"]:
            raise CheckFailure(f"{len(bad)} rewards are not finite (NaN or infinite): {bad[0].error}")
        varied_groups: Counter[str | None] = Counter()
        for draw, group in zip(self._first_draws, self._groups, strict=False):
            if scored := [sample for sample in group if is_scored(sample)]:
                varied_groups[draw.env] += bool(reward_varies(self._args, scored))
        if not varied_groups:
            raise Skipped("no rollout was scored")
        for env, count in varied_groups.items():
            if not count and not self._args.teacher.is_set:
                name = env or "the rollout function"
                raise CheckFailure(f"the reward of {name} is constant in every group: nothing would train")
        return f"finite, and they vary in {varied_groups.total()} of {len(self._groups)} groups"

    async def _logprobs(self) -> str:
        await self._setup.start_learner()
        gap = await self._gap(self._groups[0] if self._groups else [])
        if not gap < self._gap_limit:
            raise CheckFailure(
                f"the logprob gap is {gap:.2g}, above {self._gap_limit:g}: the engine has other weights than the model"
            )
        return f"the logprob gap between engine and trainer is {gap:.1e}"

    async def _weights(self) -> str:
        await self._setup.engine.round_trip(self._setup.learner)
        gap = await self._gap([])
        if not gap < self._gap_limit:
            raise CheckFailure(f"the logprob gap is {gap:.2g} after an update with the same weights")
        return "an update arrives, and leaves the engine as it was"

    @property
    def _gap_limit(self) -> float:
        return gap_limit(self._setup.learner.dtype, self._setup.engine.dtype)

    async def _gap(self, samples: list[RolloutState]) -> float:
        """On a fresh sample if none of these has tokens, so that a broken environment hides no broken server."""
        if not any(trained_count(branch) for sample in samples for branch in sample.branches):
            prompt = list(range(5, 13))
            probe = {"max_tokens": 16, "reports_sampling_mask": self._args.trainer.sampling_replay}
            tokens = TokenLog()
            tokens.record(prompt, await self._setup.engine.generate(prompt, probe))
            samples = [RolloutState(branches=tokens.branches)]
        # Whatever became of them, they go through the loss as samples that are trained.
        group = [
            replace(sample, status=Status.COMPLETED, reward=sample.reward or 0.0, advantage=1.0, remove_sample=False)
            for sample in samples
        ]
        if self._setup.teacher:
            await self._setup.teacher.score(group)
        rows = Algorithm(self._args).convert(group).rows
        # Nothing has been trained, so every token is current, whatever the servers call their weights.
        return (await self._setup.learner.measure(rows))["train/logprob_drift"]
