"""What the tests of boxes share."""

import uuid

import psutil
from verifiers.v1.runtimes import provision_runtime

from harness import Status
from harness.config.schema import SandboxConfig
from harness.testing import tool_call
from loops import SandboxLoop
from loops.box.runtime import BubblewrapConfig
from tests.helpers.support import probe, run_group


def box(**options):
    return provision_runtime(BubblewrapConfig(options=SandboxConfig(**options)))


async def played(*commands, task=None, taskset=None, settings=None, **sandbox):
    replies = [*(tool_call("bash", command=command) for command in commands), "1"]
    env = probe(task, loop="sandbox", sandbox=sandbox, taskset=taskset or {})
    [sample], _ = await run_group(replies, env, **settings or {})
    return sample


async def told(*commands, **how):
    """What the model is told for each command."""
    sample = await played(*commands, **how)
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1), sample.error
    return [message["content"] for message in sample.messages if message["role"] == "tool"]


class Sleeper:
    """A command that starts a sleeping grandchild in a session of its own."""

    def __init__(self):
        self._seconds = str(uuid.uuid4().int % 10**9)
        self.command = f"(setsid sleep {self._seconds} & wait) & wait"

    def process(self):
        return next(
            (p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", self._seconds]), None
        )

    def is_alive(self):
        return self.process() is not None


def check_tasks(args):
    """As a job does at start-up."""
    loop = SandboxLoop(args)
    for task in loop.tasks():
        loop.check_task(task)
