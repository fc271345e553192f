"""Tests environments with no model: a scripted policy, and a server that speaks SGLang's protocol.

As a pytest plugin it offers `play` as a fixture. Nothing here imports torch.
"""

from typing import TYPE_CHECKING, Any

from harness.testing.policy import ScriptedPolicy, play, tool_call, trained_text
from harness.testing.stub_model import stub_model

if TYPE_CHECKING:
    from harness.testing.server import ScriptedServer

__all__ = ["ScriptedPolicy", "ScriptedServer", "play", "stub_model", "tool_call", "trained_text"]


def __getattr__(name: str) -> Any:
    """pytest loads this package in every project, so aiohttp waits until it is wanted."""
    if name != "ScriptedServer":
        raise AttributeError(name)
    from harness.testing.server import ScriptedServer

    return ScriptedServer
