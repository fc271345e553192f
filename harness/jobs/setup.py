"""The one way in which a job's parts are made, whatever the command.

Stages come in order of cost, so that bad input is refused before a model loads. A job runs them all;
`harness check` runs them one by one, to report on each. What a stage starts ends with the exit stack.
"""

import logging
import math
import tempfile
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from harness.algorithms.turn_ends import check_turn_ends
from harness.config.rules import worker_count
from harness.engines.endpoint import NoEngine
from harness.engines.protocol import Engine
from harness.engines.sglang.teacher import ServedTeacher
from harness.errors import DamagedCheckpoint, UsageError
from harness.hardware.devices import SHARE_BESIDE_TRAINER, Hardware
from harness.hardware.gpus import Host
from harness.jobs.eval_journal import JournaledWorkers
from harness.jobs.eval_resume import MEASURES, check_same_eval, measures_of, served_by
from harness.jobs.images import Prefetcher
from harness.jobs.plan import JobPlan
from harness.jobs.resume import check_has_checkpoints, check_resume
from harness.jobs.services import LocalServices, open_services
from harness.jobs.tasks import JobTasks, read_in_worker
from harness.models.files import check_teacher, check_trainable_model, eos_token_ids, fingerprint, model_config
from harness.models.rope import rope_overrides
from harness.models.vision.families import check_vision
from harness.rollout.hooks import Hooks
from harness.rollout.manager import RolloutManager
from harness.rollout.source import BatchSource
from harness.rollout.tasks import Draw, Taskset, TaskSource
from harness.rollout.workers import Workers
from harness.runtime.aio import in_thread
from harness.runtime.error_text import describe
from harness.runtime.seeds import seed_globals
from harness.store import layout
from harness.store.folder import RunFolder
from harness.trainer.degrees import Degrees, check_degrees
from harness.trainer.learner import Learner
from harness.workers.admission import Admission
from harness.workers.caller import RolloutCaller
from harness.workers.pool import Pool
from harness.workers.process.forkserver import prepare_workers
from harness.workers.process.service import WorkerSpec
from harness.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from harness.cluster.services import ClusterServices
    from harness.trainer.memory_plan import MemoryPlan

log = logging.getLogger(__name__)


class Setup:
    """The set-up builds a job's parts, stage by stage, and holds them."""

    # Each is there once its stage has run.
    hooks: Hooks
    caller: RolloutCaller
    engine: Engine
    workers: Workers
    manager: RolloutManager
    source: BatchSource
    learner: Learner

    def __init__(self, plan: JobPlan, stack: AsyncExitStack) -> None:
        self.plan = plan
        self.tasksets: list[Taskset] = []
        self.held_out: list[Draw] = []
        self.resumed_at = 0
        self.teacher: ServedTeacher | None = None
        self.journal: JournaledWorkers | None = None
        """Only `harness eval` has one."""
        self._teacher_context = math.inf
        self._memory: MemoryPlan | None = None
        self.random_tasksets: set[str] = set()
        self._pool: Pool | None = None
        self._args = plan.args
        self._stack = stack
        if plan.modes:
            prepare_workers(plan.args)
        seed_globals(plan.args.seed, "tasks")

    def read_input(self) -> None:
        """Takes the stages that start nothing, and write nothing."""
        plan = self.plan
        self.load_hooks()
        if plan.replay:
            self.source = plan.replay
        elif data := self._args.sft.data:
            from harness.sft.source import SftSource  # Here, as it loads the renderers.

            self.source = SftSource(self._args, data)
        if plan.modes:
            self.read_tasks()
            self.build_caller()
        if plan.trains:
            self.check_model()

    @cached_property
    def folder(self) -> RunFolder:
        """It is made and locked when it is first needed."""
        return self._stack.enter_context(closing(RunFolder(self._args, self.plan.folder)))

    async def start_all(self) -> None:
        """Takes the stages after `read_input`."""
        plan = self.plan
        if plan.modes:
            await self.start_environments()
        if plan.trains:
            await self.connect_teacher()
        tasks = TaskSource(self._args, self.tasksets, self.hooks.task_sampler)

        checkpoint = self.folder.last_checkpoint()
        started_from = None
        if plan.trains:
            check_has_checkpoints(plan.folder)
        if checkpoint:
            position = checkpoint.position()
            started_from = check_resume(self._args, plan.folder, self.random_tasksets)
            self.resumed_at = checkpoint.step
        if measures := measures_of(self._args, self.held_out) if plan.purpose == "eval" else {}:
            check_same_eval(self._args, plan.folder, measures)
        log.info("run folder: %s%s", plan.folder, f", resuming after step {checkpoint.step}" if checkpoint else "")

        prefetcher = self._prefetch_images(tasks) if plan.modes else None
        if plan.trains:
            await self._fit_to_gpu()
        await self.start_engine()
        if plan.modes:
            self.manager = RolloutManager(self._args, self.hooks, tasks, self.workers)
            self.manager.score_with_teacher = self.teacher.score if self.teacher else None
            if prefetcher:
                self.manager.on_upcoming = partial(prefetcher.expect, "train")
            self._stack.push_async_callback(self.manager.close)
        if not (plan.replay or self._args.sft.data):
            self.source = self.manager
        if plan.trains:
            await self.start_learner()
            if checkpoint:
                try:
                    self.source.restore(position)
                except KeyError as error:
                    file = checkpoint.path / layout.POSITION_FILE
                    raise layout.damaged(file, f"it lacks {error}", checkpoint.way_around) from None
                await self.load(checkpoint)
            else:
                started_from = fingerprint(self._args.model)
            await self.engine.adopt(self.learner)
        if measures:
            measures |= await served_by(self._args, self.engine)
            check_same_eval(self._args, plan.folder, measures)
        # Last, as it sets aside what came after the checkpoint: a start that fails leaves the folder as it was.
        self.folder.begin(self.resumed_at, started_from, plan.purpose, **{MEASURES: measures} if measures else {})

    async def load(self, checkpoint: layout.Checkpoint) -> None:
        try:
            await self.learner.load(checkpoint.path)
        except DamagedCheckpoint as error:
            raise UsageError(f"{error}. Restore it from a copy, or {checkpoint.way_around}") from None

    async def start_learner_alone(self) -> Learner:
        """This is the whole set-up of a rebuild, which samples nothing."""
        await self._fit_to_gpu()
        await self.start_engine()
        await self.start_learner()
        return self.learner

    def _prefetch_images(self, tasks: TaskSource) -> Prefetcher | None:
        """The first ones come while the model loads. On a cluster, this helps if the nodes share the cache."""
        envs = (*self._args.env, *self._args.eval.envs)
        if not self.caller.loops or all(env.loop == "localhost" for env in envs):
            return None
        prefetcher = Prefetcher(self.caller.loops)
        self._stack.push_async_callback(prefetcher.close)
        if not self.resumed_at:
            prefetcher.expect("eval", self.held_out[: self._args.max_in_flight])
            prefetcher.expect("train", tasks.upcoming(self._args.rollout_batch_size))
        return prefetcher

    def check_model(self) -> None:
        """Refuses what its config shows that it cannot be trained with."""
        args = self._args
        check_trainable_model(args.model)
        check_vision(args.model, args.vision)
        check_degrees(args, Degrees.of(args))
        rope_overrides(args)

    def load_hooks(self) -> None:
        self.hooks = Hooks(self._args)

    def read_tasks(self) -> None:
        tasks = self._tasks = JobTasks(self._args)
        if "train" in self.plan.modes:
            self.tasksets = tasks.training()
            self.random_tasksets = set(tasks.drew_at_random)
        if self.plan.evaluates:
            self.held_out = tasks.held_out()
        tasks.check_exclusions()

    async def connect_teacher(self) -> None:
        """A replay has the logprobs that a server gave."""
        args = self._args
        if args.teacher.model:
            check_teacher(args.teacher.model, args.model)
            check_turn_ends(args, repr(args.teacher.model), eos_token_ids(args.teacher.model))
            self._teacher_context = model_config(args.teacher.model).get("max_position_embeddings") or math.inf
        elif args.teacher.urls and not self.plan.replay:
            self.teacher = ServedTeacher(args)
            self._stack.push_async_callback(self.teacher.close)
            await self.teacher.connect()
            self._teacher_context = self.teacher.context_length

    def known_tasks(self) -> list[Draw]:
        """Every training task, but for those of endless tasksets."""
        return [draw for taskset in self.tasksets for draw in taskset.known()]

    def build_caller(self) -> None:
        self.caller = RolloutCaller(self._args)
        self._stack.push_async_callback(self.caller.close)

    async def start_environments(self, *, checks_tasks: bool = True) -> None:
        """Starts them in the processes that will play them. An audit checks each task by itself."""
        args = self._args
        modes = self.plan.modes
        self.caller.check_sampling(modes)
        if checks_tasks and (loops := self.caller.loops):
            for draw in self.known_tasks():
                loops["train"][draw.env].check_task(draw.task)
            for draw in self.held_out:
                loops["eval"][draw.env].check_task(draw.task)
            for number, taskset in enumerate(self.tasksets):
                if not isinstance(taskset.tasks, list):  # Its first task stands for the endless rest.
                    first = list(islice(taskset.tasks, 1))
                    self.tasksets[number] = replace(taskset, tasks=chain(first, taskset.tasks))
                    for task in first:
                        loops["train"][taskset.env].runner.check_images(task)
        if not worker_count(args):
            return await self.caller.start(modes)
        spec = WorkerSpec(args=args, modes=modes, read_tasks=read_in_worker, sample=self._tasks.sample)
        self._pool = self._services.pool(spec)
        self._stack.push_async_callback(self._pool.close)
        await self._pool.started()

    @cached_property
    def _services(self) -> "LocalServices | ClusterServices":
        return open_services(self._args, self._stack)

    async def trainer_host(self) -> Host | None:
        return await self._services.trainer_host() if Hardware.for_trainer(self._args).device == "cuda" else None

    async def plan_memory(self, host: Host | None) -> "MemoryPlan | None":
        """Returns None for a model that cannot be traced, which is no reason to refuse it."""
        from harness.trainer.memory_plan import plan_memory  # Here, as only training needs torch.

        try:
            self._memory = await in_thread(plan_memory, self._args, Hardware.for_trainer(self._args), host)
        except UsageError:
            raise
        except Exception as error:  # It may be any architecture.
            log.warning("there is no memory plan, as a step cannot be traced: %s", describe(error)[:200])
        return self._memory

    async def _fit_to_gpu(self) -> None:
        if (host := await self.trainer_host()) and (memory := await self.plan_memory(host)):
            log.log(logging.WARNING if memory.is_fitted else logging.INFO, "memory: %s", memory)
            if memory.risk:
                log.warning("%s", memory.risk)

    async def start_engine(self) -> None:
        """Starts it, and connects the workers to it."""
        if not self.plan.modes:
            self.engine = NoEngine()
            return
        self.engine = await self._services.engine(
            self._engine_folder(),
            training=self.plan.purpose != "eval",
            gpu_share=self._memory.server_share if self._memory else SHARE_BESIDE_TRAINER,
        )
        if self.engine.context_length > self._teacher_context:
            raise UsageError(
                f"a rollout may have {self.engine.context_length} tokens, which is more than the teacher reads: "
                f"set engine.context_length to {self._teacher_context} or less"
            )
        self.caller.engine = self.engine
        workers: Workers = self.caller
        if self._pool:
            self._stack.push_async_callback(self._pool.close)  # Again, so that they end before the engine does.
            await self._pool.connect(self.engine)
            workers = Supervisor(self._pool)
        if self.plan.purpose == "eval":
            workers = self.journal = JournaledWorkers(self._args, workers, self.plan.folder, self.held_out)
            self._stack.callback(self.journal.close)
        self.workers = Admission(self._args, workers)

    async def take_workers_notes(self) -> None:
        if self._pool:
            await self._pool.take_notes()

    def _engine_folder(self) -> Path:
        if self.plan.purpose != "check":
            return self.plan.folder
        # A check leaves nothing behind. It works beside the run folder, where servers on other nodes can see it.
        parent = next(path for path in self.plan.folder.absolute().parents if path.exists())
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix=".harness-check-", dir=parent)))

    async def start_learner(self) -> None:
        self.learner = await self._services.learner(
            self._memory.trainer_args(self._args) if self._memory else self._args
        )
        self.learner.room = lambda: self.engine.offloaded(self.learner)
