"""Our agents, by the id in a seat's `harness` table."""

from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError

from harness.config.load import explain
from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.chat_format import chat_format
from loops.agents.chat import ChatAgent
from loops.agents.own import CommandAgent, CommandConfig, FunctionAgent, FunctionConfig
from loops.agents.shell import ShellAgent, ShellConfig

_AGENTS: dict[str, tuple[type[vf.Harness], type[vf.HarnessConfig]]] = {
    "chat": (ChatAgent, vf.HarnessConfig),
    "shell": (ShellAgent, ShellConfig),
    "function": (FunctionAgent, FunctionConfig),
    "command": (CommandAgent, CommandConfig),
}


def make_agent(table: dict[str, Any], args: Config) -> vf.Harness:
    agent, schema = _AGENTS[table["id"]]
    try:
        config = schema.model_validate(table)
    except ValidationError as error:
        raise UsageError(explain(error, schema, "harness.")) from None
    if isinstance(config, ShellConfig) and config.format == "auto":
        config.format = "tool" if args.client.base_url or chat_format(args).shows_tools else "fenced"
    return agent(config)
