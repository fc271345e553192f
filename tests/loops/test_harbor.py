"""Harbor's tasks, as Verifiers plays them, and `harness check --solutions`."""

import pytest

from tests.helpers.harbor import SERVER, run_beside_a_server, write_task
from tests.helpers.images import layer, needs_images, system_layer, write_image
from tests.helpers.support import HARNESS, probe, run_command, write_recipe

pytestmark = [*needs_images, pytest.mark.slow]

INSTALL = f"wget -qO- http://{SERVER}/checker.tar | tar -xf - -C /"


@pytest.fixture
def settings(tmp_path, tiny_model):
    image = write_image(tmp_path / "oci", system_layer("bash"))
    taskset = {"id": "harbor-folder-env", "folder": tmp_path / "tasks", "image": f"oci:{image}"}
    return {
        "model": tiny_model,
        "env": {"loop": "sandbox", "taskset": taskset, "sandbox": {"image_cache": tmp_path / "c"}},
    }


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
    settings["env"]["sandbox"]["network"] = "setup+grading"
    done = run_beside_a_server(tmp_path / "served", *HARNESS, "check", write_recipe(tmp_path, settings), "--solutions")
    assert "2 of 4 tasks do not score 1 and 0" in done.stdout, done.stdout + done.stderr
    assert "fetches: with its solution 0" in done.stdout and "pries: with its solution 0" in done.stdout


def test_each_task_that_does_not_score_1_and_0_is_listed_with_why(tmp_path, settings, capsys):
    graders = {
        "a-sound": "test -e done",
        "b-always": "true",
        "c-offline": f"{INSTALL} && test -e done",
        "d-no-program": "pytest",
        "e-silent": "test -e done",
    }
    for name, grader in graders.items():
        write_task(tmp_path / "tasks" / name, grader=grader, solution="touch done")
    (tmp_path / "tasks/e-silent/tests/test.sh").write_text("exit 3")
    assert run_command("check", tmp_path, settings, "--solutions") == 1
    summary, always, offline, no_program, silent, _remedy = capsys.readouterr().out.splitlines()[-6:]
    assert "4 of 5 tasks" in summary and "b-always: with its solution 1, with none 1" in always
    assert "c-offline" in offline and "lacks the network" in offline and "pytest: command not found" in no_program
    assert "e-silent: with its solution fails (ungradable: " in silent
    assert run_command("check", tmp_path, settings, "--solutions", "1") == 0
    assert "ok   solutions 1 tasks score 1" in capsys.readouterr().out


def test_a_plain_check_finds_a_grader_that_lacks_a_program(tmp_path, tiny_model, capsys):
    env = probe({"reward": "no-such-grader"}, loop="sandbox")
    settings = {"model": tiny_model, "env": env, "sampling": {"max_tokens": 4}, "device": "cpu"}
    assert run_command("check", tmp_path, settings | {"n_samples_per_prompt": 2}) == 1
    assert "a grader lacks a program: bash: line 1: no-such-grader" in capsys.readouterr().out
    assert run_command("check", tmp_path, settings, "--solutions") == 1
    assert "no task has a reference solution" in capsys.readouterr().out


def test_a_task_with_skills_in_its_image_is_checked(tmp_path, settings, capsys):
    write_task(tmp_path / "tasks/skilled", grader="test -e done", solution="touch done")
    settings["env"]["taskset"]["skills_dir"] = "/skills"
    assert run_command("check", tmp_path, settings, "--solutions") == 0
    assert "1 tasks score 1" in capsys.readouterr().out


def test_a_task_that_needs_compose_is_refused(tmp_path, settings, capsys):
    write_task(tmp_path / "tasks/two-services", grader="true", solution="true")
    (tmp_path / "tasks/two-services/environment/docker-compose.yaml").touch()
    assert run_command("train", tmp_path, settings) == 2
    assert "two-services needs Docker Compose" in capsys.readouterr().err
