"""Our side of one episode: it answers the calls that `patches` diverts from Verifiers while the episode plays."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.session import RolloutSession

from harness.adapter import gateway, patches, toolsets
from harness.adapter.agent_run import AgentRun, InProcessAgent
from harness.adapter.box_use import acting_in
from harness.adapter.client import EngineClient
from harness.adapter.dialects import HttpAgentClient
from harness.adapter.endpoints import RetryingClient, check_judge_is_named, check_reachable_from
from harness.adapter.failures import Failures
from harness.adapter.grading_record import ENV_FINALIZE, FINALIZE, Recorder, seed_grader
from harness.adapter.harbor.needs import verifier_timeout
from harness.adapter.overtime import DEADLINE
from harness.adapter.replies import prompt_urls
from harness.adapter.run_timer import RunTimer
from harness.adapter.seats import Seat
from harness.chat.format import ChatFormat
from harness.config.rules import check_trainable
from harness.config.schema import Config, EnvConfig
from harness.engines.protocol import Engine
from harness.runtime.activity import Activity
from harness.runtime.error_text import describe
from harness.runtime.outages import waiting_out
from harness.runtime.scope import EpisodeScope
from harness.runtime.seeds import EpisodeRandomness, derive_seed
from harness.state import Mode


@dataclass(kw_only=True)
class Episode:
    """An episode is one play of a task by all its seats. It gives each seat's run its client and its tools."""

    args: Config
    env: EnvConfig
    seats: dict[str, Seat]
    chat: ChatFormat | None
    engine: Engine
    task: vf.Task
    mode: Mode
    number: int
    """Its place in its group."""
    group_index: int | None
    """None in a job, where the manager numbers the groups."""
    seed: int
    affinity: int
    """Shared by a group's episodes, so that one server has their prompt in its cache."""
    activity: Activity = field(init=False)
    runs: dict[str, AgentRun] = field(init=False)
    """By the id of each run's trace."""
    randomness: EpisodeRandomness | None
    """None where a user's code calls the loop, as its generators are not ours to seed."""
    failures: Failures = field(init=False)
    recorder: Recorder = field(init=False)

    def __post_init__(self) -> None:
        self.begin_anew()

    def begin_anew(self) -> None:
        self.runs = {}
        self.failures = Failures(self.env, self.runs)
        self.recorder = Recorder(self.task)

    def scope(self, seconds: float) -> EpisodeScope:
        return EpisodeScope(self.engine.clock, seconds, self.randomness, self.failures.overtime)

    def open_run(self, session: RolloutSession, endpoint_client: Callable[[], vf.Client]) -> vf.Client:
        seat = self.seats[session.trace.agent.name]
        client: EngineClient | RetryingClient
        if self.chat and seat.plays_the_model:
            sampling = seat.sampling[self.mode]
            if self.mode == "train" and session.trace.agent.trainable:
                check_trainable(self.args, sampling)
                if self.args.trainer.sampling_replay:
                    sampling = sampling.model_copy(update={"reports_sampling_mask": True})
            seed = derive_seed(self.seed, len(self.runs))
            client = EngineClient(self.engine, self.chat, sampling, seed, self.affinity, self.mode)
        else:
            client = RetryingClient(endpoint_client(), _may_name(seat, session.trace.task.data))
        is_policy = session.trace.agent.trainable and seat.plays_the_model
        timer = RunTimer(self.engine.clock, lambda: client.waited_s)
        run = self.runs[session.trace.id] = AgentRun(session, client, timer, self.randomness, is_policy=is_policy)
        run.may_go_on = seat.agent.EXECUTES_CODE or not getattr(seat.agent, "is_built_in", False)
        if is_policy and self.failures.overtime.is_given:
            session.trace.stop(DEADLINE)
        self.activity.set("agent")
        return HttpAgentClient(client) if isinstance(client, EngineClient) else client

    def run_of(self, trace: vf.Trace) -> AgentRun:
        return self.runs[trace.id]

    def note_dialogue(self, trace: vf.Trace) -> None:
        self.runs[trace.id].may_go_on = True

    async def act(self, session: vf.HarnessSession, turn: Callable[[], Awaitable[None]]) -> None:
        """Waits until the agent yields, or crashes, or the deadline cuts it off."""
        with acting_in(session.runtime):
            try:
                async with self.runs[session.trace.id].timer.acting():
                    await turn()
            except vf.HarnessError as error:
                if not self.failures.excuses_crash(session, error):
                    raise
            finally:
                self.failures.settle_rejection(session.trace)

    def close_run(self, trace: vf.Trace) -> None:
        self.runs[trace.id].close()
        self.activity.set("grader")

    def closing(self, task: vf.Task, trace: vf.Trace) -> AbstractContextManager[None]:
        return self.recorder.closing(task, trace, self._number_of(trace), self.failures.was_played_soundly(trace))

    @contextmanager
    def calling(self, name: str, trace: vf.Trace) -> Iterator[None]:
        """Holds a call of the task's set-up, its `finalize` or one of its rewards."""
        if not trace.timing.finalize.start:
            yield
            self.recorder.note_set_up()
            return
        is_finalizing = self.recorder.awaits_finalize(trace)
        if self.randomness and not (is_finalizing and self.recorder.has_nothing_to_finalize(trace)):
            seed_grader(self.seed, self._number_of(trace), FINALIZE if is_finalizing else name)
        with self.recorder.finalizing(trace) if is_finalizing else nullcontext():
            yield

    def _number_of(self, trace: vf.Trace) -> int | None:
        return list(self.runs).index(trace.id) if trace.id in self.runs else None

    def note_agent_metric(self, trace: vf.Trace, name: str, result: object) -> None:
        self.recorder.note_result(trace, name, result, "agent_metrics")

    async def finalize(self, finalize: Callable[[], Awaitable[None]] | None, traces: list[vf.Trace]) -> None:
        """Waits for the environment's own `finalize`, if it has one."""
        self.recorder.note_run_returned(traces)
        if finalize:
            with self.randomness or nullcontext():
                if self.randomness:
                    seed_grader(self.seed, None, ENV_FINALIZE)
                await finalize()

    async def grade(self, name: str, reward: Callable[[], Awaitable[object]], given: dict[str, Any]) -> object:
        """Waits for one reward. One that finds a service down is called again."""

        async def within_limit() -> object:
            async with asyncio.timeout(verifier_timeout(given["task"], given["trace"], self.env)):
                return await reward()

        service = f"a service of the reward {name} of {self.env.name}"
        result = await self.failures.grade(given["trace"], lambda: waiting_out(service, within_limit))
        self.recorder.note_result(given["trace"], name, result)
        return result

    def excuses_error(self, trace: vf.Trace, error: Exception) -> bool:
        return self.failures.excuses_error(trace, error)

    def note_error(self, error: Exception) -> None:
        self.failures.note_episode_error(error)

    @asynccontextmanager
    async def serve_tools(
        self, stock: patches.ServeTools, own: list[vf.Toolset], runtime: vf.Runtime, **how: Any
    ) -> AsyncIterator[dict[str, str]]:
        """Hands an in-process agent the toolsets that can run beside it. Verifiers serves the rest by URL."""
        run = self.runs.get(how["state_route"])
        async with AsyncExitStack() as stack:
            remote = own
            if run and isinstance(self.seats[run.session.trace.agent.name].agent, InProcessAgent):
                run.tools += how["shared"].pop(gateway.IN_PROCESS, ())
                remote = []
                for toolset in own:
                    if toolsets.runs_in_process(toolset, on_host=runtime.type == "subprocess"):
                        run.tools += await _host(toolset, run.session.trace.task.data, stack)
                    else:
                        remote.append(toolset)
            urls = {}
            if remote or how["shared"]:
                urls = await stack.enter_async_context(stock(remote, runtime, **how))
            yield urls
        if begin_grading := getattr(runtime, "begin_grading", None):  # Only a loop's own runtime has it.
            await begin_grading()

    def check_judge(self, config: vf.BaseClientConfig) -> None:
        check_judge_is_named(config, self.env)
        check_reachable_from(self.engine, config, "a judge")


def _may_name(seat: Seat, task: vf.TaskData) -> list[str] | None:
    """The addresses that an agent in a box may pass on to an endpoint. None for one that could fetch any itself."""
    if isinstance(seat.agent, InProcessAgent) or isinstance(seat.runtime, vf.SubprocessConfig):
        return None
    return prompt_urls(task)


async def _host(toolset: vf.Toolset, task: vf.TaskData, stack: AsyncExitStack) -> list[toolsets.Tool]:
    try:
        return await stack.enter_async_context(toolsets.host(toolset, task))
    except Exception as error:
        raise vf.ToolsetError(f"{type(toolset).__name__} set-up: {describe(error)}") from error


def current_episode() -> Episode:
    episode = patches.current_episode.get()
    assert isinstance(episode, Episode)
    return episode


def run_of(trace: vf.Trace) -> AgentRun:
    """Returns the run through which an in-process agent takes its turns."""
    return current_episode().run_of(trace)
