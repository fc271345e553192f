"""Images: where they come from, what a box sees of them, and the cache."""

import asyncio
import base64
import contextlib
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import tarfile

import psutil
import pytest

from harness import Status, read_rollouts
from harness.cli import main
from harness.errors import UsageError
from harness.testing import stub_model
from loops.agents.shell.commands import NEW_SHELL
from loops.images import cache as image_cache
from loops.images import pull
from loops.images.folders import disk_bytes, remove
from tests.helpers import images
from tests.helpers.boxes import box, check_tasks, played, told
from tests.helpers.forking import Forked, finished
from tests.helpers.images import copy_image, folder, hard_link, layer, symlink, system_layer, write_image
from tests.helpers.support import config, probe, run_command, run_group, wait_until, write_recipe

pytestmark = [*images.needs_images, pytest.mark.needs("docker-registry")]


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with images.registry(tmp_path_factory.mktemp("registry")) as serving:
        yield serving


@pytest.fixture
def cache(tmp_path):
    yield tmp_path / "cache"
    remove(tmp_path / "cache")


def saying(path, text, megabytes=0):
    """An image whose /says holds `text`."""
    return write_image(
        path, system_layer("bash"), layer({"says": text, "big": random.Random(0).randbytes(megabytes << 20)})
    )


async def says(image, cache, **sandbox):
    [said] = await told("cat /says", taskset={"image": image}, image_cache=cache, **sandbox)
    return said


def cached(cache):
    return sorted(path.read_text() for path in cache.glob("*/layers/*/files/says"))


async def test_the_box_sees_what_docker_would_show(tmp_path, registry, cache):
    first = {"app/gone": "", "app/kept": "old", "hidden/a": "", "locked": folder(0o555), "one": "1"}
    first |= {"two": hard_link("one"), "link": symlink("/app"), "up": symlink("../../app/kept")}
    second = {"app/.wh.gone": "", "app/kept": "new", "hidden/.wh..wh..opq": "", "hidden/b": "", "link/added": ""}
    settings = {"Env": ["GREETING=a b=c", "PATH=/app:/bin"], "WorkingDir": "/app"}
    image = write_image(tmp_path / "oci", system_layer("bash"), layer(first), layer(second), **settings)
    said = await told(
        "echo $PWD $HOME $GREETING $PATH $(id -u) $(hostname -i); ls . /hidden; cat /up; echo; stat -c %h /two",
        "which python3; touch /locked/x; rm -r /hidden; mkdir /hidden; ls /hidden /locked",
        taskset={"image": registry.push(image, "docker:1")},
        image_cache=cache,
    )
    assert said[0] == "/app /root a b=c /app:/bin 0 127.0.0.1\n.:\nadded\nkept\n\n/hidden:\nb\nnew\n2"
    assert said[1] == "/hidden:\n\n/locked:\nx"


@images.needs_ids
async def test_an_image_needs_only_a_shell_and_may_name_a_user(tmp_path, cache):
    image = write_image(tmp_path / "oci", system_layer(), User="bob")
    commands = [
        "cd /tmp; A=1; export B=2; if",
        "cd /tmp; A=1; export B=2",
        "echo $A $(id -u) $HOME",
        "sleep 9",
        "echo $B $PWD",
    ]
    said = await told(*commands, image=f"oci:{image}", image_cache=cache, command_timeout_s=1)
    assert "syntax error" in said[0]
    assert said[2:] == ["1 1000 /home/bob", f"[killed: timed out after 1 s]\n{NEW_SHELL}", "2 /tmp"]


async def test_a_box_has_all_that_an_image_says_of_its_folders(tmp_path, cache):
    files = {"etc/resolv.conf": symlink("/run/gone"), "etc/hosts": "", "proc": symlink("/bin"), "work": symlink("/w/x")}
    files |= {"tmp/left": "", "dated": {"mtime": 1234}, "pipe": {"type": tarfile.FIFOTYPE}, "etc": folder(0o711)}
    image = write_image(
        tmp_path / "oci",
        *(system_layer("bash"), layer(files), *(layer({f"many/{number}": ""}) for number in range(30))),
        **{"WorkingDir": "work", "Volumes": {"/data": {}}, "Env": ["HOME=/elsewhere"], "Entrypoint": None},
    )
    look = "pwd -P; echo $HOME $HOSTNAME $(cat /etc/hostname); stat -c %a /tmp /etc /data; stat -c %Y /dated; ls /tmp"
    look += "; test -p /pipe && ls /many | wc -l; grep -c sandbox /etc/hosts; echo said > /dev/stderr"
    [said] = await told(look, image=f"oci:{image}", image_cache=cache)
    assert " ".join(said.split()) == "/w/x /elsewhere sandbox sandbox 1777 711 755 1234 left 30 1 said"


async def test_the_model_gets_the_python_that_bashrc_chooses(tmp_path, cache):
    bashrc = '[ -z "$PS1" ] && return\necho Welcome; read answer\nPATH=/opt/conda/bin:$PATH\n'
    image = write_image(
        tmp_path / "oci", system_layer("bash"), layer({"root/.bashrc": bashrc, "opt/conda/bin/python": "echo conda"})
    )
    said = await told("python", "PATH=/bin; exit", "echo $PATH", image=f"oci:{image}", image_cache=cache)
    assert (said[0], said[2]) == ("conda", "/bin")


@pytest.mark.parametrize("ending", ["exec bash", "exit", "sleep 99"])
async def test_a_bashrc_that_ends_or_hangs_costs_no_command(tmp_path, cache, ending):
    image = write_image(tmp_path / "oci", system_layer("bash"), layer({"root/.bashrc": f"export A=1; {ending}"}))
    assert await told("echo $A", image=f"oci:{image}", image_cache=cache, command_timeout_s=1) == ["1"]


async def test_an_entrypoint_has_started_its_service_before_the_first_command(tmp_path, cache):
    start = 'sleep 1.5; echo "$*" > /tmp/page; httpd -p 80 -h /tmp; exec "$@"'
    image = write_image(tmp_path / "oci", system_layer("bash"), Entrypoint=["sh", "-c", start, "-"], Cmd=["false"])
    said = await told("wget -qO- http://localhost/page", image=f"oci:{image}", image_cache=cache)
    assert said == ["sh -c sleep infinity"]


@pytest.mark.parametrize("key", ["images", "rootfs"])
async def test_a_root_folder_behaves_as_its_files_do_in_an_image(tmp_path, cache, key):
    files = system_layer("bash"), layer({"workspace/locked": folder(0o555), "run/kept": "x", "runs/1/secret": ""})
    (tmp_path / "root").mkdir()
    for each in files:
        subprocess.run(["tar", "-xpC", tmp_path / "root"], input=each, check=True)
    look = "echo $PWD $HOME; id; cat /etc/hosts /run/kept; grep CapEff /proc/self/status; touch locked/x; stat -c %u ."
    image = write_image(tmp_path / "oci", *files, WorkingDir="/workspace")
    root = {"images": {"image": "mine", "images": {"mine": tmp_path / "root"}}, "rootfs": {"rootfs": tmp_path / "root"}}
    settings = {"output_dir": tmp_path / "root/runs/1"}
    said = await told(look, "ls /runs/1", image_cache=cache, settings=settings, **root[key])
    assert said == [*await told(look, image=f"oci:{image}", image_cache=cache), "[no output]"]
    assert "localhost" in said[0] and "a80425fb" in said[0] and not (tmp_path / "root/workspace/locked/x").exists()


async def test_images_on_one_base_fetch_and_keep_it_once_and_each_asks_for_one_manifest(tmp_path, registry, cache):
    base = layer({"big": random.Random(1).randbytes(8 << 20)})
    stacks = {text: (system_layer("bash"), base, layer({"says": text})) for text in "ab"}
    stacks["c"] = (system_layer(), base, layer({"says": "c"}))
    sources = {text: write_image(tmp_path / text, *layers) for text, layers in stacks.items()}
    names = {text: registry.push(source, f"family:{text}") for text, source in sources.items()}
    big = max(sources["a"].glob("blobs/*/*"), key=lambda path: path.stat().st_size).name
    assert await says(names["a"], cache) == "a"
    size = disk_bytes(cache)
    assert await says(names["b"], cache) == "b" and disk_bytes(cache) < size + 2**20
    assert (registry.manifests("family"), registry.downloads("family").count(big)) == (2, 1)
    assert await says(names["c"], cache) == "c"  # It has the same layer over another base.


async def test_every_kind_of_source_gives_the_one_image(tmp_path, registry, cache):
    image = saying(tmp_path / "oci", "hello")
    copy_image(image, f"docker-archive:{tmp_path}/saved.tar:mine:1")
    copy_image(image, f"oci-archive:{tmp_path}/oci.tar")
    tagged = registry.push(image, "kinds:zstd", "--dest-compress-format=zstd")
    digest = subprocess.check_output(["skopeo", "inspect", "--tls-verify=false", f"docker://{tagged}"])
    for name in (tagged, f"{tagged}@{json.loads(digest)['Digest']}", f"oci-archive:{tmp_path}/oci.tar"):
        assert await says(name, cache) == "hello"
    assert await says("mine:1", cache, images={"mine:1": image}) == "hello"
    assert await says("mine:1", cache, images={"mine:1": f"docker://{tagged}"}) == "hello"
    assert cached(cache) == ["hello"]
    assert await says("mine:1", tmp_path / "other", images={"mine:1": tmp_path / "saved.tar"}) == "hello"


async def test_a_local_image_that_is_rebuilt_is_pulled_again(tmp_path, cache):
    for text in ("first", "second"):
        assert await says(f"oci:{saying(tmp_path / 'oci', text)}", cache) == text


@pytest.mark.parametrize("lost", ["layer.json", "files"])
async def test_an_image_that_is_half_deleted_is_pulled_again(tmp_path, cache, lost):
    name = f"oci:{saying(tmp_path / 'oci', 'whole')}"
    await says(name, cache)
    remove(next(cache.glob("*/layers/*/files/says")).parents[1] / lost)
    assert await says(name, cache) == "whole"


async def test_a_private_registry_takes_the_usual_credentials(tmp_path, monkeypatch):
    with images.registry(tmp_path, private=True) as private:
        name = private.push(saying(tmp_path / "oci", "secret"), "private:1")
        refused = await played(taskset={"image": name}, image_cache=tmp_path / "without")
        login = {"auth": base64.b64encode(images.LOGIN.encode()).decode()}
        (tmp_path / "auth.json").write_text(json.dumps({"auths": {private.address: login}}))
        monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
        assert await says(name, tmp_path / "with") == "secret"
    assert (refused.status, refused.cause) == (Status.FAILED, "image")
    assert name in refused.error and "authentication required" in refused.error


@pytest.mark.parametrize(
    ("harm", "why"),
    [
        ("dots", "outside the root"),
        ("hard link", "outside the root"),
        ("symlink", "through the link"),
        ("climbing symlink", "through the link"),
        ("digest", "igest"),
        ("config", "its config says"),
        ("architecture", "built for s390x"),
        ("missing", "no such file"),
    ],
)
async def test_a_bad_image_fails_its_tasks_by_name_and_writes_nothing(tmp_path, cache, harm, why):
    (outside := tmp_path / "outside").mkdir()
    climb = "../" * 20 + str(outside)
    layers = {
        "dots": [{f"{climb}/file": ""}],
        "hard link": [{"stolen": hard_link(f"{climb}/file")}],
        "symlink": [{"out": symlink(str(outside)), "out/file": ""}],
        "climbing symlink": [{"out": symlink(climb)}, {"out/file": ""}],
    }.get(harm, [])
    architecture = "s390x" if harm == "architecture" else None
    image = write_image(tmp_path / "oci", system_layer(), *map(layer, layers), architecture=architecture)
    if harm == "digest":
        largest = max(image.glob("blobs/*/*"), key=lambda path: path.stat().st_size)
        content = bytearray(largest.read_bytes())
        content[4] ^= 1  # Its date, so that it still unpacks.
        largest.write_bytes(content)
    if harm == "config":  # Or it could put its own files in the cache under the name of another image's layer.
        image = write_image(tmp_path / "oci", system_layer(), diff_ids=["0" * 64])
    if harm == "missing":
        shutil.rmtree(image)
    sample = await played(taskset={"image": "bad:1"}, images={"bad:1": f"oci:{image}"}, image_cache=cache)
    assert (sample.status, sample.cause) == (Status.FAILED, "image") and "bad:1" in sample.error and why in sample.error
    assert not [*outside.iterdir(), *cache.glob("*/names/*"), *cache.glob("*/work/*")]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def play_32(name, cache):
    env = probe(
        {"reward": "grep -q whole /says"}, loop="sandbox", taskset={"image": name}, sandbox={"image_cache": cache}
    )
    group, _ = asyncio.run(run_group(lambda *_: "done", env, 32))
    assert [sample.reward for sample in group] == [1] * 32


@pytest.mark.slow
def test_two_processes_make_one_pull_and_none_uses_what_a_killed_pull_left(tmp_path, registry, cache):
    image = saying(tmp_path / "oci", "whole", megabytes=60)
    name = registry.push(image, "shared:1")
    big = max(image.glob("blobs/*/*"), key=lambda path: path.stat().st_size).name
    with Forked(play_32, name, cache) as killed:
        wait_until(lambda: list(cache.glob("*/work/*/*/files/big")), interval=0.001)
        tools = psutil.Process(killed.pid).children(recursive=True)
        killed.send_signal(signal.SIGKILL)
    assert tools
    wait_until(lambda: not any(map(is_alive, tools)), 5)
    assert (cached(cache), registry.downloads("shared").count(big)) == ([], 1)
    for process in [Forked(play_32, name, cache) for _ in range(2)]:
        finished(process)
    assert (cached(cache), registry.downloads("shared").count(big)) == (["whole"], 2)
    assert not list(cache.glob("*/work/*"))


async def test_the_cache_evicts_the_least_recently_used_and_never_one_in_use(tmp_path, cache):
    names = {text: f"oci:{saying(tmp_path / text, text, megabytes=8)}" for text in "abcde"}
    assert await says(names["a"], cache) == "a"
    room = {"image_cache_gb": (disk_bytes(cache) + 20 * 2**20) / 2**30}  # For two and a half more.
    async with box(image=names["a"], image_cache=cache, **room) as in_use:
        for text in "bcbd":
            assert await says(names[text], cache, **room) == text
        assert cached(cache) == ["a", "b", "d"] and await in_use.read("/says") == b"a"
    await says(names["e"], cache, **room)
    assert cached(cache) == ["b", "d", "e"]


async def test_a_slow_pull_shows_progress_and_counts_toward_no_deadline(tmp_path, cache, monkeypatch, caplog):
    (tmp_path / "skopeo").write_text(f'#!/bin/sh\nsleep 2.5\nexec {shutil.which("skopeo")} "$@"\n')
    (tmp_path / "skopeo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(image_cache, "PROGRESS_INTERVAL_S", 1)
    caplog.set_level("INFO", "loops")
    name = f"oci:{saying(tmp_path / 'oci', 'late')}"
    assert await says(name, cache, settings={"rollout_timeout_s": 2}) == "late"
    assert f"image {name}: " in caplog.text and "MB written" in caplog.text


@pytest.mark.slow
def test_images_pull_prepares_a_node_without_a_network_and_moves_a_tag(tmp_path, cache, capsys, monkeypatch):
    def pull_images(*names):
        env = probe(loop="sandbox", taskset={"images": names}, sandbox={"image_cache": cache})
        return main(["images", "pull", str(write_recipe(tmp_path, {"model": stub_model(), "env": env}))])

    with images.registry(tmp_path) as serving:
        name = serving.push(saying(tmp_path / "old", "old"), "moving:latest")
        assert pull_images(name, f"{serving.address}/absent:1") == 1
        assert "absent:1 cannot be had" in (said := capsys.readouterr().out) and "1 of 2 images" in said
        serving.push(saying(tmp_path / "new", "new"), "moving:latest")
        assert asyncio.run(says(name, cache)) == "old"
        assert pull_images(name) == 0
    monkeypatch.setattr(pull, "PROGRAM", "not-installed")
    assert asyncio.run(says(name, cache)) == "new"


@pytest.mark.slow
def test_a_job_pulls_a_batch_ahead_and_no_further(tmp_path, cache, scripted):
    # The first task is graded only once the second one's image has come.
    waits = "until [ $(ls /cache | wc -l) -ge 2 ]; do sleep .05; done"
    (pulled := image_cache.ImageCache(cache, 1).folder / "names").mkdir(parents=True)
    sandbox = {"image_cache": cache, "mounts": [f"{pulled}:/cache"]}
    names = [f"oci:{saying(tmp_path / text, text)}" for text in "abcd"]
    env = probe({"reward": waits}, loop="sandbox", taskset={"images": names}, sandbox=sandbox)
    sizes = {"steps": 2, "rollout_batch_size": 1, "n_samples_per_prompt": 2, "shuffle": False, "rollout_timeout_s": 30}
    assert run_command("train", tmp_path, scripted | sizes | {"env": env, "max_replacement_groups": 0}) == 0
    assert [sample.reward for sample in read_rollouts(tmp_path / "run")] == [1] * 4
    assert cached(cache) == ["a", "b"]


@pytest.mark.parametrize(
    ("lack", "message"),
    [
        ("tools", "apt install not-installed"),
        ("folder", "maps"),
    ],
)
def test_what_can_be_known_of_an_image_is_refused_at_start_up(lack, message, cache, monkeypatch):
    if lack == "tools":
        monkeypatch.setattr(pull, "PROGRAM", "not-installed")
    sandbox = {"folder": {"images": {"python:3.11": "/nowhere"}}}.get(lack, {})
    args = config(env=probe(loop="sandbox", taskset={"image": "python:3.11"}, sandbox=sandbox | {"image_cache": cache}))
    with pytest.raises(UsageError, match=message):
        check_tasks(args)


def test_an_image_is_refused_where_its_writable_layer_could_keep_no_attributes(cache, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "as in memory before Linux 6.6")

    monkeypatch.setattr(os, "setxattr", unsupported)
    sandbox = {"image_cache": cache, "scratch": tmp_path / "scratch"}
    args = config(env=probe(loop="sandbox", taskset={"image": "python:3.11"}, sandbox=sandbox))
    with pytest.raises(UsageError, match=r"python:3.11, and an overlay needs extended attributes"):
        check_tasks(args)
