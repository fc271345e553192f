"""Our agents, by the id in a seat's `harness` table."""

from typing import Any

import verifiers.v1 as vf

from harness.config.keys import validate
from harness.config.schema import Config, SandboxConfig
from harness.models.chat_format import chat_format
from loops.agents.chat import ChatAgent
from loops.agents.command import CommandAgent, CommandConfig
from loops.agents.function import FunctionAgent, FunctionConfig
from loops.agents.shell import ShellAgent, ShellConfig


def make_agent(table: dict[str, Any], prefix: str, args: Config, limits: SandboxConfig) -> vf.Harness:
    """There is a case for each of `OUR_AGENTS`. `prefix` is the table's dotted key, for errors."""
    match table["id"]:
        case "chat":
            return ChatAgent(validate(vf.HarnessConfig, table, prefix))
        case "shell":
            config = validate(ShellConfig, table, prefix)
            shows_tools = bool(args.client.base_url) or chat_format(args).shows_tools
            fenced = config.format == "fenced" or (config.format == "auto" and not shows_tools)
            return ShellAgent(config, limits, fenced=fenced)
        case "function":
            return FunctionAgent(validate(FunctionConfig, table, prefix))
        case "command":
            return CommandAgent(validate(CommandConfig, table, prefix))
    raise KeyError(table["id"])
