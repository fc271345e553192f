"""Plays a task with its reference solution, or with nothing, in the model's place."""

from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.tasksets.harbor.taskset import HarborTask

from harness.adapter.agent_run import InProcessAgent
from harness.adapter.harbor import phases
from harness.adapter.loop import find_loop
from harness.config.schema import Config, EnvConfig
from harness.engines.endpoint import NoEngine
from harness.state import RolloutState

_VALIDATED = "validated"


def has_solution(task: vf.Task) -> bool:
    return _has_a_script(task) or type(task).validate is not vf.Task.validate


def _has_a_script(task: vf.Task) -> bool:
    return isinstance(task, HarborTask) and Path(task.data.task_dir, "solution/solve.sh").is_file()


class _SolutionConfig(vf.HarnessConfig):
    to_solve: dict[str | None, Any]
    """The tasks that it solves, by key. With any other, it does nothing."""


class _SolutionAgent(InProcessAgent):
    EXECUTES_CODE = True

    async def launch(self, ctx: vf.ModelContext, trace: vf.Trace, runtime: vf.Runtime, *_: Any, **__: Any) -> Any:
        task = self.config.to_solve.get(trace.task.key)
        if task and _has_a_script(task):
            await phases.solve(task, runtime)
        elif task and (is_valid := await task.validate(runtime)) is not None:
            trace.record_metrics({_VALIDATED: float(is_valid)})
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


class SolutionRunner:
    """Everything but the agent is as in a run: the box, its network, the deadline and the grader."""

    def __init__(self, args: Config, env: EnvConfig) -> None:
        self._agent = _SolutionAgent(_SolutionConfig(id="solution", to_solve={}))
        self._loop = find_loop(env.loop)(args, env, engine=NoEngine())
        self._loop.runner.replace_agent(self._agent)
        self.aclose = self._loop.runner.close

    def check_task(self, task: vf.Task) -> None:
        self._loop.check_task(task)

    async def with_solution(self, task: vf.Task) -> RolloutState:
        solved = await self._solve(task)
        if solved.reward is not None:  # `validate` need not leave the task solved.
            solved.reward = solved.metrics.get(_VALIDATED, solved.reward)
        return solved

    async def validate(self, task: vf.Task) -> bool | None:
        """What the task's own `validate` says, if anything."""
        verdict = (await self._solve(task)).metrics.get(_VALIDATED)
        return None if verdict is None else bool(verdict)

    async def _solve(self, task: vf.Task) -> RolloutState:
        self._agent.config.to_solve[task.key] = task
        solved = await self.with_nothing(task)
        del self._agent.config.to_solve[task.key]
        return solved

    async def with_nothing(self, task: vf.Task) -> RolloutState:
        return (await self._loop.run(task, 1, "eval"))[0]
