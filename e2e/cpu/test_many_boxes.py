import asyncio
import gc
import os
import tempfile
from pathlib import Path

import psutil
import pytest

from harness.testing import ScriptedPolicy, tool_call
from loops import SandboxLoop
from tests.helpers.images import needs_images, system_layer, write_image
from tests.helpers.support import config, probe

pytestmark = pytest.mark.needs("bwrap")


def reply(prompt, seed):
    return (
        str(int("\nran<" in prompt))
        if "<tool_response>" in prompt
        else tool_call("bash", command="sleep 999 & echo ran | tee f")
    )


@pytest.mark.parametrize("root", ["host", pytest.param("image", marks=(*needs_images, pytest.mark.long))])
async def test_256_boxes_run_at_once_and_share_their_files(root, tmp_path):
    everyone, shells = asyncio.Barrier(256), []

    class Waiting(ScriptedPolicy):
        async def _generate(self, *args):
            if await everyone.wait() == 0:
                family = psutil.Process().children(recursive=True)
                shells[:] = [child.memory_maps(grouped=False) for child in family if child.name() == "bash"]
            await everyone.wait()
            return await super()._generate(*args)

    sandbox = {"overcommit": 1000}
    if root == "image":
        sandbox |= {"image": f"oci:{write_image(tmp_path / 'oci', system_layer('bash'))}", "image_cache": tmp_path}
    args = config(env=probe(loop="sandbox", sandbox=sandbox))
    async with SandboxLoop(args, engine=Waiting(args, reply)) as loop:
        group = await loop.run(loop.tasks()[0], 256)
    assert [sample.reward for sample in group] == [1] * 256 and len(shells) == 256
    code = [part for maps in shells for part in maps if part.path.endswith("/bash") and "x" in part.perms]
    # Each page's cost is divided among those who share it, so together they pay for one copy.
    assert len(code) == 256 and sum(part.pss for part in code) <= 1.1 * code[0].size


@pytest.mark.long
async def test_2000_rollouts_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def held():
        gc.collect()
        sleepers = [p.pid for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "999"]]
        return (
            [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE],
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
