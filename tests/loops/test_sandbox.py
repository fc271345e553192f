"""The sandbox loop: its settings, its limits, and what it does where the machine lacks something."""

import asyncio
import os
import shutil
import signal
import sys
import uuid
from pathlib import Path

import pytest

from harness.errors import UsageError
from harness.runtime.aio import cancel
from harness.testing import ScriptedPolicy, tool_call
from loops import SandboxLoop
from loops.box import admission, cgroups, layout
from tests.helpers.boxes import Sleeper, box, check_tasks, told
from tests.helpers.forking import Forked, finished
from tests.helpers.support import config, probe, run_group, wait_until

pytestmark = pytest.mark.needs("bwrap")


def tell(command, sandbox):
    asyncio.run(told(command, **sandbox))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_harness_leaves_no_process_or_mount_and_the_next_sweeps_its_scratch(number, tmp_path):
    sleeper = Sleeper()
    mounts = Path("/proc/self/mounts").read_text()
    with Forked(tell, f"mkdir -m 0 locked; {sleeper.command}", {"scratch": tmp_path}) as process:
        wait_until(sleeper.is_alive)
        tell("true", {"scratch": tmp_path})
        assert len(list(tmp_path.iterdir())) == 1
        process.send_signal(number)
        process.wait()
    wait_until(lambda: not sleeper.is_alive(), 5)
    assert Path("/proc/self/mounts").read_text() == mounts
    tell("true", {"scratch": tmp_path})
    assert not list(tmp_path.iterdir())


async def test_a_300_mb_process_with_eight_idle_children_lives():
    forks = "import os, time; x = b'x' * 300_000_000; [os.fork() or (time.sleep(1), os._exit(0)) for _ in range(8)]"
    assert await told(f'python3 -c "{forks}; print([os.wait()[1] for _ in range(8)])"') == [str([0] * 8)]


@pytest.mark.parametrize(("seccomp", "refused"), [(True, "True"), (False, "False")])
async def test_the_seccomp_filter_is_on_by_default(seccomp, refused):
    """Any process may ask to unshare nothing."""
    asks = "python3 -c 'import ctypes; print(ctypes.CDLL(None).unshare(0) != 0)'; grep CapEff /proc/self/status"
    dockers = 0 if os.geteuid() else 0xA80425FB
    assert await told(asks, **({} if seccomp else {"seccomp": False})) == [f"{refused}\nCapEff:\t{dockers:016x}"]


async def test_a_box_cannot_get_hold_of_a_program_of_the_hosts():
    async with box() as runtime:
        assert await runtime.read("/proc/self/exe") != Path(sys.executable).read_bytes()
        await runtime.run(["ln", "-s", "/proc/self/exe", "program"], {})
        result = await runtime.run(["./program", "/usr/bin/readlink", "/proc/self/exe"], {})
    assert result.stdout.startswith("/memfd:")


async def test_a_file_can_be_run_as_soon_as_it_is_written():
    async def rewrite_and_run():
        async with box() as runtime:
            await runtime.run(["sh", "-c", "touch script; chmod +x script"], {})
            for _ in range(40):
                await runtime.write("script", b"#!/bin/sh\necho ran")
                result = await runtime.run(["./script"], {})
                assert result.stdout == "ran\n", result.stderr

    await asyncio.gather(*(rewrite_and_run() for _ in range(8)))


async def test_a_tasks_resources_are_its_limits_unless_the_recipe_has_set_them():
    taskset = {"data": {"resources": {"memory": 0.25, "disk": 0.125}}}
    look = "ulimit -d; df -k --output=size / | tail -1 | xargs"
    assert await told(look, taskset=taskset) == [f"{256 * 1024}\n{128 * 1024}"]
    assert await told(look, taskset=taskset, memory_mb=100, disk_mb=10) == [f"{100 * 1024}\n{10 * 1024}"]


async def test_the_recipes_variables_reach_every_command():
    assert await told("echo $MIRROR", task={"reward": "test $MIRROR = near"}, env={"MIRROR": "near"}) == ["near"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"resources": {"gpu": "1"}}, "GPU"),
        ({"network_allow": ["a.b"]}, "by host"),
    ],
)
def test_a_task_that_no_box_can_serve_is_refused_at_start_up(data, message):
    args = config(env=probe(loop="sandbox", taskset={"data": data | {"name": "odd"}}))
    with pytest.raises(UsageError, match=f"task odd .*{message}"):
        check_tasks(args)


def play_in_thirds(ledger, log):
    """Each box may take a little under a third of the node."""
    admission.LEDGER = ledger

    class Logging(ScriptedPolicy):
        async def _generate(self, *args):
            for sign in "+-":
                with open(log, "a") as file:
                    file.write(sign)
                await asyncio.sleep(0.6 * (sign == "+"))
            return await super()._generate(*args)

    async def play():
        sandbox = {"memory_mb": int(admission.usable_memory() / 2**20 / 3) - 10, "disk_mb": 1, "overcommit": 1}
        args = config(env=probe(loop="sandbox", sandbox=sandbox), rollout_timeout_s=1.5)
        async with SandboxLoop(args, engine=Logging(args, lambda *_: "1")) as loop:
            assert [sample.reward for sample in await loop.run(loop.tasks()[0], 6)] == [1] * 6

    asyncio.run(play())


@pytest.mark.slow
def test_two_processes_share_the_nodes_memory_and_waiting_counts_toward_no_deadline(tmp_path):
    for process in [Forked(play_in_thirds, str(tmp_path / "ledger"), tmp_path / "log") for _ in range(2)]:
        finished(process)
    log = (tmp_path / "log").read_text()
    assert max(log[:end].count("+") - log[:end].count("-") for end in range(len(log))) == 3


async def test_a_large_box_gets_its_turn_among_small_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "LEDGER", str(tmp_path / "ledger"))
    node_mb = admission.usable_memory() / 2**20
    small = admission.MemoryAdmission()

    async def cycle(number):
        while True:
            async with small.room_for(int(node_mb / 10), 1):
                await asyncio.sleep(0.05 + number / 100)

    others = [asyncio.create_task(cycle(number)) for number in range(14)]
    await asyncio.sleep(0.1)
    async with asyncio.timeout(20), admission.MemoryAdmission().room_for(int(node_mb / 2), 1):
        assert small._admitted <= 5
    await cancel(others)


async def test_no_box_sees_the_scratch_folders_of_others(tmp_path):
    assert await told("ls -A /data/scratch", scratch=tmp_path / "scratch", mounts=[f"{tmp_path}:/data"]) == [
        "[no output]"
    ]


@pytest.fixture
def delegated():
    """Cgroups for boxes, under this process's own."""
    if found := cgroups.parents(None):
        yield [parent.path for parent in found]
        return
    own = {line.split(":")[1]: line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().split()}
    names = {controller: name for name in own for controller in name.split(",")}
    parents = [Path(f"{cgroups.MOUNT}/{names.get(each)}{own.get(names.get(each))}") for each in cgroups.CONTROLLERS]
    if not all(os.access(parent, os.W_OK) for parent in parents):
        pytest.skip("no cgroup is delegated: run the tests under `systemd-run --user --scope -p Delegate=yes`")
    folders = [parent / f"test-{uuid.uuid4().hex}" for parent in parents]
    for folder in folders:
        folder.mkdir()
    yield folders
    for folder in folders:
        folder.rmdir()  # It fails if a box has left its own.


async def test_cgroups_hold_what_watching_cannot(delegated):
    unmapped = "python3 -c \"import os; f = os.memfd_create(''); [os.write(f, bytes(2**20)) for _ in range(300)]\""
    threads = "import threading as t, time; [t.Thread(target=time.sleep, args=[1]).start() for _ in range(99)]"
    said = await told(
        unmapped,
        f"python3 -c '{threads}' 2>&1 | tail -1",
        "TIMEFORMAT=%P; time timeout 1.5 sh -c 'while :; do :; done'; true",
        "python3 -c 'import mmap; mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE); print(1)'",
        cgroups=delegated,
        memory_mb=64,
        disk_mb=8,
        max_processes=8,
        cpus=0.1,
    )
    assert "out of memory" in said[0] and "can't start new thread" in said[1]
    assert float(said[2]) < 20 and said[3] == "1"
    assert await told(unmapped, cgroups=[], memory_mb=64) == ["[no output]"]


@pytest.mark.parametrize(
    ("sandbox", "message"), [({"cgroups": [], "cpus": 1}, "needs a cgroup"), ({"cgroups": ["/usr"]}, "not a cgroup")]
)
async def test_a_cgroup_limit_that_cannot_be_kept_is_refused(sandbox, message):
    with pytest.raises(UsageError, match=message):
        await told("true", **sandbox)


async def test_without_overlays_the_system_is_read_only_and_the_user_is_told(monkeypatch, caplog):
    monkeypatch.setattr(layout, "has_mounts_in_usr", lambda: True)
    said = await told("touch /usr/x", "head -c 9M /dev/zero > big", "id -u", disk_mb=8)
    assert "Read-only" in said[0] and "No space left" in said[1] and said[2] == str(os.geteuid())
    assert "mounted inside /usr" in caplog.text


@pytest.fixture(scope="module")
def rootfs(tmp_path_factory):
    """Empty but for a working directory; `mounts` lend it the host's programs."""
    root = tmp_path_factory.mktemp("rootfs")
    for name in ("workspace", "usr"):
        (root / name).mkdir()
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "workspace/project").write_text("from the image\n")
    return root


@pytest.mark.parametrize("network", [False, "setup"])
async def test_an_image_is_a_folder_whose_working_directory_is_writable(rootfs, network, tmp_path):
    env = probe(
        {"setup": "echo set up >> project"},
        loop="sandbox",
        taskset={"image": "mine"},
        sandbox={"images": {"mine": rootfs}, "mounts": ["/usr"], "network": network, "image_cache": tmp_path},
    )
    [sample], _ = await run_group([tool_call("bash", command="echo more >> project; cat project"), "1"], env)
    assert sample.messages[-2]["content"] == "from the image\nset up\nmore"
    assert (rootfs / "workspace/project").read_text() == "from the image\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_a_root_folders_working_directory_is_writable_whoever_owns_it(rootfs, tmp_path):
    root = shutil.copytree(rootfs, tmp_path / "root", symlinks=True)
    os.chown(root / "workspace/project", 1000, 1000)
    assert await told(
        "echo more >> project; wc -l < project", rootfs=root, mounts=["/usr"], image_cache=tmp_path / "c"
    ) == ["2"]


async def test_a_missing_mount_is_named():
    with pytest.raises(UsageError, match=r"^env.sandbox.mounts: /no/such/folder does not exist on this machine$"):
        await told("true", mounts=["/no/such/folder:/data"])


@pytest.mark.parametrize("bwrap", ["/nonexistent/bwrap", "false"])
async def test_a_missing_or_blocked_bubblewrap_is_one_clear_error(bwrap):
    with pytest.raises(UsageError, match=r"(?s)sandbox does not start.*apt install bubblewrap.*Docker.*macOS"):
        await told("true", bwrap=bwrap)


async def test_verifiers_isolated_verifier_grades_in_a_fresh_box():
    env = probe({"reward": "test -f /logs/artifacts/a && ! test -f b"}, id="isolated-verifier", loop="sandbox")
    [sample], _ = await run_group(
        [tool_call("bash", command="mkdir -p /logs/artifacts; touch /logs/artifacts/a b"), "done"], env
    )
    assert (sample.reward, len(sample.branches)) == (1, 1), sample.error


async def test_fenced_blocks_are_commands_for_a_model_without_tools():
    env = probe(loop="sandbox", agent={"harness": {"id": "shell", "format": "fenced"}})
    [sample], _ = await run_group(["I will look.\n```bash\necho $((6 * 7))\n```", "1"], env)
    assert sample.messages[-2] == {"role": "user", "content": "42"}
