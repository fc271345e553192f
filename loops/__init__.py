"""The agent loops. They share the agents, limits and failure handling, and differ in where things run."""

from loops.localhost import LocalhostLoop
from loops.sandbox import SandboxLoop

__all__ = ["LocalhostLoop", "SandboxLoop"]
