"""The users of a box are real, and none of them has power over the host."""

import pytest

from harness import Status
from harness.errors import UsageError
from loops.images.folders import remove
from loops.linux.ids import host_ids
from tests.helpers.boxes import Sleeper, box, check_tasks, played, told
from tests.helpers.images import folder, layer, needs_ids, needs_images, owned, system_layer, write_image
from tests.helpers.support import config, probe, wait_until

pytestmark = needs_images
with_one_id = pytest.mark.skipif(host_ids().has_several, reason="`make test-long` runs it as a user with one id")


@pytest.fixture
def image(tmp_path):
    def write(files=None, **settings):
        source = write_image(tmp_path / "oci", system_layer("bash"), layer(files or {"empty": ""}), **settings)
        return {"image": f"oci:{source}", "image_cache": tmp_path / "cache"}

    yield write
    remove(tmp_path / "cache")


@needs_ids
@pytest.mark.parametrize("on_disk", [False, True])
async def test_owners_are_kept_and_changed_and_users_are_held_to_them(image, on_disk, tmp_path):
    files = {"home/bob": folder(0o700) | owned(1000, 1001, 0o700), "roots": owned(0, 0, 0o600), "odd": owned(65534, 7)}
    said = await told(
        "touch f; chown bob:wheel f; stat -c %u:%g /home/bob /odd f",
        "su bob -c 'id -u; id -G; touch ~/mine; echo heard > /dev/stdout; grep CapEff /proc/self/status; cat /roots'",
        "stat -c %U /home/bob/mine",
        **image(files),
        **{"scratch": tmp_path / "scratch"} if on_disk else {},
    )
    assert said[0].split() == ["1000:1001", "65534:7", "1000:10"]
    assert said[1].startswith(f"1000\n1001 10\nheard\nCapEff:\t{0:016}\n") and "Permission denied" in said[1]
    assert said[2] == "bob" and not list(tmp_path.glob("scratch/*"))


@needs_ids
@pytest.mark.parametrize(
    ("user", "seen"),
    [("bob", "1000 1001 10 /home/bob"), ("1000:wheel", "1000 10 /home/bob"), ("4:5", "4 5 /"), ("", "0 0 /root")],
)
async def test_an_images_user_is_looked_up_as_docker_does(image, user, seen):
    assert await told("echo $(id -u) $(id -G) $HOME", **image(User=user)) == [seen]


@needs_ids
async def test_the_agent_is_its_tasks_user_and_the_grader_is_not(image):
    sandbox = image({"home/bob": folder() | owned(1000, 1001, 0o755)})
    task = {"setup": "touch /setup", "reward": "test $(id -u) = 0"}
    said = await told(
        "echo $(id -un) $HOME; rm -f /setup", task=task, taskset={"data": {"agent_user": "bob"}}, **sandbox
    )
    assert said[0].startswith("bob /home/bob\n") and "Permission denied" in said[0]


@needs_ids
async def test_a_setuid_program_changes_its_user(image):
    said = await told(
        "cp /bin/bash /setuid; chmod 4755 /setuid; su bob -c \"/setuid -pc 'echo \\$UID \\$EUID'\"", **image()
    )
    assert said == ["1000 0"]


@needs_ids
async def test_limits_hold_for_every_user_of_a_box(image, tmp_path):
    hog = "(x=$(head -c 20000000 /dev/zero | tr '\\0' x); sleep 3; :)"
    said = await told(
        f"cat > /hog <<'END'\n{hog} & {hog} & {hog} & {hog} & wait\nEND",
        "su bob -c 'bash /hog'",
        "su bob -c 'for i in $(seq 60); do sleep 60 & done; wait'",
        "su bob -c 'mkdir -m 700 /tmp/b; while :; do head -c 1000000 /dev/zero > /tmp/b/$RANDOM; sleep .05; done'",
        **image() | {"memory_mb": 64, "max_processes": 32, "disk_mb": 4, "scratch": tmp_path / "scratch"},
    )
    assert "out of memory" in said[1] and "too many processes" in said[2] and "the disk is full" in said[3]


@pytest.mark.parametrize("over", ["host", "image"])
async def test_root_in_a_box_is_not_the_hosts(image, over):
    async with box(**image() if over == "image" else {}) as runtime:
        sleeper = Sleeper()
        await runtime.run(["sh", "-c", f"({sleeper.command}) &"], {})
        wait_until(sleeper.is_alive)
        # Each of these would change nothing if it went through.
        tries = "chmod 666 /dev/null; chmod 444 /proc/uptime; head -c0 /proc/kpageflags; hostname sandbox"
        result = await runtime.run(["sh", "-c", tries], {})
        assert sleeper.process().uids().real != 0
    assert len(result.stderr.splitlines()) == 4, result.stderr


async def test_a_change_of_owner_that_cannot_be_made_fails(image):
    assert (await told("touch f; chown 2000000000 f", **image()))[0].endswith("[exit code 1]")


async def test_an_image_with_an_owner_that_cannot_be_kept_is_refused(image):
    sample = await played(taskset={"image": (sandbox := image({"f": owned(2 * 10**9, 0)})).pop("image")}, **sandbox)
    assert (sample.status, sample.cause) == (Status.FAILED, "image") and "/f belongs to 2000000000:0" in sample.error


@with_one_id
async def test_with_one_id_a_stock_image_runs_and_a_grader_that_needs_more_is_noted(image):
    stock = {"etc/shadow": owned(0, 42), "var/lib/apt/lists/partial": owned(42, 0), "home/u/.bashrc": owned(1000, 1000)}
    sample = await played("su bob -c true", task={"reward": "touch f; chown bob f"}, **image(stock))
    assert "[exit code" in sample.messages[-2]["content"] and "--add-subuids" in sample.metadata["grader_lacks"]


@with_one_id
@pytest.mark.parametrize("need", ["agent_user", "USER", "owner"])
async def test_with_one_id_a_task_that_needs_more_is_refused_with_the_way_to_get_them(image, need):
    sandbox = image({"data": owned(33 * (need == "owner"), 0)}, User="bob" * (need == "USER"))
    taskset = {"image": sandbox.pop("image"), "data": {"agent_user": "bob"} if need == "agent_user" else {}}
    if need != "agent_user":  # What an image needs is known once it has been pulled.
        assert "--add-subuids" in (await played(taskset=taskset, **sandbox)).error
    with pytest.raises(UsageError, match=r"uidmap.*--add-subuids"):
        check_tasks(config(env=probe(loop="sandbox", taskset=taskset, sandbox=sandbox)))
