"""Who plays each seat of an environment, where, and against which model. What cannot work is refused here."""

import logging
from dataclasses import dataclass
from typing import Any, Protocol

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.configs.agent import agent_config_fields

from harness.adapter.endpoints import clients_in, falls_back_to_hosted
from harness.config.load import explain
from harness.config.schema import Config, EnvConfig, SamplingConfig
from harness.engines.protocol import Sampling
from harness.errors import UsageError
from harness.models.chat_format import ChatFormat

log = logging.getLogger(__name__)

DEFAULT_MAX_TURNS = 64


class Placement(Protocol):
    """What a loop decides."""

    def agent(self, table: dict[str, Any] | None) -> vf.Harness:
        """One of our agents, from its `harness` table; with None, the loop's default."""

    def runtime(self) -> Any:
        """The runtime config of a seat that names none."""


@dataclass(frozen=True)
class Seat:
    agent: vf.Harness
    is_ours: bool
    runtime: Any
    plays_the_model: bool
    """False if it has an endpoint of its own."""
    sampling: Sampling


def arrange(
    args: Config,
    env: EnvConfig,
    config: vf.EnvConfig,
    ours: dict[str, dict[str, Any]],
    placement: Placement,
    chat: ChatFormat | None,
) -> tuple[vf.EnvConfig, dict[str, Seat]]:
    """`config` with every hosted or unlimited default replaced, and its seats."""
    for path, client in clients_in(config, "env"):
        if falls_back_to_hosted(client, str(env.extras)):
            raise UsageError(f"{path} would call Verifiers' hosted service; give it a base_url of its own")
    bundled = vf.default_agent_harness(config.taskset.id)
    seats, specs = {}, {}
    for name, spec in agent_config_fields(config).items():
        named = spec.harness or (bundled if bundled.id != "bash" else None)
        table = ours.get(name)
        if table is None and named and named.id == "null" and "harness" not in env.extras.get(name, {}):
            log.info("seat %r asks for the null agent, and gets its in-process twin, the chat agent", name)
            table = named.model_dump(exclude_unset=True) | {"id": "chat"}
        is_ours = table is not None or named is None
        agent = placement.agent(table) if is_ours or named is None else vf.load_harness(named)
        runtime = spec.runtime if "runtime" in spec.model_fields_set else placement.runtime()
        if agent.EXECUTES_CODE and isinstance(runtime, vf.SubprocessConfig) and not env.allow_host_commands:
            raise UsageError(
                f"the agent {agent.config.id!r} would run the model's commands on this machine; "
                "use loop = 'sandbox', or set env.allow_host_commands"
            )
        if spec.client is None and spec.model not in (None, args.model) and chat:
            raise UsageError(f"env.{name}.model names another model, so it needs env.{name}.client.base_url")
        update: dict[str, Any] = {"runtime": runtime, "max_turns": spec.max_turns or DEFAULT_MAX_TURNS}
        if is_ours:  # Environments read what a seat can do from the stock agent of its kind.
            stock = "bash" if agent.EXECUTES_CODE else "null"
            update["harness"] = vf.harness_config_type(stock)(id=stock)
        own: dict[str, Any] = {}
        if spec.client is None and chat:
            # Applied by our client: Verifiers would overwrite an agent's own max_tokens with it.
            own, update["sampling"] = (
                spec.sampling.model_dump(exclude_none=True) if spec.sampling else {},
                None,
            )
        try:
            sampling = SamplingConfig.model_validate(dict(args.sampling) | own)
        except ValidationError as error:
            raise UsageError(explain(error, SamplingConfig, f"env.{name}.sampling.")) from None
        stop_ids = chat.stop_ids if chat else []
        plays = spec.client is None and spec.model in (None, args.model)
        seats[name] = Seat(agent, is_ours, runtime, plays, Sampling(**dict(sampling), stop_token_ids=stop_ids))
        specs[name] = spec.model_copy(update=update)
    if not any(seat.plays_the_model for seat in seats.values()):
        raise UsageError(f"no seat of {env.name!r} plays the run's model: each has an endpoint of its own")
    return config.model_copy(update=specs), seats
