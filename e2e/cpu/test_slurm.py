"""`recipes/slurm.sbatch` under real Slurm, on two hosts that are network namespaces. Their GPUs are only names."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import metrics, wait_until, write_recipe

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.needs("slurmd"),
    pytest.mark.skipif(os.geteuid() != 0, reason="Slurm's daemons and their namespaces need root"),
]


class Cluster:
    def __init__(self, first_process, env):
        self._enter = ["nsenter", "--target", str(first_process), "--pid", "--mount", f"--wd={ROOT}"]
        self._env = env
        self._first_process = psutil.Process(first_process)

    def hosts_of(self, title):
        """The network namespaces of the processes that are called so."""
        found = set()
        for process in self._first_process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                if "".join(process.cmdline()).startswith(title):
                    found.add(os.readlink(f"/proc/{process.pid}/ns/net"))
        return found

    def run(self, *command, **variables):
        words = [*self._enter, "nsenter", "--net=/run/netns/node1", *map(str, command)]
        return subprocess.run(words, env=self._env | variables, capture_output=True, text=True, timeout=60).stdout

    def submit(self, folder, *options, programs=None, **variables):
        """`programs` are shell scripts that stand in for those of their names."""
        for name, text in (programs or {}).items():
            (folder / name).write_text(f"#!/bin/bash\n{text}\n")
            (folder / name).chmod(0o700)
        path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), self._env["PATH"]])
        command = ["sbatch", "--parsable", "--output", folder / "log", *options, "recipes/slurm.sbatch", folder / "run"]
        return Job(self, int(self.run(*command, PATH=path, **variables)), folder / "log")


class Job:
    def __init__(self, cluster, number, log):
        self.number = number
        self._cluster = cluster
        self._log = log

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def outcome(self, seconds=120):
        """Its state, restarts and exit code, once it has left its nodes."""

        def ended():
            shown = self._cluster.run("scontrol", "show", "job", self.number).split()
            fields = dict(word.partition("=")[::2] for word in shown)
            found = fields["JobState"], int(fields["Restarts"]), fields["ExitCode"]
            return found[0] not in ("RUNNING", "COMPLETING") and found[:2] != ("PENDING", 0) and found

        return wait_until(ended, seconds, interval=0.2)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "RAY_TMPDIR": "/run"}
    namespaces = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]
    command = [*namespaces, Path(__file__).with_name("two_nodes.sh"), folder]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        cluster = Cluster(psutil.Process(process.pid).children()[0].pid, env)
        wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%D %t") == "2 idle\n", 60, interval=0.2)
        yield cluster


STAND_IN = """
[[ $* == ray*--block ]] && echo "ray on $(hostname)" && exec sleep 600
[[ $1 == ray ]] && exit 0
trap 'sleep 0.3; echo saved; exit 75' TERM USR1; echo training; while true; do sleep 0.1; done
"""


def running(cluster, folder):
    job = cluster.submit(folder, programs={"harness": STAND_IN})
    wait_until(lambda: "training" in job.log and "ray on node2" in job.log)
    return job


@pytest.mark.parametrize("options", [[], ["--batch", "--signal=TERM"]], ids=["at once", "after saving"])
def test_scancel_ends_the_job(cluster, tmp_path, options):
    job = running(cluster, tmp_path)
    cluster.run("scancel", *options, job.number)
    assert job.outcome()[:2] == ("FAILED" if options else "CANCELLED", 0) and "saved" in job.log


def test_the_time_limit_requeues_it(cluster, tmp_path):
    job = running(cluster, tmp_path)
    cluster.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=10")
    assert job.outcome()[:2] == ("PENDING", 1) and "saved" in job.log
    cluster.run("scancel", job.number)


@pytest.mark.parametrize("node", ["node1", "node2"])
def test_ray_failing_on_one_node_ends_it_with_that_error(cluster, tmp_path, node):
    failing = f'[[ $1 == ray && $(hostname) == {node} ]] && echo "no space left on {node}" >&2 && exit 1'
    job = cluster.submit(tmp_path, programs={"harness": failing + STAND_IN})
    assert job.outcome() == ("FAILED", 0, "1:0") and f"no space left on {node}" in job.log


@pytest.mark.long
def test_a_job_trains_across_two_nodes(cluster, tiny_model, tmp_path):
    """Real Ray, SGLang and FSDP, with weights by broadcast."""
    settings = {
        "model": tiny_model,
        "steps": 3,
        "rollout_function_path": "plain_rollouts.sampled",
        "trainer": {"lr": 1e-2},
        "sampling": {"max_tokens": 8},
        "engine": {"type": "sglang"},
        "cluster": {"gpus_per_server": 0, "gpus_per_rank": 0, "trainer_ranks": 2, "rollout_workers": 2},
    }
    # A job waits for nodes only if it needs their GPUs.
    both_joined = 'until [[ $(ray status | grep -c " node_") == 2 ]]; do sleep 1; done'
    programs = {"harness": f'[[ $1 == ray ]] || {both_joined}; exec {sys.executable} -m harness "$@"'}
    job = cluster.submit(tmp_path, programs=programs, RECIPE=str(write_recipe(tmp_path, settings)))
    wait_until(lambda: len(cluster.hosts_of("ray::RankActor")) == 2 or "error:" in job.log.lower(), 600, interval=0.5)
    assert job.outcome(600) == ("COMPLETED", 0, "0:0"), job.log
    assert "warning" not in job.log
    assert [line["train/logprob_gap"] < 1e-4 and not line["train/skipped"] for line in metrics(tmp_path / "run")] == [
        True
    ] * 3
