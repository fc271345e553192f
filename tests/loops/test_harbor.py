"""Harbor's tasks score what they score under Harbor, and `harness check --solutions` audits them."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from harness import read_rollouts
from harness.errors import UsageError
from harness.testing import tool_call
from loops import SandboxLoop
from loops.images.folders import remove
from tests.helpers.boxes import check_tasks
from tests.helpers.failing import each_runs, outcomes
from tests.helpers.forking import Forked
from tests.helpers.harbor import SERVER, run_beside_a_server, write_task
from tests.helpers.images import layer, needs_builds, needs_ids, system_layer, write_image
from tests.helpers.support import HARNESS, config, probe, run_command, run_group, wait_until, write_recipe
from tests.helpers.task_set import BASE, REWARD, audit_and_train

pytestmark = [*needs_builds, pytest.mark.slow]

NO_SOLUTION = {"solution/solve.sh": None}
INSTALL = f"wget -qO- http://{SERVER}/checker.tar | tar -xf - -C /"


@pytest.fixture
def settings(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = write_image(tmp_path / "oci", system_layer("bash"), WorkingDir="/app")
    sandbox = {"image_cache": tmp_path / "c", "image": BASE, "images": {BASE: image}}
    yield {
        "model": tiny_model,
        "env": {"loop": "sandbox", "taskset": {"id": "harbor", "dataset": "./tasks"}, "sandbox": sandbox},
    }
    remove(tmp_path / "c")


def listed(path="harbor.exclude.txt"):
    return dict(line.split("  # ", 1) for line in Path(path).read_text().splitlines())


@pytest.mark.long
@needs_ids
def test_a_set_goes_from_a_bare_folder_through_the_audit_to_a_training_step(tmp_path, settings, admin_key, capsys):
    del settings["env"]["sandbox"]["image"]
    audit_and_train(tmp_path, settings, admin_key, capsys, on_debian=False)


@pytest.mark.needs("slirp4netns")
def test_the_network_is_open_for_the_grader_and_closed_for_the_agent(tmp_path, settings):
    (tmp_path / "served").mkdir()
    checker = "#!/bin/sh\ntouch /usr/x /home/x /logs/x && grep -q 42 /app/answer"
    (tmp_path / "served/checker.tar").write_bytes(layer({"usr/bin/checker": checker}))
    tasks = {
        "installs": (f"{INSTALL} && checker", "echo 42 > answer"),
        "serves": ("wget -qO- http://127.0.0.1:81/answer", "echo 42 > answer; httpd -p 127.0.0.1:81"),
        "fetches": ("test -e /usr/bin/checker", INSTALL),
        "pries": ("test -e answer && wget -qO- http://10.0.2.2/checker.tar", "touch answer"),
    }
    for name, (grader, solution) in tasks.items():
        write_task(tmp_path / "tasks" / name, grader=grader, solution=solution)
    offline = "[environment]\nallow_internet = false"
    write_task(tmp_path / "tasks/offline", grader=f"test -e done && ! ({INSTALL})", settings=offline)
    settings["env"]["sandbox"]["network"] = "setup+grading"
    done = run_beside_a_server(tmp_path / "served", *HARNESS, "check", write_recipe(tmp_path, settings), "--solutions")
    assert "2 of 5 tasks are unsound" in done.stdout, done.stdout + done.stderr
    assert "fetches: with its solution 0" in done.stdout and "pries: with its solution 0" in done.stdout


def test_the_audit_lists_each_unsound_task_with_why_and_a_run_leaves_them_out(tmp_path, settings, scripted, capsys):
    coin = {"tests/test.sh": f"cut -c1-6 /proc/sys/kernel/random/uuid | tr a-f 1-6 | sed 's/^/0./' > {REWARD}.txt"}
    tasks = {
        "a-sound": ({}, None),
        "sound-alone": ({"files": NO_SOLUTION}, None),
        "installs-its-tool": ({"grader": "tool", "solution": "echo true > /bin/tool; chmod +x /bin/tool"}, None),
        "always": ({"grader": "true"}, "with its solution 1, with none 1"),
        "pays": ({"grader": "true", "files": NO_SOLUTION}, "pays 1 for doing nothing"),
        "offline": ({"grader": f"{INSTALL} && test -e done"}, "lacks the network"),
        "no-program": ({"grader": "pytest", "files": NO_SOLUTION}, "pytest: command not found"),
        "silent": ({"files": {"tests/test.sh": "exit 3"}}, "with its solution fails (ungradable: "),
        "wrong": ({"solution": "true"}, "with its solution 0"),
        "coin": ({"files": coin | NO_SOLUTION}, "gives two answers"),
        "no-build": ({"files": {"environment/Dockerfile": f"FROM {BASE}\nRUN expr 6 '*' 9; false"}}, " 54 "),
        "steps": ({"settings": '[[steps]]\nname = "one"'}, "several steps"),
        "malformed": ({"settings": "[verifier]\ntimeout_sec = 'soon'"}, "verifier.timeout_sec"),
    }  # fmt: skip
    for name, (task, _) in tasks.items():
        write_task(tmp_path / "tasks" / name, **task)
    assert run_command("check", tmp_path, settings, "--solutions", "1") == 0 and not Path("harbor.exclude.txt").exists()
    assert run_command("check", tmp_path, settings, "--solutions") == 1
    assert "10 of 13 tasks are unsound, and now in harbor.exclude.txt" in capsys.readouterr().out
    assert {name: tasks[name][1] in why for name, why in listed().items()} == {n: True for n in tasks if tasks[n][1]}

    write_task(tmp_path / "tasks/0-added-later")
    settings["env"]["exclude_file"] = "harbor.exclude.txt"
    sizes = {"steps": 1, "rollout_batch_size": 4, "n_samples_per_prompt": 2, "max_replacement_groups": 0}
    run_command("train", tmp_path, scripted | sizes | {"env": settings["env"]})
    played = {sample.task for sample in read_rollouts(tmp_path / "run")}
    assert played == {"0-added-later", "a-sound", "sound-alone", "installs-its-tool"}


def test_an_interrupted_audit_goes_on_and_plays_again_only_what_has_changed(tmp_path, settings, monkeypatch):
    for name in "abc":
        write_task(tmp_path / "tasks" / name, grader="true")
    write_task(tmp_path / "tasks/d", solution="sleep 99")
    with Forked(run_command, "check", tmp_path, settings, "--solutions") as audit:
        progress = Path("harbor.exclude.txt.progress")
        wait_until(lambda: progress.exists() and progress.read_text().count("]") == 3)
        audit.send_signal(signal.SIGKILL)
    for name in "cd":
        write_task(tmp_path / "tasks" / name)
    played = set()
    run = SandboxLoop.run
    monkeypatch.setattr(SandboxLoop, "run", lambda loop, task, *rest: played.add(task.key) or run(loop, task, *rest))
    assert run_command("check", tmp_path, settings, "--solutions") == 1
    assert (played, set(listed()), progress.exists()) == ({"c", "d"}, {"a", "b"}, False)


async def test_a_script_that_stops_at_its_first_failed_check_scores_0(tmp_path, settings):
    script = f"#!/bin/bash -e\ntest -e done\necho 1 > {REWARD}.txt\n"
    write_task(tmp_path / "tasks/strict", files={"tests/test.sh": script})
    group, _ = await run_group(each_runs("touch done", f"echo 1 > {REWARD}.txt"), settings["env"], 2, mode="eval")
    assert outcomes(group) == [(0, "ungradable"), (1, None)]


async def test_the_time_limit_of_a_separate_verifier_holds(tmp_path, settings):
    separate = 'artifacts = ["/app/work"]\n[verifier]\nenvironment_mode = "separate"\ntimeout_sec = 2'
    write_task(tmp_path / "tasks/slow", grader="sh work", settings=separate)
    commands = each_runs("echo true > work", "echo sleep 999 > work")
    group, _ = await asyncio.wait_for(run_group(commands, settings["env"], 2, mode="eval"), 120)
    assert outcomes(group) == [(0, "ungradable"), (1, None)]


@pytest.mark.parametrize(
    ("instruction", "why"),
    [
        ('ENTRYPOINT ["sh", "-c", "echo no key; exit 4"]', "ENTRYPOINT ended with 4: no key"),
        ("HEALTHCHECK --interval=1s --retries=1 CMD echo down; false", "HEALTHCHECK fails: down"),
    ],
)
async def test_a_container_that_docker_would_not_call_up_fails(tmp_path, settings, instruction, why):
    write_task(tmp_path / "tasks/down", files={"environment/Dockerfile": f"FROM {BASE}\n{instruction}"})
    [sample], _ = await run_group([tool_call("bash", command="touch done"), "done"], settings["env"])
    assert sample.reward is None and why in sample.error


def test_a_plain_check_finds_a_grader_that_lacks_a_program(tmp_path, tiny_model, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = probe({"reward": "no-such-grader"}, loop="sandbox")
    settings = {"model": tiny_model, "env": env, "sampling": {"max_tokens": 4}, "device": "cpu"}
    assert run_command("check", tmp_path, settings | {"n_samples_per_prompt": 2}) == 1
    assert "a grader lacks a program: bash: line 1: no-such-grader" in capsys.readouterr().out
    assert run_command("check", tmp_path, settings, "--solutions") == 1
    assert "with no solution fails (grader_lacks" in capsys.readouterr().out


def test_a_task_with_skills_in_its_image_is_checked(tmp_path, settings, capsys):
    write_task(tmp_path / "tasks/skilled", settings='[environment]\nskills_dir = "/skills"')
    assert run_command("check", tmp_path, settings, "--solutions") == 0
    assert "1 tasks score 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "why"),
    [
        ({"files": {"environment/docker-compose.yaml": ""}}, "needs Docker Compose"),
        ({"settings": '[environment]\nos = "Windows"'}, "needs windows"),
        ({"settings": "[environment]\ngpus = 1"}, "needs a GPU"),
        ({"settings": '[environment.tpu]\ntype = "v4"'}, "needs a TPU"),
        ({"settings": '[verifier]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.test"]'}, "network by host"),
        ({"settings": "[verifier.environment]\ngpus = 1"}, "needs a GPU"),
        ({"settings": '[environment]\nmemory = "infG"'}, "no number"),
        ({"settings": "[verifier"}, "line 2"),
        ({"files": {"tests/test.sh": None}}, "no tests/test.sh"),
        ({"files": {"instruction.md": None}}, "instruction.md"),
    ],
)
def test_a_task_that_cannot_be_honoured_is_refused_by_name(tmp_path, settings, task, why):
    write_task(tmp_path / "tasks/odd", **task)
    with pytest.raises(UsageError, match=f"task odd.*{why}.*env.exclude_file"):
        check_tasks(config(env=settings["env"]))


def test_a_task_with_no_environment_is_not_played_on_the_hosts_system(tmp_path, settings):
    write_task(tmp_path / "tasks/odd", files={"environment/dockerfile": "FROM typo"})
    del settings["env"]["sandbox"]["image"]
    with pytest.raises(UsageError, match="task odd has no docker_image"):
        check_tasks(config(env=settings["env"]))


def test_a_set_may_link_to_its_tasks_and_a_task_may_hold_a_task_toml(tmp_path, settings):
    write_task(tmp_path / "tasks/part/own", files={"environment/task.toml": ""})
    write_task(tmp_path / "elsewhere")
    (tmp_path / "tasks/linked").symlink_to("../elsewhere")
    (tmp_path / "tasks/part/loop").symlink_to("..")
    assert [task.key for task in SandboxLoop(config(env=settings["env"])).tasks()] == ["linked", "part/own"]


@pytest.mark.parametrize(("mode", "second"), [("shared", (1, None)), ("separate", (0, "ungradable"))])
async def test_too_many_artifacts_get_no_rollout_dropped(tmp_path, settings, mode, second):
    write_task(tmp_path / "tasks/t", grader="true", settings=f'[verifier]\nenvironment_mode = "{mode}"')
    commands = each_runs("true", "head -c 40000000 /dev/urandom > /logs/artifacts/big")
    group, _ = await run_group(commands, settings["env"], 2, mode="eval")
    assert outcomes(group) == sorted([(1, None), second], key=repr)


async def test_tests_arrive_whole_in_an_image_without_tar(tmp_path, settings):
    grader = "[ $(stat -c %a '/tests/a b/$c') = 640 ] && grep -q deep /tests/link"
    write_task(tmp_path / "tasks/t", grader=grader, files={"tests/a b/$c": "deep"})
    (tmp_path / "tasks/t/tests/a b/$c").chmod(0o640)
    (tmp_path / "tasks/t/tests/link").symlink_to("a b/$c")
    group, _ = await run_group(each_runs("rm /bin/tar; mkdir -p /tests/test.sh /tests/link"), settings["env"])
    assert outcomes(group) == [(1, None)]


def test_a_task_does_not_get_a_file_of_the_host_by_a_link(tmp_path, settings):
    write_task(tmp_path / "tasks/odd", files={"instruction.md": None})
    os.symlink(tmp_path / "oci/index.json", tmp_path / "tasks/odd/instruction.md")
    with pytest.raises(UsageError, match="link that leads out"):
        check_tasks(config(env=settings["env"]))
