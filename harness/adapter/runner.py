"""Plays single episodes of one Verifiers environment against an engine."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.acp import ACPHarness
from verifiers.v1.clients.train import tool_to_wire
from verifiers.v1.configs.harness import SkillSource
from verifiers.v1.env import RunSlot
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing

from harness.adapter import gateway, patches, toolsets
from harness.adapter.agent_run import InProcessAgent, opening_messages
from harness.adapter.box_use import noting
from harness.adapter.endpoints import clients_in
from harness.adapter.env_config import blaming, resolve
from harness.adapter.episode import Episode, current_episode
from harness.adapter.grading_record import is_stock
from harness.adapter.harbor import needs as harbor
from harness.adapter.rejections import Fault
from harness.adapter.replies import prompt_urls
from harness.adapter.samples import to_samples
from harness.adapter.seats import MakeAgent, RuntimeConfig, arrange, check_needs_no_shell, needs_a_shell
from harness.chat.format import chat_format
from harness.config.rules import check_servable, check_trainable
from harness.config.schema import DOCKERFILE, Config, EnvConfig
from harness.config.verifiers_tables import check_client
from harness.errors import TaskRefused, UsageError
from harness.models.vision.encoder import why_no_images
from harness.runtime.outages import waiting_out
from harness.runtime.redaction import remember_secrets
from harness.runtime.seeds import TaskRandomness
from harness.state import Mode, RolloutState, Status


class EpisodeRunner:
    """The runner starts one Verifiers environment and plays its episodes. Building it checks, and starts nothing."""

    def __init__(self, args: Config, env: EnvConfig, default_runtime: RuntimeConfig, make_agent: MakeAgent) -> None:
        self._args = args
        self._config = env
        resolved = resolve(env, args.seed)
        self._taskset_config = resolved.config.taskset
        self.endpoints = list(clients_in(resolved.config, "env"))
        self.chat = None if args.client.base_url else chat_format(args)
        with blaming(env), TaskRandomness(args.seed):
            config, self.seats = arrange(args, env, resolved, self.chat, default_runtime, make_agent)
            self.environment = _load(config)
            _watch_finalize(self.environment)
            taskset = self.environment.taskset
            self._shared_toolsets = taskset.toolsets(taskset.config)
            self._toolsets = [*self._shared_toolsets, *taskset.task_type().toolsets(taskset.config.task)]
            self._shell_less = [name for name, seat in self.seats.items() if seat.lacks_the_default_shell]
            self._check_seats()
            self._context = self._model_context()
        # The environment's defaults name variables that the recipe does not.
        remember_secrets(config.model_dump(warnings=False))
        remember_secrets(env.model_dump(warnings=False))
        remember_secrets(self._context.client.model_dump())
        self._resources: AsyncExitStack | None = None
        self._starting = asyncio.Lock()

    @property
    def has_toolsets(self) -> bool:
        return bool(self._toolsets)

    def _check_seats(self) -> None:
        if self._shell_less and not self._toolsets:
            check_needs_no_shell(self._config, self._shell_less[0], self.environment.taskset.task_type())
        is_hosted = any(isinstance(seat.agent, InProcessAgent) for seat in self.seats.values())
        for toolset in self._toolsets:
            needs_a_server = not (toolset.config.url or (is_hosted and toolsets.runs_in_process(toolset, on_host=True)))
            if needs_a_server and type(toolset).__module__ == "__main__":
                raise UsageError(f"{type(toolset).__name__} needs an MCP server, so move it to a module of its own")
        for seat in self.seats.values():
            agent = seat.agent
            self._check_skills(agent.config.skills)
            if len(self.seats) == 1:  # With several, which of them gets the taskset's tasks shows only in play.
                runtime: Any = seat.runtime
                validate_pairing(agent, self.environment.taskset.task_type(), runtime, tools=self._toolsets)
                if self._toolsets and isinstance(agent, InProcessAgent) and not agent.takes_toolsets:
                    raise UsageError(
                        f"environment {self._config.name!r} has toolsets, which your agent would never offer: "
                        "give it the parameters `tools` and `call_tool`"
                    )
            has_own_tools = agent.own_tools() if isinstance(agent, InProcessAgent) else _calls_tools(agent)
            uses_tools = has_own_tools or self._toolsets
            if uses_tools and seat.plays_the_model and self.chat and not self.chat.shows_tools:
                raise UsageError(
                    f"environment {self._config.name!r} uses tools, which the chat template of {self._args.model!r} "
                    "drops or writes in an unknown form; use a model with tool calls, or set renderer.name"
                )

    def _model_context(self) -> vf.ModelContext:
        args = self._args
        if self.chat:  # Never dialled: this kind of config only tells Verifiers that replies come whole.
            return vf.ModelContext(args.model, vf.TrainClientConfig(base_url="engine:", api_key_var=""))
        client: Any = check_client(args.client)
        sampling = vf.SamplingConfig(**args.sampling.model_dump(exclude_unset=True) | args.eval.sampling)
        return vf.ModelContext(args.model, client, sampling)

    def check_sampling(self, mode: Mode) -> None:
        """For a job, which has the engine that its config names. Which of several seats train shows only in play."""
        for seat in self.seats.values():
            if self.chat and seat.plays_the_model:
                check_servable(self._args, seat.sampling[mode])
                if mode == "train" and len(self.seats) == 1:
                    check_trainable(self._args, seat.sampling[mode])

    def check_task(self, task: vf.Task) -> None:
        """Refuse a task whose container image or shell some seat could not provide, or that the model cannot see."""
        harbor.check_readable(task, self._taskset_config)
        self.check_images(task)
        self._check_skills(task.data.skills)
        harbor.check_variables(task.data, self._config)
        if self._shell_less and not self._toolsets and (task.data.workdir or task.data.artifacts):
            raise UsageError(needs_a_shell(self._config, self._shell_less[0], "its tasks work on files"))
        with blaming(self._config):
            for seat in self.seats.values() if task.data.image is not None else ():
                runtime: Any = seat.runtime
                resolve_runtime_config(runtime, task)
                if task.data.image.startswith(DOCKERFILE) and runtime.type != "bubblewrap":
                    raise TaskRefused(f"the task {task.data.name} has only a Dockerfile, which only a box can build")

    def _check_skills(self, skills: list[SkillSource]) -> None:
        where = f"environment {self._config.name!r}"
        for folder in (skill for skill in skills if isinstance(skill, Path)):
            if not (folder / "SKILL.md").is_file():
                raise UsageError(f"{where}: the skill {folder} is not a folder with a SKILL.md")
        if skills and not any(seat.agent.SUPPORTS_SKILLS for seat in self.seats.values()):
            raise UsageError(f"{where} has skills, which its agent cannot take: use 'shell', or one that can")

    def check_images(self, task: vf.Task) -> None:
        if prompt_urls(task.data) and self._why_no_images:
            raise UsageError(f"the tasks of {self._config.name!r} show images, but {self._why_no_images}")

    @cached_property
    def _why_no_images(self) -> str | None:
        """Which of several seats gets a task's prompt shows only in play."""
        is_for_the_model = self.chat and all(seat.plays_the_model for seat in self.seats.values())
        return why_no_images(self._args) if is_for_the_model else None

    def replace_agent(self, agent: vf.Harness) -> None:
        """Gives `agent` the seats of the run's model. Call it before `start`."""
        for name, seat in self.seats.items():
            if seat.plays_the_model:
                self.seats[name] = replace(seat, agent=agent, is_ours=True)

    def prompt_length(self, task: vf.Task) -> int:
        """Tokens in the task's own first prompt, with the tools that are known before a rollout."""
        assert self.chat
        specs = [spec for toolset in self._toolsets for spec in toolsets.tool_specs(toolset)]
        for seat in self.seats.values():
            if isinstance(seat.agent, InProcessAgent):
                specs += seat.agent.own_tools()
        messages = opening_messages(task.data) or [{"role": "user", "content": ""}]
        return len(self.chat.prompt_now(messages, [tool_to_wire(spec) for spec in specs] or None).ids)

    async def start(self, first: Callable[[], Awaitable[None]]) -> None:
        """Awaits `first`, and starts the environment, its shared toolsets and the gateway, unless they run."""
        if self._resources:
            return
        async with self._starting, AsyncExitStack() as stack:
            if self._resources:
                return
            await first()
            our_agents = {name: seat.agent for name, seat in self.seats.items() if seat.is_ours}
            with blaming(self._config):
                shared_tools = await self._host_shared_toolsets(stack)
                await stack.enter_async_context(
                    gateway.serving(self.environment, self._context, our_agents, shared_tools)
                )
            self._resources = stack.pop_all()

    async def _host_shared_toolsets(self, stack: AsyncExitStack) -> list[toolsets.Tool] | None:
        """Returns None if Verifiers must serve them, because an agent or a toolset is outside this process."""
        agents_here = all(isinstance(seat.agent, InProcessAgent) for seat in self.seats.values())
        tools_here = all(toolsets.runs_in_process(toolset, on_host=True) for toolset in self._shared_toolsets)
        if not (agents_here and tools_here):
            return None
        tools = []
        for toolset in self._shared_toolsets:
            tools += await stack.enter_async_context(toolsets.host(toolset, None))
        return tools

    async def close(self) -> None:
        if resources := self._resources:
            self._resources = None
            await resources.aclose()

    async def play(self, episode: Episode) -> list[RolloutState]:
        """Plays the episode. If a service was down before any turn was taken, it waits and plays it anew."""
        samples: list[RolloutState] = []

        async def attempt() -> None:
            nonlocal samples
            episode.begin_anew()
            samples = await self._play_once(episode)
            has_turns = any(run.session.trace.calls for run in episode.runs.values())
            if episode.failures.met_an_outage and samples[0].status == Status.FAILED and not has_turns:
                raise _SetUpOutage(samples[0].error)

        with suppress(_SetUpOutage):
            service = f"a service of the set-up of {self._config.name}"
            await waiting_out(service, attempt, lambda error: isinstance(error, _SetUpOutage))
        return samples

    async def _play_once(self, episode: Episode) -> list[RolloutState]:
        """Runs Verifiers' lifecycle of set-up, agents and rewards. The deadline starts here, and ends any wait."""
        slot = RunSlot(episode.task)

        async def lifecycle() -> None:
            patches.current_episode.set(episode)  # In the scope's own context.
            if episode.randomness:
                episode.randomness.reseed()
            with noting(episode.failures.box_use):
                await self.environment.run_slot(slot, self._context)

        broken_off = None
        try:
            await episode.scope(self._args.rollout_timeout_s).run(lifecycle)
        except Exception as error:
            broken_off = error
        fault = episode.failures.verdict(self.environment, slot, broken_off)
        return to_samples(slot, episode, fault, is_lone_run=type(self.environment).run is vf.SingleAgentEnv.run)

    def fail(self, episode: Episode, fault: Fault) -> list[RolloutState]:
        """Returns the samples of an episode that cannot start."""
        return to_samples(RunSlot(episode.task), episode, fault)


class _SetUpOutage(Exception):
    """An episode could not be set up, as a service was down."""


def _load(config: vf.EnvConfig) -> vf.Env:
    """Verifiers' `timeout.episode` would throw away the runs that it ends, so a deadline of ours takes its place."""
    seconds = config.timeout.episode
    if seconds is None:
        return vf.load_environment(config)
    env = vf.load_environment(
        config.model_copy(update={"timeout": config.timeout.model_copy(update={"episode": None})})
    )
    run = env.run
    vars(env)["run"] = lambda task, agents: current_episode().scope(seconds).run(lambda: run(task, agents))
    return env


def _watch_finalize(env: vf.Env) -> None:
    own = None if is_stock(env.finalize, vf.Env.finalize) else env.finalize

    def finalize(task: vf.Task, played: vf.Episode) -> Awaitable[None]:
        return current_episode().finalize(own and partial(own, task, played), played.traces)

    vars(env)["finalize"] = finalize


def _calls_tools(agent: vf.Harness) -> bool:
    """Some of Verifiers' agents are known to call tools. Any other shows it at its first request."""
    return agent.config.id == "bash" or isinstance(agent, ACPHarness)
