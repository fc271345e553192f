"""What holds for every box: over the host's system or an image, in memory or on a disk, as root or not."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import tracemalloc
import uuid
from pathlib import Path

import pytest
import verifiers.v1 as vf

from loops.agents.shell.commands import NEW_SHELL, Shell
from tests.helpers.boxes import Sleeper, box, played, told
from tests.helpers.images import needs_images
from tests.helpers.support import wait_until

pytestmark = needs_images


@pytest.fixture(params=["host", "image", "image on scratch"])
def sandbox(request, over_an_image, tmp_path):
    scratch = tmp_path / "scratch"
    yield {"host": {}, "image": over_an_image, "image on scratch": over_an_image | {"scratch": scratch}}[request.param]
    assert not list(scratch.glob("*"))


def hold(megabytes):
    return f"x=$(head -c {megabytes}000000 /dev/zero | tr '\\0' x)"


async def test_the_whole_root_is_writable_and_private(sandbox):
    name = uuid.uuid4().hex
    folders = "/logs/verifier /usr /usr/bin /usr/local/bin /home /etc /app /opt /var/lib /tmp"
    write = f"for d in {folders}; do mkdir -p $d && echo kept > $d/{name} || exit 1; done"
    assert await told(write, f"cat /usr/bin/{name}", task={"reward": write}, **sandbox) == ["[no output]", "kept"]
    assert await told(f"ls /usr/{name} /tmp/{name} 2>&1 | grep -c 'No such'", **sandbox) == ["2"]
    assert not any(Path(folder, name).exists() for folder in folders.split())


async def test_one_shell_keeps_jobs_traps_and_options(sandbox):
    said = await told(
        "echo $$; cd /tmp; A=1; alias hi='echo hello'; trap 'echo caught' USR1; trap : EXIT; set -o pipefail; umask 77",
        "(sleep .3; exit 7) &",
        "wait $! 2>/dev/null",
        "echo $? $$ $PWD $A; hi; kill -USR1 $$; umask; false | true",
        "sleep 99 | cat & sleep 98 &",
        "jobs | grep -c Running; kill %1 %2; wait 2>/dev/null; jobs | grep -c Running",
        "exec 3> file; cat; read x; echo ${nothing:?}; echo unreached",
        "if",
        "echo 'it''s' >&3; cat file; cat <<'END'\n$A \\ ! é\nEND",
        **sandbox,
    )
    assert said[2] == "[exit code 7]"
    assert said[3] == f"7 {said[0]} /tmp 1\nhello\ncaught\n0077\n[exit code 1]"
    assert said[5] == "2\n0\n[exit code 1]"
    assert "nothing: parameter" in said[6] and "unreached" not in said[6] and "syntax error" in said[7]
    assert said[8] == "its\n$A \\ ! é"


@pytest.mark.parametrize("ending", ["exit 3", "exec bash", "exec sh -c 'exit 3'", "set -e; false", "kill -9 $$"])
async def test_a_shell_that_ends_leaves_its_directory_variables_and_processes_to_the_next(sandbox, ending):
    state = "cd /tmp; A=(1 'two\n2'); export B=3; f() { echo ${A[1]} $B $PWD; }; sleep 99 & p=$!"
    state = f"shopt -s extglob\ne() {{ ls !(a); }}; {state}"
    commands = [state, ending] if "kill" in ending else [f"{state}; {ending}"]
    said = await told(*commands, "f; sh -c 'echo $B'; kill -0 $p", **sandbox)
    assert said[-1] == "two 2 3 /tmp\n3" and said[-2].endswith(NEW_SHELL)


@pytest.mark.parametrize(
    "stuck",
    [
        "sleep 99",
        "while :; do :; done",
        "wait",
        "x=$(sleep 99)",
        "while :; do sh -c 'trap \"\" INT TERM; sleep 9'; done",
    ],
)
async def test_the_shell_and_its_earlier_jobs_survive_a_killed_command(sandbox, stuck):
    async with box(command_timeout_s=30, **sandbox) as runtime:
        shell = Shell(runtime, {}, runtime.config.options)
        first = await shell.run("sleep 98 & echo $$")
        runtime.config.options.command_timeout_s = 0.3
        assert await shell.run(f"A=kept; echo begun; {stuck}; touch after") == "begun\n[killed: timed out after 0.3 s]"
        runtime.config.options.command_timeout_s = 30
        assert await shell.run("echo $$ $A; jobs -r | wc -l; ls") == f"{first.split()[-1]} kept\n1"


async def test_a_shell_that_cannot_be_interrupted_is_replaced(sandbox):
    said = await told("A=kept", "trap '' 62; while :; do :; done", "echo $A", command_timeout_s=1, **sandbox)
    assert said[1:] == [f"[killed: timed out after 1 s]\n{NEW_SHELL}", "kept"]


async def test_a_timeout_ends_the_commands_orphans_and_its_list_whatever_it_traps(sandbox):
    said = await told(
        "trap 'echo mine' INT; (sleep 97 &)",
        "(sleep 98 &); x=$(sh -c 'sleep 99 &'); touch after",
        "ls; cat /proc/[0-9]*/cmdline 2>&- | tr '\\0' '\\n' | grep -x '9[789]'; trap -p INT; echo exit",
        command_timeout_s=1,
        **sandbox,
    )
    assert said[1:] == ["[killed: timed out after 1 s]", "97\ntrap -- 'echo mine' SIGINT\nexit"]


async def test_a_job_that_floods_is_stopped_and_one_that_outlives_its_shell_is_heard(sandbox):
    async with box(**sandbox) as runtime:
        shell = Shell(runtime, {}, runtime.config.options)
        await shell.run("(until [ -e go ]; do sleep .02; done; echo late) & exit")
        assert await shell.run("touch go; sleep .5") == "late"
        await shell.run("yes &")
        while not shell._terminal._output.is_flooded:
            await asyncio.sleep(0.05)
        assert (await shell.run("sleep .3; echo mine")).endswith(
            "mine\n[background jobs were stopped: too much output]"
        )


async def test_what_the_agent_leaves_running_or_deletes_does_not_decide_the_grade(sandbox):
    grader = "sleep .4 | cat | cat | cat"
    await told("for i in $(seq 13); do sleep 99 & done", task={"reward": grader}, max_processes=16, **sandbox)
    async with box(**sandbox) as runtime:
        await runtime.run(["rm", "-f", "/bin/true"], {})
        assert await runtime.alive()
    assert not await runtime.alive()


async def test_a_background_job_runs_and_writes_between_commands_and_for_the_grader(sandbox):
    grows = "a=$(wc -l < n); sleep .3; (( $(wc -l < n) > a ))"
    job = "touch n; (while :; do echo tick; echo x >> n; sleep .02; done) &"
    said = await told(job, f"{grows} && echo alive", task={"reward": grows}, **sandbox)
    assert {"tick", "alive"} == set(said[1].split())


async def test_a_timeout_ends_the_grandchild(sandbox):
    sleeper = Sleeper()
    async with box(command_timeout_s=1, **sandbox) as runtime:
        running = asyncio.create_task(Shell(runtime, {}, runtime.config.options).run(sleeper.command))
        await asyncio.to_thread(wait_until, sleeper.is_alive, 5)
        assert (await running).endswith("[killed: timed out after 1 s]")
        wait_until(lambda: not sleeper.is_alive(), 5)


async def test_a_cancel_leaves_no_process(sandbox):
    sleeper = Sleeper()
    rollout = asyncio.create_task(told(sleeper.command, **sandbox))
    await asyncio.to_thread(wait_until, sleeper.is_alive, 30)
    rollout.cancel()
    await asyncio.gather(rollout, return_exceptions=True)
    assert not sleeper.is_alive()


async def test_orphans_are_reaped(sandbox):
    assert await told("(sleep .05 &); sleep .4; cat /proc/[0-9]*/stat | grep -c ') Z'; true", **sandbox) == ["0"]


async def test_a_flood_of_output_is_clipped_in_flat_memory_and_a_long_command_arrives(sandbox):
    async with box(max_output_bytes=1000, **sandbox) as runtime:
        shell = Shell(runtime, {}, runtime.config.options)
        tracemalloc.start()
        said = await shell.run("echo first; yes")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert await shell.run(f"wc -c <<END\n{'x' * 200_000}\nEND") == "200001"
    assert said.startswith("first\ny\n") and "output clipped" in said and said.endswith("[stopped: too much output]")
    assert len(said) < 1200 and peak < 2**21


async def test_a_box_that_fills_its_memory_or_processes_is_told_and_harms_no_neighbour(sandbox):
    hog = f"({hold(20)}; sleep 3; :)"
    commands = [
        f"({hold(500)})",
        f"{hog} & {hog} & {hog} & {hog} & wait",
        "for i in $(seq 60); do sleep 60 & done; wait",
        "kill -9 -1; kill -9 1; kill -INT 1",
        "echo fine",
    ]
    said, neighbour = await asyncio.gather(
        told(*commands, memory_mb=64, max_processes=32, **sandbox), told("sleep 1; echo fine", **sandbox)
    )
    assert "cannot allocate" in said[0] or "out of memory" in said[0]
    assert "out of memory" in said[1] and "too many processes" in said[2]
    assert [said[-1], *neighbour] == ["fine", "fine"]


async def test_memory_that_forks_share_counts_once(sandbox):
    [said] = await told(f"({hold(40)}; for i in $(seq 8); do (sleep .6; :) & done; wait)", memory_mb=256, **sandbox)
    assert said == "[no output]"


@pytest.mark.parametrize("filling", ["cat /dev/zero > /usr/big", "while :; do cat /dev/zero > /tmp/$RANDOM; done &"])
async def test_a_grader_can_write_after_the_model_has_filled_the_disk(sandbox, filling):
    grader = "mkdir -p /logs && head -c 3000000 /dev/zero > /logs/reward"
    said = await told(filling, "sleep 1.2", task={"reward": grader}, disk_mb=4, **sandbox)
    assert any(words in "".join(said) for words in ("No space left", "File size limit", "the disk is full"))


async def test_nothing_of_the_host_is_in_the_box(sandbox, tmp_path, monkeypatch):
    marker = uuid.uuid4().hex
    monkeypatch.setenv("HOST_SECRET", marker)
    (tmp_path / "data/run").mkdir(parents=True)
    (tmp_path / "data/run/config.toml").write_text(marker)
    (tmp_path / "data/shown").write_text("visible")
    with socket.create_server(("127.0.0.1", 0)) as server:
        said = await told(
            "cat /data/shown; { env; cat /proc/*/environ /proc/*/cmdline; "
            f"grep -rs '' /data /etc/ /tmp /home /workspace {tmp_path}; }} 2>&1 | grep -c [{marker[0]}]{marker[1:]}",
            f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}",
            f"ls {sys.prefix} {Path.cwd()}",
            "touch /data/x /dev/x; cat /proc/1/maps; grep -E 'Seccomp:|NoNewPrivs' /proc/self/status",
            "unshare -U true; mount -t tmpfs none /tmp || echo unmounted; ls /proc/self/fd | wc -l",
            mounts=[f"{tmp_path}/data:/data"],
            settings={"output_dir": tmp_path / "data/run"},
            **sandbox,
        )
    assert said[0].startswith("visible0\n") and "refused" in said[1] and said[2].count("No such file") == 2
    assert said[3].count("Read-only file system") == 2 and "Permission denied" in said[3]
    assert "Seccomp:\t2" in said[3] and f"NoNewPrivs:\t{int(not sandbox)}" in said[3]  # An image's sudo must work.
    assert "not permitted" in said[4] and said[4].endswith("unmounted\n4")


async def test_a_symlink_never_leads_the_harness_out_of_the_box(sandbox, tmp_path):
    (secret := tmp_path / "secret").write_text("host")
    async with box(**sandbox) as runtime:
        traps = f"ln -s {secret} result; mkfifo pipe; ln -s /dev/zero zero; truncate -s 10G sparse || mkdir -p sparse"
        await runtime.run(["sh", "-c", f"({traps}); test -s sparse || rm sparse"], {})
        for path in ("result", "pipe", "zero", "sparse", f"../../{secret}", f"/proc/self/root/{secret}"):
            with pytest.raises(vf.SandboxError):
                await runtime.read(path)
        with contextlib.suppress(vf.SandboxError):
            await runtime.write("result", b"box")
        await runtime.write(str(secret), b"box")
        assert await runtime.read("result") == b"box"
    assert secret.read_text() == "host"


@pytest.mark.needs("slirp4netns")
@pytest.mark.parametrize(
    ("network", "in_set_up", "afterwards"),
    [(False, "0 0", "0 0"), ("setup", "0 1", "0 0"), (True, "0 1", "0 1"), ("host", "1 0", "1 0")],
)
async def test_the_network_is_off_unless_asked_for(sandbox, network, in_set_up, afterwards):
    """Each pair says whether the host's loopback is reached, and whether the box has a way out of its own."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"(echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}) 2>/dev/null && echo 1 || echo 0"
        reach = f"echo $({reach}) $(grep -c '^tap0.00000000.0202000A' /proc/net/route)"
        setup = f"mkdir /opt; {reach} > /opt/seen; ln -s /opt/seen link; sleep 99 & echo $! > pid"
        look = f"cat link; {reach}; kill -0 $(cat pid) 2>/dev/null && echo lives"
        [said] = await told(look, task={"setup": setup}, network=network, **sandbox)
    assert said == f"{in_set_up}\n{afterwards}\nlives"


@pytest.mark.parametrize(
    ("grader", "need"), [("no-such-grader", "a program"), ("echo > /dev/tcp/192.0.2.1/80", "the network")]
)
async def test_a_grader_that_lacks_something_is_noted(sandbox, grader, need):
    sample = await played(task={"reward": grader}, **sandbox)
    assert sample.cause == "grader_lacks" and sample.metadata["grader_lacks"].startswith(need)
    assert "grader_lacks" not in (await played(grader, task={"reward": "false"}, **sandbox)).metadata


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="all of these have run as an ordinary user")
@pytest.mark.needs("newuidmap")
@pytest.mark.parametrize("ids", [65536, 0])
def test_all_of_it_holds_for_an_ordinary_user(ids):
    names = ("box_conformance", "images", "users", "network", "builds", "harbor")
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    quick = "not ordinary_user and not (scratch and not disk and not private)"
    command = [sys.executable, "-m", "tests.helpers.as_nobody", str(ids), sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run([*command, "-p", "no:cacheprovider", "-k", quick, *tests], capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
