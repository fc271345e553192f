"""Dockerfiles are built once, on shared layers, and with no more trust than the model gets."""

import asyncio
import ctypes
import itertools
import os
import shutil
import signal
import socket
import subprocess
import uuid

import pytest

from harness import Status
from harness.errors import UsageError
from harness.testing import stub_model
from loops.box import build
from loops.images import cache as image_cache
from loops.images import dockerfile, pull
from loops.images.folders import disk_bytes, remove
from loops.linux.ids import host_ids
from tests.helpers.boxes import Sleeper, check_tasks, played, told
from tests.helpers.forking import Forked, finished
from tests.helpers.harbor import SERVER, run_beside_a_server
from tests.helpers.images import layer, needs_builds, system_layer, write_image
from tests.helpers.support import HARNESS, config, probe, wait_until, write_recipe

pytestmark = needs_builds
UNIQUE = "RUN cat /proc/sys/kernel/random/uuid > /built"


@pytest.fixture
def sandbox(tmp_path):
    base = write_image(tmp_path / "oci", system_layer("bash"), layer({"old/file": ""}), Env=["FROM_BASE=yes"])
    yield {"images": {"base": base}, "image_cache": tmp_path / "cache"}
    remove(tmp_path / "cache")


@pytest.fixture
def context(tmp_path):
    numbers = itertools.count()

    def write(text, **files):
        (folder := tmp_path / f"context-{next(numbers)}").mkdir()
        for name, content in (files | {"Dockerfile": text}).items():
            (folder / name).write_bytes(content.encode())
        return {"image": f"dockerfile:{folder}"}

    return write


async def test_a_build_is_known_by_its_content_and_its_base(sandbox, context, tmp_path):
    async def built(taskset):
        return (await told("cat /built", taskset=taskset, **sandbox))[0]

    first = await built(taskset := context(f"FROM base\n{UNIQUE}", data="1"))
    size = disk_bytes(sandbox["image_cache"])
    assert await built(context(f"FROM base\n{UNIQUE}", data="1")) == first
    (tmp_path / "context-0/data").write_text("2")
    assert (second := await built(taskset)) != first and disk_bytes(sandbox["image_cache"]) < size + 2**17
    write_image(tmp_path / "oci", system_layer("bash"))
    assert await built(taskset) != second


async def test_a_dockerfile_as_windows_saves_it_may_stand_on_another(sandbox, context):
    sandbox["images"]["mine:latest"] = context("FROM base\nRUN rm -r /old; mkdir /old\nONBUILD RUN touch /later")[
        "image"
    ]
    text = '\ufeffARG IMAGE=docker.io/library/mine\r\nFROM ${IMAGE}\r\nSHELL ["bash", "-c"]\r\n'
    text += "RUN [[ -e /later ]] \\\r\n # why\r\n && touch /old/new\r\nCOPY --from=base /old/file /copied\r\n"
    assert await told("echo $FROM_BASE /old/* /cop*", taskset=context(text), **sandbox) == ["yes /old/new /copied"]


async def test_a_run_line_may_be_a_script_and_finds_its_own_host(sandbox, context):
    text = "FROM base\nRUN <<-END\n\t#!/bin/bash -e\n\tA=($(hostname -i))\n\techo $A > /built\n\tEND\n"
    assert await told("cat /built", taskset=context(text), **sandbox) == ["127.0.0.1"]


@pytest.mark.needs("slirp4netns")
async def test_what_was_built_without_a_network_is_built_again_with_one(sandbox, context):
    taskset = context("FROM base\nRUN grep -c tap0 /proc/net/dev > /built || true")
    said = [await told("cat /built", taskset=taskset, network=each, **sandbox) for each in (False, "setup", False)]
    assert said == [["0"], ["1"], ["1"]]


async def test_a_run_line_gets_nothing_of_the_host(sandbox, context, tmp_path, monkeypatch):
    marker = uuid.uuid4().hex
    monkeypatch.setenv("HOST_SECRET", marker)
    monkeypatch.setenv("https_proxy", f"http://user:{marker}@proxy.test")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/secret").write_text(marker)
    with socket.create_server(("127.0.0.1", 0)) as server:
        look = f"env; cat /proc/*/environ /proc/*/root/data/* /data/* {tmp_path}/data/* /link; mount -t tmpfs no /tmp"
        look += f"; bash -c 'echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}'"
        taskset = context(f"FROM base\nCOPY . /\nRUN ({look}) > /seen 2>&1; true")
        (tmp_path / "context-0/link").symlink_to(tmp_path / "data/secret")
        more = {"env": {"API_KEY": marker, "no_proxy": "near"}, "mounts": [f"{tmp_path}/data:/data"], "network": True}
        said = await told(f"grep -c '[{marker[0]}]{marker[1:]}' /seen", "cat /seen", taskset=taskset, **sandbox | more)
    assert (
        said[0].startswith("0\n") and "no_proxy=near" in said[1] and "refused" in said[1] and "mount: perm" in said[1]
    )


@pytest.mark.parametrize(
    ("text", "options", "why"),
    [
        ("FROM base\nRUN seq 9999; false", {}, "9998\n9999\n"),
        ("FROM base\nRUN yes", {"build_timeout_s": 2}, "took over 2 s"),
        ("FROM base\nRUN cat /dev/zero > big", {"build_disk_mb": 50}, "its build"),
        ("FROM base\nRUN head -c 3000000000 /dev/zero | tail -n 1", {"build_memory_mb": 1024}, "its build"),
        ("FROM base\nCOPY ../oci/index.json /", {}, "no such file"),
        ("FROM oci:{folder}/oci", {}, "invalid reference"),
        ("FROM base\nNONSENSE", {}, "NONSENSE"),
        ("RUN true", {}, "no FROM"),
    ],
)
async def test_a_build_that_fails_spoils_its_task_and_says_why(sandbox, context, tmp_path, text, options, why):
    sample = await played(taskset=context(text.format(folder=tmp_path)), **sandbox | options)
    assert (sample.status, sample.cause) == (Status.FAILED, "image")
    assert "context-0" in sample.error and why in sample.error and len(sample.error) < 3000
    assert not list(sandbox["image_cache"].glob("*/work/*"))


async def test_a_slow_build_shows_its_step_and_counts_toward_no_deadline(sandbox, context, monkeypatch, caplog):
    monkeypatch.setattr(image_cache, "PROGRESS_INTERVAL_S", 0.5)
    caplog.set_level("INFO", "loops")
    await told("true", taskset=context("FROM base\nRUN sleep 3"), settings={"rollout_timeout_s": 2.5}, **sandbox)
    assert "STEP 2/2: RUN sleep 3, after" in caplog.text


def print_built(taskset, sandbox):
    print(asyncio.run(told("cat /built", taskset=taskset, **sandbox)))


@pytest.mark.slow
def test_processes_share_one_build_and_a_killed_one_leaves_nothing_running(sandbox, context):
    sleeper = Sleeper()
    with Forked(print_built, context(f"FROM base\nRUN {sleeper.command}"), sandbox) as killed:
        wait_until(sleeper.is_alive)
        killed.send_signal(signal.SIGKILL)
    wait_until(lambda: not sleeper.is_alive(), 5)
    taskset = context(f"FROM base\n{UNIQUE}")
    first, second = (finished(each).stdout for each in [Forked(print_built, taskset, sandbox) for _ in range(2)])
    assert first == second and not list(sandbox["image_cache"].glob("*/work/*"))


@pytest.mark.long
@pytest.mark.needs("slirp4netns")
@pytest.mark.skipif(os.geteuid() != 0, reason="in a user namespace of its own, a user has other ids and another cache")
def test_images_pull_builds_with_a_way_out_for_a_node_that_has_none(sandbox, context, tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/file").write_text("fetched")
    taskset = context(f"FROM base\nRUN wget -q http://{SERVER}/file")
    recipe = write_recipe(
        tmp_path, {"model": stub_model(), "env": probe(loop="sandbox", taskset=taskset, sandbox=sandbox)}
    )

    def pull_images(*flags):
        return run_beside_a_server(tmp_path / "served", *HARNESS, "images", "pull", recipe, *flags)

    assert "env.sandbox.network is false" in pull_images().stdout
    assert (done := pull_images("--env.sandbox.network", "setup")).returncode == 0, done.stdout + done.stderr
    shutil.rmtree(tmp_path / "oci")
    sandbox["images"] = {"base": f"oci:{tmp_path}/oci"}
    for module in (build, pull):
        monkeypatch.setattr(module, "PROGRAM", "not-installed")
    check_tasks(config(env=probe(loop="sandbox", taskset=taskset, sandbox=sandbox)))
    assert asyncio.run(told("cat /file", taskset=taskset, **sandbox)) == ["fetched"]


def test_a_missing_buildah_is_refused_at_start_up(sandbox, context, monkeypatch):
    monkeypatch.setattr(build, "PROGRAM", "not-installed")
    with pytest.raises(UsageError, match="building a Dockerfile needs not-installed"):
        check_tasks(config(env=probe(loop="sandbox", taskset=context("FROM base"), sandbox=sandbox)))


def build_on_an_overlay(folder, taskset, sandbox):
    assert not ctypes.CDLL(None).unshare(0x20000)
    for name in ("lower", "upper", "work", "merged"):
        (folder / name).mkdir()
    layers = f"lowerdir={folder}/lower,upperdir={folder}/upper,workdir={folder}/work"
    subprocess.run(
        f"mount --make-rprivate / && mount -t overlay -o {layers} none {folder}/merged", shell=True, check=True
    )
    sandbox = sandbox | {"image_cache": folder / "merged"}
    assert asyncio.run(told("echo /old/*; stat -c %u /old/new", taskset=taskset, **sandbox)) == ["/old/new\n7"]
    assert asyncio.run(told("echo /old/*", taskset={"image": "base"}, **sandbox)) == ["/old/file"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_the_cache_may_lie_on_an_overlay_as_in_docker(sandbox, context, tmp_path):
    taskset = context("FROM base\nRUN rm /old/file; touch /old/new; chown 7 /old/new")
    finished(Forked(build_on_an_overlay, tmp_path, taskset, sandbox))


@pytest.mark.parametrize(
    ("text", "images"),
    [
        (
            "FROM a AS one\nfrom --platform=linux/amd64 ONE\nFROM scratch\nCOPY --from=0 / /\nCOPY --from=b:1 / /",
            "a b:1",
        ),
        ('ARG V=1 N\nARG I="a:$V"\nFROM $I\nARG V=2\nFROM ${N:-b}:${V}\nRUN --mount=type=bind,from=c x', "a:1 b:1 c"),
        ("FROM a\nRUN python <<'E' && cat <<-F\nfrom b import c\nE\n\tFROM d\n\tF\nFROM e", "a e"),
        ("FROM a\nRUN echo '<<E' $((1<<x)) <<<y \\\n\n  from b\nFROM c", "a c"),
        ("# escape=`\nFROM `\n a\nWORKDIR c:\\\nFROM b", "a b"),
    ],
)
def test_the_images_of_a_dockerfile_are_found(text, images):
    assert dockerfile.parse(text).images == images.split()


@pytest.mark.skipif(host_ids().has_several, reason="`make test-long` runs it as a user with one id")
@pytest.mark.parametrize(("line", "why"), [("chown bob /old", "Invalid argument"), ("su bob -c true", "set groups")])
async def test_with_one_id_a_build_that_needs_more_fails_with_the_way_to_get_them(sandbox, context, line, why):
    sample = await played(taskset=context(f"FROM base\nRUN {line}"), **sandbox)
    assert why in sample.error and "--add-subuids" in sample.error
