import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import tracemalloc
import uuid
from pathlib import Path

import psutil
import pytest
import verifiers.v1 as vf
from verifiers.v1.runtimes import provision_runtime

from harness import Status, VerifiersRolloutFn
from harness.config.schema import SandboxConfig
from harness.errors import UsageError
from harness.jobs.tasks import JobTasks
from harness.testing import tool_call
from loops.box import layout
from loops.box.runtime import BubblewrapConfig
from loops.box.shell import Shell
from tests.forking import Forked
from tests.support import config, probe, run_group, wait_until

pytestmark = pytest.mark.needs("bwrap")


def box(**options):
    return provision_runtime(BubblewrapConfig(options=SandboxConfig(**options)))


async def told(*commands, task=None, settings=None, **sandbox):
    """What the model is told for each command."""
    replies = [*(tool_call("bash", command=command) for command in commands), "1"]
    [sample], _ = await run_group(replies, probe(task, loop="sandbox", sandbox=sandbox), **settings or {})
    assert (sample.status, sample.reward) == (Status.COMPLETED, 1), sample.error
    return [m["content"] for m in sample.messages if m["role"] == "tool"]


@pytest.fixture
def sleeper():
    """A command that starts a sleeping grandchild, and a way to tell whether that is alive."""
    seconds = str(uuid.uuid4().int % 10**9)
    return f"(setsid sleep {seconds} & wait) & wait", lambda: any(
        p.info["cmdline"] == ["sleep", seconds] for p in psutil.process_iter(["cmdline"])
    )


async def test_files_and_background_processes_persist():
    said = await told(
        "(while :; do echo tick; echo x >> n; sleep .02; done) & sleep .1",
        "a=$(wc -l < n); sleep .3; (( $(wc -l < n) > a )) && echo alive",
    )
    assert said[1] == "alive"


async def test_a_timeout_ends_the_grandchild_and_the_rollout_goes_on(sleeper):
    async with box(command_timeout_s=1) as runtime:
        shell = Shell(runtime, {}, runtime.config.options)
        await shell.run("A=kept")
        running = asyncio.create_task(shell.run("echo begun; " + sleeper[0]))
        await asyncio.to_thread(wait_until, sleeper[1], 5)
        assert await running == "begun\n[killed: timed out after 1 s]"
        wait_until(lambda: not sleeper[1](), 5)
        assert await shell.run("echo $A") == "kept"


async def test_a_cancel_leaves_no_process(sleeper):
    rollout = asyncio.create_task(told(sleeper[0]))
    await asyncio.to_thread(wait_until, sleeper[1], 30)
    rollout.cancel()
    await asyncio.gather(rollout, return_exceptions=True)
    assert not sleeper[1]()


def tell(command):
    asyncio.run(told(command))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_harness_leaves_no_process_or_mount(sleeper, number):
    mounts = Path("/proc/self/mounts").read_text()
    with Forked(tell, sleeper[0]) as process:
        wait_until(sleeper[1])
        process.send_signal(number)
        process.wait()
    wait_until(lambda: not sleeper[1](), 5)
    assert Path("/proc/self/mounts").read_text() == mounts


async def test_a_gigabyte_of_output_is_clipped_in_flat_memory():
    async with box(max_output_bytes=1000) as runtime:
        tracemalloc.start()
        said = await Shell(runtime, {}, runtime.config.options).run("echo first; yes | head -c 1000000000")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert said.startswith("first\ny\n") and "output clipped" in said and "too much output" in said
    assert len(said) < 1200 and peak < 2**21


async def test_a_box_that_fills_its_disk_memory_or_processes_is_told_and_harms_no_neighbour():
    hog = "python3 -c 'import time; x = b\"x\" * 50_000_000; time.sleep(2)'"
    commands = [
        "head -c 50M /dev/zero > /tmp/big",
        "python3 -c 'b\"x\" * 500_000_000'",
        f"{hog} & {hog} & {hog} & wait",
        "for i in $(seq 60); do sleep 60 & done; wait",
        "rm /tmp/big; kill -9 -1; kill -9 1; kill -INT 1",
        "echo fine",
    ]
    said, neighbour = await asyncio.gather(
        told(*commands, disk_mb=8, memory_mb=128, max_processes=32),
        told("sleep 1; head -c 9M /dev/zero > big; echo fine"),
    )
    for text, expected in zip(
        said, ["No space left", "MemoryError", "out of memory", "too many processes", "", "fine"], strict=True
    ):
        assert expected in text
    assert neighbour == ["fine"]


async def test_nothing_of_the_host_is_in_the_box(tmp_path, monkeypatch):
    marker = uuid.uuid4().hex
    monkeypatch.setenv("HOST_SECRET", marker)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.toml").write_text(marker)
    (tmp_path / "shown").write_text("visible")
    with socket.create_server(("127.0.0.1", 0)) as server:
        said = await told(
            f"cat /data/shown; {{ env; cat /proc/*/environ; "
            f"grep -rs '' /data /etc/ /tmp /home /workspace {tmp_path}; }} 2>&1 | grep -ac {marker}",
            f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}",
            f"ls {Path.home()} {Path.cwd()}",
            "touch /usr/x /etc/x /data/x /dev/x; grep CapEff /proc/self/status; unshare -U true; cat /proc/1/maps",
            mounts=[f"{tmp_path}:/data"],
            settings={"output_dir": tmp_path / "run"},
        )
    assert said[0].startswith("visible0\n") and "refused" in said[1] and said[2].count("No such file") == 2
    assert said[3].count("Read-only file system") == 4 and "CapEff:\t0000000000000000" in said[3]
    assert "unshare failed" in said[3] and "Permission denied" in said[3]


async def test_a_symlink_never_leads_the_harness_out_of_the_box(tmp_path):
    (secret := tmp_path / "secret").write_text("host")
    async with box() as runtime:
        await runtime.run(
            ["sh", "-c", f"ln -s {secret} result; mkfifo pipe; ln -s /dev/zero zero; truncate -s 1T sparse"],
            {},
        )
        for path in ("result", "pipe", "zero", "sparse", f"../../{secret}"):
            with pytest.raises(vf.SandboxError):
                await runtime.read(path)
        with contextlib.suppress(vf.SandboxError):
            await runtime.write("result", b"box")
        await runtime.write(str(secret), b"box")
        assert await runtime.read("result") == b"box"
    assert secret.read_text() == "host"


@pytest.mark.parametrize(("network", "in_set_up", "afterwards"), [(False, 0, 0), ("setup", 1, 0), (True, 1, 1)])
async def test_the_network_is_off_unless_asked_for(network, in_set_up, afterwards):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"(echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}) 2>/dev/null && echo 1 || echo 0"
        setup = f"mkdir /opt; {{ {reach}; }} > /opt/seen; ln -s /opt/seen link"
        assert await told(f"cat link; {reach}", task={"setup": setup}, network=network) == [
            f"{in_set_up}\n{afterwards}"
        ]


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
async def test_an_image_is_a_folder_whose_working_directory_is_writable(rootfs, network):
    env = probe(
        {"setup": "echo set up >> project"},
        loop="sandbox",
        taskset={"image": "mine"},
        sandbox={"images": {"mine": rootfs}, "mounts": ["/usr"], "network": network},
    )
    [sample], _ = await run_group([tool_call("bash", command="echo more >> project; cat project"), "1"], env)
    assert sample.messages[-2]["content"] == "from the image\nset up\nmore"
    assert (rootfs / "workspace/project").read_text() == "from the image\n"


def test_an_image_without_a_folder_is_refused_at_start_up():
    args = config(env=probe(loop="sandbox", taskset={"image": "python:3.11"}))
    with pytest.raises(UsageError, match=r"'python:3.11'.*sandbox.images"):
        VerifiersRolloutFn(args).environments.check_tasks("train", JobTasks(args).training()[0].known())


@pytest.mark.parametrize("bwrap", ["/nonexistent/bwrap", "false"])
async def test_a_missing_or_blocked_bubblewrap_is_one_clear_error(bwrap):
    with pytest.raises(UsageError, match=r"(?s)sandbox does not start.*apt install bubblewrap.*Docker.*macOS"):
        await told("true", bwrap=bwrap)


async def test_it_works_as_an_ordinary_user(monkeypatch):
    if os.geteuid() == 0:
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            shutil.copy(Path(layout.__file__).with_name("supervisor.py"), folder)
            monkeypatch.setattr(layout, "__file__", f"{folder}/layout.py")
            start = subprocess.Popen.__init__
            monkeypatch.setattr(
                subprocess.Popen, "__init__", lambda *a, **k: start(*a, **k, user=65534, group=65534, cwd="/")
            )
            assert await told("echo a > f; cat f; id -u") == ["a\n65534"]
    else:
        assert await told("echo a > f; cat f; id -u") == [f"a\n{os.geteuid()}"]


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
