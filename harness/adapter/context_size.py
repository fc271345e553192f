"""Tells the context's size to agents that do not ask the endpoint for it, so that they compact in time."""

import json

from harness.adapter.client import EngineClient


def context_variables(client: object) -> dict[str, str]:
    """Returns none for a client of an endpoint, whose size is not known."""
    if not isinstance(client, EngineClient):
        return {}
    sizes = dict.fromkeys(("MODEL_CONTEXT_LENGTH", "CLAUDE_CODE_MAX_CONTEXT_TOKENS"), str(client.context_length))
    # Claude Code keeps room for its longest reply, which by default would be much of a small context.
    return sizes | {"CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(min(client.sampling.max_tokens, client.context_length))}


def with_context_size(env: dict[str, str], client: object) -> dict[str, str]:
    """Adds it to the variables of Verifiers' Claude Code or Codex. Whatever they set already wins."""
    env = context_variables(client) | env
    if "CODEX_CONFIG" in env and "MODEL_CONTEXT_LENGTH" in env:
        size = {"model_context_window": int(env["MODEL_CONTEXT_LENGTH"])}
        env["CODEX_CONFIG"] = json.dumps(size | json.loads(env["CODEX_CONFIG"]))
    return env
