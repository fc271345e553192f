"""Plays episodes of one Verifiers environment against an engine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.clients.train import tool_to_wire
from verifiers.v1.env import RunSlot
from verifiers.v1.session import RolloutSession
from verifiers.v1.utils.compile import validate_pairing

from harness.activity import Activity, tracked
from harness.adapter import patches, toolsets
from harness.adapter.client import EngineClient
from harness.adapter.endpoints import RETRIES, RetryingClient, falls_back_to_hosted, secrets_of
from harness.adapter.environment import blaming, resolve
from harness.adapter.run import AgentRun, InProcessAgent, opening_messages
from harness.adapter.samples import to_samples
from harness.adapter.seats import Placement, arrange
from harness.config.rules import check_trainable
from harness.config.schema import Config, EnvConfig
from harness.engines.protocol import Engine
from harness.errors import UsageError, describe
from harness.models.chat_format import chat_format
from harness.seeds import derive_seed
from harness.state import Mode, RolloutState, fail


class EpisodeRunner:
    def __init__(self, args: Config, env: EnvConfig, placement: Placement) -> None:
        self.args, self.config = args, env
        self._turnstile = asyncio.Lock()
        config, ours = resolve(env)
        self.chat = None if args.client.base_url else chat_format(args)
        with blaming(env):
            config, self.seats = arrange(args, env, config, ours, placement, self.chat)
            self.env = vf.load_environment(config)
            taskset = self.env.taskset
            self._shared = taskset.toolsets(taskset.config)
            self.toolsets = [*self._shared, *taskset.task_type().toolsets(taskset.config.task)]
            self._check_seats()
            self._ctx = self._model_context()
        self._secrets = secrets_of([self._ctx.client, config])

    def _check_seats(self) -> None:
        for seat in self.seats.values():
            agent = seat.agent
            if len(self.seats) == 1:  # With several, which of them gets the taskset's tasks shows only in play.
                validate_pairing(agent, self.env.taskset.task_type(), seat.runtime, tools=self.toolsets)
            own = agent.own_tools() if isinstance(agent, InProcessAgent) else agent.config.id == "bash"
            if (own or self.toolsets) and seat.plays_the_model and self.chat and not self.chat.shows_tools:
                raise UsageError(
                    f"environment {self.config.name!r} uses tools, which the chat template of {self.args.model!r} "
                    "drops or writes in an unknown form; use a model with tool calls, or set renderer.name"
                )

    def _model_context(self) -> vf.ModelContext:
        args = self.args
        if self.chat:  # Never dialled: this kind of config only tells Verifiers that replies come whole.
            return vf.ModelContext(args.model, vf.TrainClientConfig(base_url="engine:", api_key_var=""))
        client = vf.EvalClientConfig.model_validate(args.client.model_dump())
        sampling = vf.SamplingConfig(**args.sampling.model_dump(exclude_unset=True))
        return vf.ModelContext(args.model, client, sampling)

    def prompt_length(self, task: vf.Task) -> int:
        """Tokens in the task's own first prompt, with the tools that are known before a rollout."""
        assert self.chat
        specs = [spec for toolset in self.toolsets for spec in toolsets.tool_specs(toolset)]
        specs += [
            s for seat in self.seats.values() if isinstance(seat.agent, InProcessAgent) for s in seat.agent.own_tools()
        ]
        messages = opening_messages(task.data) or [{"role": "user", "content": ""}]
        return len(self.chat.render_now(messages, [tool_to_wire(spec) for spec in specs] or None))

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        in_process = all(isinstance(seat.agent, InProcessAgent) for seat in self.seats.values())
        local = in_process and all(toolsets.runs_in_process(toolset, on_host=True) for toolset in self._shared)
        ours = {name: seat.agent for name, seat in self.seats.items() if seat.is_ours}
        async with AsyncExitStack() as stack:
            with blaming(self.config):
                shared: list[toolsets.Tool] = []
                for toolset in self._shared if local else ():
                    shared += await stack.enter_async_context(toolsets.host(toolset, None))
                await stack.enter_async_context(patches.serving(self.env, self._ctx, ours, shared if local else None))
            yield

    async def play(
        self, task: vf.Task, engine: Engine, mode: Mode, seed: int, number: int, admission: asyncio.Semaphore
    ) -> list[RolloutState]:
        """Episode `number` of the group that has `seed`. Its deadline starts once it is admitted."""
        slot, broke = RunSlot(task), None
        with tracked("queue") as activity:
            async with admission:
                # One start at a time, so that thousands do not hold up the replies to the first.
                async with self._turnstile:
                    await asyncio.sleep(0)
                activity.set("environment")
                episode = Episode(self, engine, mode, derive_seed(seed, number), seed, activity)
                token = patches.current_episode.set(episode)
                try:
                    async with engine.clock.timeout(self.args.rollout_timeout_s):
                        await self.env.run_slot(slot, self._ctx)
                except TimeoutError:
                    broke = ("deadline", f"not finished in {self.args.rollout_timeout_s:g} s")
                except Exception as error:
                    broke = "environment", describe(error)
                finally:
                    patches.current_episode.reset(token)
        samples = to_samples(self, slot, episode.runs)
        for sample in samples:
            sample.episode, sample.env = number, self.config.name
            if broke:
                fail(sample, *broke)
            for secret in self._secrets if sample.error else ():  # An endpoint's error may quote its key.
                sample.error = sample.error and sample.error.replace(secret, "<redacted>")
        return samples


class Episode:
    """Answers the calls that `patches` diverts from Verifiers while one episode plays."""

    def __init__(self, runner: EpisodeRunner, engine: Engine, mode: Mode, seed: int, affinity: int, activity: Activity):
        self.runs: dict[str, AgentRun] = {}
        self._runner, self._engine, self._mode, self._activity = runner, engine, mode, activity
        self._seed, self._affinity = seed, affinity

    def open_run(self, session: RolloutSession, endpoint_client: Callable[[], vf.Client]) -> vf.Client:
        chat, seat = self._runner.chat, self._runner.seats[session.trace.agent.name]
        client: vf.Client
        if chat and seat.plays_the_model:
            if self._mode == "train" and session.trace.agent.trainable:
                check_trainable(seat.sampling)
            seed = derive_seed(self._seed, len(self.runs))
            client = EngineClient(self._engine, chat, seat.sampling, seed, self._affinity)
        else:
            client = RetryingClient(endpoint_client())
        self.runs[session.trace.id] = AgentRun(session, client)
        self._activity.set("agent")
        return client

    def close_run(self) -> None:
        self._activity.set("grader")

    @asynccontextmanager
    async def serve_tools(
        self, stock: Callable[..., Any], own: list[vf.Toolset], runtime: vf.Runtime, **how: Any
    ) -> AsyncIterator[dict[str, str]]:
        """Hands an in-process agent the toolsets that can run beside it. Verifiers serves the rest by URL."""
        run, runner = self.runs.get(how["state_route"]), self._runner
        async with AsyncExitStack() as stack:
            if run and isinstance(runner.seats[run.session.trace.agent.name].agent, InProcessAgent):
                task, remote = run.session.trace.task, []
                run.tools += how["shared"].pop(patches.IN_PROCESS, ())
                for toolset in own:
                    if not toolsets.runs_in_process(toolset, on_host=runtime.type == "subprocess"):
                        remote.append(toolset)
                        continue
                    try:
                        run.tools += await stack.enter_async_context(toolsets.host(toolset, task.data))
                    except Exception as error:
                        raise vf.ToolsetError(f"{type(toolset).__name__} set-up: {describe(error)}") from error
                own = remote
            yield await stack.enter_async_context(stock(own, runtime, **how)) if own or how["shared"] else {}

    def check_judge(self, config: vf.BaseClientConfig, client: Any) -> Any:
        if falls_back_to_hosted(config, str(self._runner.config.extras)):
            raise UsageError("a judge would call Verifiers' hosted service; give it a base_url of its own")
        client.max_retries = RETRIES
        return client
