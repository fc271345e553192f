"""`harness check`: what would go wrong in a run, found before a cluster is paid for."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np

from harness.algorithms.batch import Row
from harness.config.rules import check_training
from harness.config.schema import Config
from harness.engines.protocol import Engine, Weights
from harness.errors import RunError, UsageError
from harness.jobs.health import gap_limit
from harness.jobs.services import check_model, open_services
from harness.models.files import model_config
from harness.rollout.hooks import Hooks
from harness.rollout.passk import is_scored
from harness.rollout.scoring import check_rewards
from harness.rollout.tasks import Draw, TaskSource, eval_draws
from harness.state import Branch, RolloutState, Status
from harness.store.trackers import chosen_trackers
from harness.workers.local import RolloutWorker

GROUPS_PER_ENV = 4
PROMPTS_PER_ENV = 1000


class Finding(Exception):
    """A failed check: what is wrong, and the remedy."""


class Skipped(Exception):
    pass


class Preflight:
    def __init__(self, args: Config, stack: AsyncExitStack) -> None:
        self._args, self._stack = args, stack
        self._samples: list[list[RolloutState]] = []
        self._held_out: list[Draw] = []

    async def run(self) -> bool:
        """Print a line per check. A check whose prerequisite failed is skipped."""
        checks: list[tuple[str, Callable[[], Awaitable[str]], str | None, str]] = [
            ("config", self._config, None, "correct the recipe; docs/config.md lists every key"),
            ("hooks", self._hooks, "config", "see the contracts in docs/hooks.md"),
            ("tasks", self._tasks, "config", "correct the taskset or its settings"),
            ("overlap", self._overlap, "tasks", "give [[eval.envs]] another split, seed or select"),
            ("template", self._template, "tasks", "choose another model, renderer.name or agent"),
            (
                "prompts",
                self._prompts,
                "template",
                "shorten or exclude those tasks, or raise the context length",
            ),
            ("sandbox", self._sandbox, "template", "see docs/sandbox.md"),
            ("engine", self._engine, "sandbox", "see docs/sglang.md, or try engine.type = 'embedded'"),
            ("rollouts", self._rollouts, "engine", "mend the part that the cause names"),
            (
                "rewards",
                self._rewards,
                "engine",
                "return finite rewards, with partial credit or easier tasks",
            ),
            (
                "logprobs",
                self._logprobs,
                "engine",
                "serve the weights and dtype of `model`, with its tokenizer",
            ),
            ("weights", self._weights, "logprobs", "servers need the admin key, and must see this folder"),
        ]
        passed: dict[str | None, bool] = {None: True}
        failed = False
        for name, check, needs, remedy in checks:
            passed[name] = False
            try:
                if not passed[needs]:
                    raise Skipped(f"needs {needs}")
                verdict, detail = "ok", await check()
                passed[name] = True
            except Skipped as why:
                verdict, detail = "skip", str(why)
            except (Finding, UsageError, RunError) as error:
                verdict, detail, failed = (
                    "FAIL",
                    f"{' '.join(str(error).split())}\n{'':15}remedy: {remedy}",
                    True,
                )
            print(f"{verdict:<5}{name:<10}{detail}", flush=True)
        return not failed

    async def _config(self) -> str:
        args = self._args
        check_training(args)
        chosen_trackers(args)
        check_model(args)
        return f"{args.model}, {args.steps} steps of {args.rollout_batch_size} x {args.n_samples_per_prompt}"

    async def _hooks(self) -> str:
        return f"{sum(hook is not None for hook in vars(Hooks(self._args)).values())} set"

    async def _tasks(self) -> str:
        args = self._args
        sources = [TaskSource(args.model_copy(update={"env": envs})) for envs in [[env] for env in args.env] or [[]]]
        self._known = [draw for source in sources for draw in source.known_tasks()]
        self._draws = [source.draw() for source in sources for _ in range(GROUPS_PER_ENV)]
        self._held_out = eval_draws(args, args.eval.envs) if args.eval.envs else []
        return f"{len(self._known) or 'endless'} to train on, {len(self._held_out)} held out"

    async def _overlap(self) -> str:
        if not self._held_out:
            raise Skipped("no [[eval.envs]]")

        def content(draw: Draw) -> str:  # A task's key may include its position, which says nothing of it.
            return draw.task.data.model_dump_json(exclude={"idx", "id", "name"})

        trained = {content(draw) for draw in (*self._known, *self._draws) if draw.env}
        if both := sum(content(draw) in trained for draw in self._held_out):
            raise Finding(f"{both} of {len(self._held_out)} eval tasks are also training tasks")
        return "no eval task is a training task"

    async def _template(self) -> str:
        self._worker = RolloutWorker(self._args)
        self._stack.push_async_callback(self._worker.close)
        if not (fn := self._worker.verifiers):
            return "left to the rollout function"
        runners = [loop._runner for loop in fn._loops["eval"].values()]
        tools = "shows tools" if runners[0].chat.shows_tools else "cannot show tools, and none are used"
        return f"the {runners[0].chat.name} renderer {tools}"

    async def _prompts(self) -> str:
        if not (fn := self._worker.verifiers):
            raise Skipped("a custom rollout function makes the prompts")
        limits = (
            self._args.engine.context_length,
            model_config(self._args.model).get("max_position_embeddings"),
        )
        context = min(filter(None, limits), default=2**20)
        counts: Counter[str | None] = Counter()
        lengths = []
        for mode, draws in (("train", self._known or self._draws), ("eval", self._held_out)):
            counts.clear()
            for draw in draws:
                counts[draw.env] += 1
                if counts[draw.env] <= PROMPTS_PER_ENV:
                    lengths.append(fn._loop(mode, draw.env)._runner.prompt_length(draw.task))  # type: ignore[arg-type]
        if over := sum(length >= context for length in lengths):
            raise Finding(
                f"{over} of {len(lengths)} prompts exceed the context of {context}; the longest has {max(lengths)}"
            )
        return f"the longest of {len(lengths)} has {max(lengths)} tokens, in a context of {context}"

    async def _sandbox(self) -> str:
        await self._worker.check("train", self._known)
        await self._worker.check("eval", self._held_out)
        used = any(env.loop == "sandbox" for env in (*self._args.env, *self._args.eval.envs))
        return "a box starts and runs a command" if used else "not used"

    async def _engine(self) -> str:
        # Beside the run folder, where servers on other nodes can see it.
        parent = next(path for path in (self._args.output_dir or Path("runs/new")).absolute().parents if path.exists())
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix=".harness-check-", dir=parent)))
        self._services = await open_services(self._args, self._stack)
        self._served: Engine = await self._services.engine(folder, training=True)
        self._workers = await self._services.workers(self._worker, self._served)
        return f"{self._args.engine.type}, with a context of {self._served.context_length}"

    async def _rollouts(self) -> str:
        n = self._args.n_samples_per_prompt
        self._samples = await asyncio.gather(*(self._workers.run(draw, "train", 1, n) for draw in self._draws))
        for group in self._samples:
            check_rewards(group, self._args.reward_key)
        samples = [sample for group in self._samples for sample in group]
        if failed := [s for s in samples if s.status == Status.FAILED and s.cause != "non_finite_reward"]:
            raise Finding(f"{len(failed)} of {len(samples)} failed; {failed[0].cause}: {failed[0].error}")
        return f"{len(samples)} ran, {sum(s.status == Status.TRUNCATED for s in samples)} truncated"

    async def _rewards(self) -> str:
        if bad := [s for group in self._samples for s in group if s.cause == "non_finite_reward"]:
            raise Finding(f"{len(bad)} rewards are not finite (NaN or infinite): {bad[0].error}")
        varied: dict[str | None, int] = {}
        for draw, group in zip(self._draws, self._samples, strict=False):
            if scored := {(sample.agent, sample.reward) for sample in group if is_scored(sample)}:
                varied[draw.env] = varied.get(draw.env, 0) + (len(scored) > len(dict(scored)))
        if not varied:
            raise Skipped("no rollout was scored")
        for env, count in varied.items():
            if not count:
                raise Finding(
                    f"the reward of {env or 'the rollout function'} is constant in every group: nothing would train"
                )
        return f"finite, and they vary in {sum(varied.values())} of {len(self._samples)} groups"

    async def _gap(self) -> float:
        """On a fresh sample if no rollout gave tokens, so that a broken environment hides no broken server."""
        temperature = self._args.sampling.temperature
        rows = [
            Row(branch, 0.0, sample.metadata.get("sampling_temperature", temperature))
            for group in self._samples[:1]
            for sample in group
            for branch in sample.branches
            if 1 in branch.loss_mask
        ]
        if not rows:
            reply = await self._served.generate(list(range(5, 13)), {"max_tokens": 16})
            branch = Branch([*range(5, 13), *reply.tokens], [0] * 8 + [1] * len(reply.tokens), [0] * 8 + reply.logprobs)
            rows = [Row(branch, 0.0, temperature)]
        for row in rows:
            np.asarray(row.branch.versions)[:] = 0
        return (await self._trainer.call("measure", rows))["train/logprob_gap"]

    async def _logprobs(self) -> str:
        self._trainer: Weights = await self._services.trainer()
        self._limit, gap = gap_limit(await self._trainer.call("dtype"), self._served.dtype), await self._gap()
        if not gap < self._limit:
            raise Finding(
                f"the logprob gap is {gap:.2g}, above {self._limit:g}: the engine has other weights than the model"
            )
        return f"the logprob gap between engine and trainer is {gap:.1e}"

    async def _weights(self) -> str:
        await self._served.round_trip(self._trainer)
        self._samples = []
        if not (gap := await self._gap()) < self._limit:
            raise Finding(f"the logprob gap is {gap:.2g} after an update with the same weights")
        return "an update arrives, and leaves the engine as it was"


async def check(args: Config) -> None:
    async with AsyncExitStack() as stack:
        passed = await Preflight(args, stack).run()
    if not passed:
        raise RunError("some checks failed")
