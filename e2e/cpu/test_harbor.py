"""Harbor tasks on Debian, with real apt, sudo, sshd and PostgreSQL, and our reading of them against Harbor's own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from loops.images.folders import remove
from tests.helpers import images
from tests.helpers.harbor import SERVER, run_beside_a_server, write_task
from tests.helpers.support import write_recipe
from tests.helpers.task_set import BASE, audit_and_train, write_tasks
from tests.helpers.venvs import cached, run

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.long,
    *images.needs_builds,
    *map(pytest.mark.needs, ("micromamba", "debootstrap", "slirp4netns", "docker-registry")),
    pytest.mark.skipif(os.geteuid() != 0 and "DEBIAN_LAYER" not in os.environ, reason="debootstrap needs root"),
]

PROGRAMS = "sudo,openssh-server,openssh-client,postgresql,busybox,iputils-ping"
GRADER = f"""
rm /etc/apt/sources.list && echo 'deb [trusted=yes] http://{SERVER}/ ./' > /etc/apt/sources.list.d/test.list &&
apt-get update && apt-get install -y checker && checker
"""
PACKAGE = {
    "DEBIAN/control": "Package: checker\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: checks\n",
    "DEBIAN/postinst": "#!/bin/sh -e\nuseradd --system checker\nchown checker:adm /usr/bin/checker\n",
    "usr/bin/checker": "#!/bin/sh\ngrep -qx 42 /app/answer\n",
}


@pytest.fixture(scope="module")
def harness_with_harbor():
    """On Python 3.12, less the packages that only training needs."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["harbor"]]
    needed = [each for each in needed if not each.startswith(("torch", "peft"))]

    def install(folder):
        run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "python=3.12", "pip")
        run(folder / "bin/python", "-m", "pip", "install", *needed)

    folder = cached(needed, install)
    run(folder / "bin/python", "-m", "pip", "install", "--no-deps", "--force-reinstall", ROOT)
    return folder / "bin/harness"


@pytest.fixture(scope="module")
def debian():
    def install(folder):
        folder.mkdir(parents=True)
        run("debootstrap", "--variant=minbase", f"--include={PROGRAMS}", "bookworm", folder / "root")
        run("tar", "-C", folder / "root", "--exclude=*.deb", "--xattrs", "-cf", folder / "layer.tar", ".")
        shutil.rmtree(folder / "root")

    return Path(os.environ.get("DEBIAN_LAYER") or cached(("debian", PROGRAMS), install) / "layer.tar")


def serve_a_package(folder):
    for path, text in PACKAGE.items():
        (folder / "source" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / path).write_text(text)
        (folder / "source" / path).chmod(0o755)
    run("dpkg-deb", "--build", folder / "source", folder / "checker.deb")
    digest = subprocess.check_output(["sha256sum", folder / "checker.deb"], text=True).split()[0]
    size = (folder / "checker.deb").stat().st_size
    (folder / "Packages").write_text(
        f"{PACKAGE['DEBIAN/control']}Filename: ./checker.deb\nSize: {size}\nSHA256: {digest}\n"
    )


def test_it_scores_1_with_its_solution_and_0_without(harness_with_harbor, debian, tiny_model, tmp_path):
    serve_a_package(tmp_path / "served")
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HARBOR_TELEMETRY": "off"}
    with images.registry(tmp_path) as registry:
        image = registry.push(images.write_image(tmp_path / "oci", debian.read_bytes(), WorkingDir="/app"), "debian:12")
        environment = f'[environment]\ndocker_image = "{image}"\nmemory_mb = 1024\n'
        separate = 'artifacts = ["/app/answer"]\n[verifier]\nenvironment_mode = "separate"\n'
        tasks = {"shared": environment, "separate": separate + environment}
        repository = tmp_path / "tasks"
        for name, settings in tasks.items():
            write_task(repository / name, grader=GRADER.strip(), solution="echo 42 > answer", settings=settings)
        commit = "git init -q && git add . && git -c user.name=tests -c user.email=tests commit -qm tasks"
        run("sh", "-c", commit, cwd=repository)
        listed = [{"name": name, "git_url": repository.as_uri(), "path": name} for name in tasks]
        dataset = {"name": "mine", "version": "1", "description": "", "tasks": listed}
        (tmp_path / "registry.json").write_text(json.dumps([dataset]))
        taskset = {"id": "harbor", "dataset": "mine@1", "registry_path": tmp_path / "registry.json"}
        env = {"loop": "sandbox", "taskset": taskset, "sandbox": {"network": "setup+grading"}}
        recipe = write_recipe(tmp_path, {"model": tiny_model, "env": env})
        run(harness_with_harbor, "images", "pull", recipe, env=variables, cwd=tmp_path)

    def check(*flags):
        command = [harness_with_harbor, "check", recipe, "--solutions", *flags]
        done = run_beside_a_server(tmp_path / "served", *command, env=variables, cwd=tmp_path)
        return done.stdout + done.stderr

    assert "2 tasks score 1 with their solution, and 0 with none" in (said := check()), said
    assert (said := check("--env.sandbox.network", "false")).count("lacks the network") == 4, said


def test_the_set_goes_from_a_bare_folder_to_a_training_step(debian, tiny_model, admin_key, tmp_path, capsys):
    sandbox = {
        "image_cache": tmp_path / "c",
        "images": {BASE: images.write_image(tmp_path / "oci", debian.read_bytes())},
    }
    env = {"loop": "sandbox", "taskset": {"id": "harbor", "dataset": str(tmp_path / "tasks")}, "sandbox": sandbox}
    try:
        audit_and_train(tmp_path, {"model": tiny_model, "env": env}, admin_key, capsys, on_debian=True)
    finally:
        remove(tmp_path / "c")


@pytest.mark.needs("newuidmap")
def test_so_it_does_for_an_ordinary_user(debian):
    with tempfile.NamedTemporaryFile() as readable:
        shutil.copy(debian, readable.name)
        command = [sys.executable, "-m", "tests.helpers.as_nobody", "65536", sys.executable, "-m", "pytest", __file__]
        run(*command, "-p", "no:cacheprovider", "-k", "bare_folder", env=os.environ | {"DEBIAN_LAYER": readable.name})


COMPARE = """
import pathlib, sys
from harbor.models.task import config as theirs
from verifiers.v1.tasksets.harbor import HarborConfig, taskset
from harness.adapter.harbor import loading, settings as ours

for their_model, our_model, changes_no_score in [
    (theirs.TaskConfig, ours.TaskSettings, {"schema_version", "source", "multi_step_reward_strategy"}),
    (theirs.EnvironmentConfig, ours.Environment, set()),
    (theirs.AgentConfig, ours.Agent, set()),
    (theirs.VerifierConfig, ours.Verifier, set()),
    (theirs.SolutionConfig, ours.Solution, set()),
    (theirs.HealthcheckConfig, ours.Healthcheck, set()),
    (theirs.MCPServerConfig, ours.McpServer, set()),
    (theirs.VerifierCollectConfig, ours.CollectHook, set()),
    (theirs.ArtifactConfig, ours.Artifact, {"destination"}),
    (theirs.PackageInfo, ours.Package, {"version"}),
]:
    assert set(their_model.model_fields) - changes_no_score == set(our_model.model_fields), their_model
    for name, field in our_model.model_fields.items():
        if isinstance(field.default, int | float):
            assert field.default == their_model.model_fields[name].default, name

config = HarborConfig(ignore_dockerfile=True, resource_multiplier=2)
for folder in pathlib.Path(sys.argv[1]).iterdir():
    if folder.name not in ("image-user", "own-verifier"):  # Verifiers refuses their users.
        stock = taskset.parse_task(folder, 0, config).model_dump(exclude={"idx", "task_dir"})
        mine = loading.parse_task(folder, config).model_dump(exclude={"idx", "task_dir"})
        assert stock == mine, {key: (stock[key], mine[key]) for key in stock if stock[key] != mine[key]}
"""
EVERYTHING = """
artifacts = ["/a", { source = "/b", exclude = ["*.o"], destination = "b" }]
unknown = 1
task = { name = "org/all", description = "d", keywords = ["k"], authors = [{ name = "n" }] }
metadata = { difficulty = "hard", tags = ["t"], other = 1 }
agent = { user = 1000, network_mode = "allowlist", allowed_hosts = ["a.test"] }
[environment]
docker_image = "mine"
memory = "1.5G"
storage_mb = 100
cpus = 2
gpus = 1
gpu_types = ["H100"]
allow_internet = false
workdir = "/w"
skills_dir = "/s"
env = { A = "${B:-c}" }
healthcheck = { command = "true", retries = 9 }
mcp_servers = [{ name = "m", transport = "http", url = "http://localhost/" }]
[verifier]
env = { D = "e" }
collect = [{ command = "true" }]
environment = { docker_image = "other", memory_mb = 64, workdir = "/v", network_mode = "no-network" }
"""


def test_we_read_every_field_of_a_task_as_harbor_does(harness_with_harbor, tmp_path):
    write_tasks(tmp_path, on_debian=True)
    files = {"instruction.md": "<!-- a canary -->\n# CANARY 2\n\nDo it.\n# canary", "environment/data": ""}
    write_task(tmp_path / "everything", settings=EVERYTHING, files=files)
    run(harness_with_harbor.with_name("python"), "-W", "ignore", "-c", COMPARE, tmp_path, cwd=tmp_path)
