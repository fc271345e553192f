"""A user's own agent, as a program in the rollout's runtime."""

import json
from typing import Any

import verifiers.v1 as vf

from harness.adapter.agent_run import opening_messages
from harness.adapter.context_size import context_variables
from harness.adapter.episode import run_of
from harness.errors import ModelMistake
from harness.runtime.logs import warn_once
from loops.agents.skills import scratch_path, with_skills

MAX_VARIABLE_BYTES = 100_000
MODEL_MISTAKE_EXIT_CODE = 65
"""EX_DATAERR."""


class CommandConfig(vf.HarnessConfig):
    command: str
    """Run by bash in the rollout's runtime."""


class CommandAgent(vf.Harness[Any]):
    """This agent runs the user's command, which calls the model over HTTP."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = SUPPORTS_MCP = SUPPORTS_SKILLS = True
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        async def saved(name: str, value: object) -> str:
            path = scratch_path(runtime, name)
            await runtime.write(path, json.dumps(value).encode())
            return path

        data = await with_skills(self, runtime, data)
        servers = {name: {"type": "http", "url": url} for name, url in mcp_urls.items()}
        env = self.config.resolved_env | {
            "OPENAI_BASE_URL": endpoint,
            "OPENAI_API_KEY": secret,
            "OPENAI_MODEL": ctx.model,
            "TASK_MESSAGES_FILE": await saved("task-messages.json", opening_messages(data)),
            "MCP_CONFIG_FILE": await saved("task-mcp.json", {"mcpServers": servers}),
        }
        if self.config.skills:
            env["SKILLS_DIR"] = scratch_path(runtime, "skills")
        env = context_variables(run_of(trace).client) | env
        # Not beside a user's own, which are for another service.
        if not env.keys() & {"ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"}:
            anthropic = {"BASE_URL": endpoint.removesuffix("/v1"), "API_KEY": secret, "MODEL": ctx.model}
            env = {f"ANTHROPIC_{name}": value for name, value in anthropic.items()} | env
        if len(data.prompt_text.encode()) <= MAX_VARIABLE_BYTES:
            env["TASK_PROMPT"] = data.prompt_text.replace("\0", "")
        result = await runtime.run_program(["bash", "-c", self.config.command], env)
        for name in mcp_urls:
            if trace.num_turns and not any(name in tool.name for tool in trace.tools):
                warn_once(
                    f"the command offered the model no tool named after the toolset {name!r}: see MCP_CONFIG_FILE"
                )
        if result.exit_code == MODEL_MISTAKE_EXIT_CODE:
            raise ModelMistake(result.stderr.strip()[-2000:])
        return result
