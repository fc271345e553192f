"""Real Ray, where it can reach nothing, with a record of what it tries."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import read_rollouts
from harness.testing import ScriptedServer, stub_model
from tests.helpers.offline import needs_namespace, run_offline
from tests.helpers.support import HARNESS, write_recipe

pytestmark = needs_namespace

LOOPBACK = {"127.0.0.1", "::1"}
HEAD = "127.0.0.2"
LISTENER = ("127.0.0.9", 8000)
SECRET = "sk-of-the-launching-shell-4711"


def evaluate(folder, address=None):
    """It runs in the namespace. Only the job has the secret, and not a cluster that was started before it."""
    if address:
        subprocess.run([*HARNESS, "ray", "start", "--head", "--node-ip-address", HEAD], check=True)
    with socket.create_server(LISTENER), ScriptedServer(stub_model(), []) as server:
        settings = {
            "model": stub_model(),
            "engine": {"urls": [server.url]},
            "eval": {"n_tasks": 1},
            "rollout_function_path": "plain_rollouts.knows_the_judges_key",
            "custom": {"key_length": len(SECRET), "calls": [] if address else [LISTENER]},
            "cluster": {"gpus_per_server": 0, "gpus_per_rank": 0} | ({"address": address} if address else {}),
        }
        command = [*HARNESS, "eval", write_recipe(folder, settings), "--output-dir", Path(folder, "run")]
        subprocess.run(command, env=os.environ | {"JUDGE_API_KEY": SECRET}, check=True)


def record(folder, tmp_path_factory, *address):
    home = tmp_path_factory.mktemp("home")
    logs = tmp_path_factory.mktemp("r")  # Short, for the sockets in it.
    variables = {"HOME": str(home), "RAY_TMPDIR": str(logs), "XDG_CACHE_HOME": str(folder)}
    variables |= {"RAY_AUTH_TOKEN": "of-this-cluster"} if address else {}
    found = run_offline(sys.executable, __file__, folder, *address, env=os.environ | variables)
    assert found.code == 0, found.output
    assert [sample.reward for sample in read_rollouts(folder / "run")] == [1] * 8
    written = [path for root in (logs, folder) for path in root.rglob("*") if path.is_file()]
    assert any(path.name == "runtime_env_agent.log" for path in written)
    assert [path for path in written if SECRET.encode() in path.read_bytes()] == [] and SECRET not in found.output
    assert list(home.iterdir()) == []
    return found


def test_a_jobs_own_cluster_stays_on_loopback(tmp_path, tmp_path_factory):
    """A rollout calls the test's listener, which shows that the record reaches into Ray's processes."""
    found = record(tmp_path, tmp_path_factory)
    assert found.reached - LOOPBACK == {LISTENER[0]}
    assert found.bound - LOOPBACK == {LISTENER[0]}


@pytest.mark.long
def test_a_running_cluster_reaches_only_its_nodes_and_its_workers_see_the_shells_variables(tmp_path, tmp_path_factory):
    assert record(tmp_path, tmp_path_factory, f"{HEAD}:6379").reached - LOOPBACK == {HEAD}


if __name__ == "__main__":
    evaluate(*sys.argv[1:])
