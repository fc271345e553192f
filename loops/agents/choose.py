"""Builds one of our agents by the id in a seat's `harness` table, and checks that its limits would count."""

import logging
from collections.abc import Iterable
from typing import Any

import verifiers.v1 as vf

from harness.adapter.seats import Seat
from harness.chat.format import chat_format
from harness.config.keys import validate
from harness.config.rules import changed_keys
from harness.config.schema import Config, EnvConfig, SandboxConfig
from harness.errors import UsageError
from loops.agents.chat import ChatAgent, ChatConfig
from loops.agents.command import CommandAgent, CommandConfig
from loops.agents.function import FunctionAgent, FunctionConfig
from loops.agents.shell.agent import BoundShellConfig, ShellAgent, ShellConfig

log = logging.getLogger(__name__)

_SHELL_LIMITS = ("command_timeout_s", "max_output_bytes")
"""The shell agent keeps these on any runtime. Every other key of `sandbox` but `pass_env` needs a box."""


def make_agent(table: dict[str, Any], seat: str, args: Config, limits: SandboxConfig) -> vf.Harness:
    """There is a case for each of `OUR_AGENTS`."""
    prefix = f"env.{seat}.harness."
    match table["id"]:
        case "chat":
            return ChatAgent(validate(ChatConfig, table, prefix))
        case "shell":
            config = validate(ShellConfig, table, prefix)
            if config.format == "auto":
                config.format = "tool" if args.client.base_url or chat_format(args).shows_tools else "fenced"
            return ShellAgent(BoundShellConfig(**dict(config), limits=limits))
        case "function":
            # The recipe's own `path` may carry the function, which validation would lose.
            return FunctionAgent(validate(FunctionConfig, table, prefix).model_copy(update={"path": table["path"]}))
        case "command":
            return CommandAgent(validate(CommandConfig, table, prefix))
    raise KeyError(table["id"])


def check_sandbox_keys(env: EnvConfig, seats: Iterable[Seat], *, has_boxes: bool) -> None:
    """Refuses a key that neither the seats' agents nor their runtimes would honour."""
    has_shell = any(isinstance(seat.agent, ShellAgent) for seat in seats)
    for key in changed_keys(env.sandbox):
        if key == "pass_env" or (key in _SHELL_LIMITS and has_shell):
            continue
        if not has_boxes:
            raise UsageError(
                f"env.sandbox.{key} would be ignored, as no seat of {env.name!r} has a box: use "
                "loop = 'sandbox' with no other runtime, or remove it and set limits in the seat's runtime"
            )
        if key in _SHELL_LIMITS:
            log.warning("env.sandbox.%s is for the shell agent's commands, and %r has none", key, env.name)
