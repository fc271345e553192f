"""`recipes/slurm.sbatch` under real Slurm, on two hosts that are network namespaces. Their GPUs are only names."""

import sys

import pytest

from tests.helpers.slurm import needs_slurm, two_nodes
from tests.helpers.support import metrics, wait_until, write_recipe

pytestmark = needs_slurm


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("slurm")) as made:
        yield made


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


@pytest.mark.long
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
