import asyncio
import gc
import os
import tempfile
from pathlib import Path

import psutil
import pytest

from harness.testing import ScriptedPolicy, tool_call
from loops import SandboxLoop
from tests.support import config, probe

pytestmark = pytest.mark.needs("bwrap")


def reply(prompt, seed):
    return (
        str(int(">ran<" in prompt))
        if "<tool_response>" in prompt
        else tool_call("bash", command="sleep 999 & echo ran | tee f")
    )


async def test_256_boxes_run_at_once():
    everyone, alive = asyncio.Barrier(256), []

    class Waiting(ScriptedPolicy):
        async def _generate(self, *args):
            if await everyone.wait() == 0:
                alive.append(sum(child.name() == "bwrap" for child in psutil.Process().children()))
            return await super()._generate(*args)

    args = config(env=probe(loop="sandbox"))
    async with SandboxLoop(args, engine=Waiting(args, reply)) as loop:
        group = await loop.run(loop.tasks()[0], 256)
    assert [sample.reward for sample in group] == [1] * 256 and alive[0] == 256


@pytest.mark.long
async def test_2000_rollouts_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def held():
        gc.collect()
        sleepers = [p.pid for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "999"]]
        return (
            psutil.Process().children(recursive=True),
            sleepers,
            Path("/proc/mounts").read_text(),
            psutil.Process().num_fds(),
            os.listdir(tmp_path),
        )

    args = config(env=probe(loop="sandbox"), max_in_flight=8)
    async with SandboxLoop(args, engine=ScriptedPolicy(args, reply)) as loop:
        before = held()
        group = await loop.run(loop.tasks()[0], 2000)
        assert held() == before
    assert [sample.reward for sample in group] == [1] * 2000
