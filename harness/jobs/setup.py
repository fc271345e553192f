"""The one way in which a job's parts are made, whatever the command.

Stages come in order of cost, so that bad input is refused before a model loads. `start_all` runs them all;
`harness check` runs them one by one, to report on each. What a stage starts ends with the exit stack.
"""

import logging
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from harness.engines.endpoint import NoEngine
from harness.engines.protocol import Engine
from harness.jobs.plan import Plan
from harness.jobs.resume import check_resume
from harness.jobs.services import Services, open_services
from harness.jobs.tasks import JobTasks
from harness.models.files import check_model, fingerprint
from harness.rollout.hooks import Hooks
from harness.rollout.manager import RolloutManager
from harness.rollout.source import BatchSource
from harness.rollout.tasks import Draw, Taskset, TaskSource
from harness.rollout.workers import Workers
from harness.seeds import seed_globals
from harness.store.folder import RunFolder
from harness.train.learner import Learner
from harness.workers.admission import Admission
from harness.workers.local import RolloutWorker

log = logging.getLogger(__name__)


class Setup:
    # Each is there once its stage has run.
    hooks: Hooks
    worker: RolloutWorker
    folder: RunFolder
    engine: Engine
    workers: Workers
    manager: RolloutManager
    source: BatchSource
    learner: Learner
    _services: Services

    def __init__(self, plan: Plan, stack: AsyncExitStack) -> None:
        self.plan = plan
        self.tasksets: list[Taskset] = []
        self.held_out: list[Draw] = []
        self.resumed_at = 0
        self._random_tasksets: set[str] = set()
        self._args = plan.args
        self._stack = stack
        seed_globals(plan.args.seed, "tasks")

    async def start_all(self) -> None:
        plan = self.plan
        self.load_hooks()
        if not plan.replay:
            self.read_tasks()
            self.build_worker()
            await self.start_environments()
        if plan.purpose == "train":
            check_model(self._args.model)

        self.folder = RunFolder(self._args, plan.folder)
        self._stack.callback(self.folder.close)
        checkpoint = self.folder.last_checkpoint()
        started_from = None
        if checkpoint:
            started_from = check_resume(self._args, plan.folder, self._random_tasksets)
            self.resumed_at = checkpoint.step
        log.info("run folder: %s%s", plan.folder, f", resuming after step {checkpoint.step}" if checkpoint else "")

        await self.start_engine()
        if plan.replay:
            self.source = plan.replay
        else:
            self.manager = RolloutManager(self._args, self.hooks, TaskSource(self._args, self.tasksets), self.workers)
            self._stack.push_async_callback(self.manager.close)
            self.source = self.manager
        if plan.purpose == "train":
            await self.start_learner()
            if checkpoint:
                self.source.restore(checkpoint.position())
                await self.learner.load(checkpoint.path)
            else:
                started_from = fingerprint(self._args.model)
            await self.engine.adopt(self.learner)
        # Last, as it forgets what came after the checkpoint: a start that fails leaves the folder as it was.
        self.folder.begin(self.resumed_at, started_from)

    def load_hooks(self) -> None:
        self.hooks = Hooks(self._args)

    def read_tasks(self) -> None:
        tasks = JobTasks(self._args)
        if self.plan.purpose != "eval":
            self.tasksets = tasks.training()
            self._random_tasksets = set(tasks.drew_at_random)
        if self.plan.evaluates:
            self.held_out = tasks.held_out()

    def known_tasks(self) -> list[Draw]:
        """Every training task, but for those of endless tasksets."""
        return [draw for taskset in self.tasksets for draw in taskset.known()]

    def build_worker(self) -> None:
        self.worker = RolloutWorker(self._args)
        self._stack.push_async_callback(self.worker.close)

    async def start_environments(self) -> None:
        if environments := self.worker.environments:
            if self.plan.purpose != "eval":
                await environments.start("train", self.known_tasks())
            await environments.start("eval", self.held_out)

    async def start_engine(self) -> None:
        """And the workers that sample from it."""
        self._services = open_services(self._args, self._stack)
        if self.plan.replay:
            self.engine = NoEngine()
            return
        self.engine = await self._services.engine(self._engine_folder(), training=self.plan.purpose != "eval")
        self.workers = await self._services.workers(self.worker)
        if self.worker.is_custom:
            self.workers = Admission(self.workers, self._args.max_in_flight)

    def _engine_folder(self) -> Path:
        if self.plan.purpose != "check":
            return self.plan.folder
        # A check leaves nothing behind. It works beside the run folder, where servers on other nodes can see it.
        parent = next(path for path in self.plan.folder.absolute().parents if path.exists())
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix=".harness-check-", dir=parent)))

    async def start_learner(self) -> None:
        self.learner = await self._services.learner()
