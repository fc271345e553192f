"""The cards themselves. Simulated ones must do what real ones do, and fail where real ones fail."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from e2e.simulated import is_simulated
from harness.trainer.scorer import Scorer
from tests.helpers.gpu import gradient, group, make_trainer, on_ranks

pytestmark = [pytest.mark.gpus(1), pytest.mark.quick]


def test_a_tensor_that_the_trainer_leaves_on_the_cpu_is_caught(tiny_model, monkeypatch):
    trainer = make_trainer(tiny_model, "cuda", "bfloat16")
    monkeypatch.setattr(Scorer, "tensor", lambda _, values: torch.from_numpy(values))
    with pytest.raises(RuntimeError, match="same device"):
        gradient(trainer, group(10, 10, size=1))


@pytest.mark.gpus(2)
def test_two_cards_are_apart():
    first, second = (torch.arange(3, device=f"cuda:{index}") for index in range(2))
    assert (second + first.to("cuda:1")).device == second.device and (2 * second).tolist() == [0, 2, 4]
    with pytest.raises(RuntimeError, match="same device"):
        first + second


def test_memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_a_seeded_generator_repeats_itself_and_moves_on():
    def draws():
        generator = torch.Generator("cuda").manual_seed(1)
        return [torch.rand(4, device="cuda", generator=generator).tolist() for _ in range(2)]

    assert draws() == draws() and draws()[0] != draws()[1]


@pytest.mark.simulation("a real card runs it")
def test_a_kernel_that_nothing_replaced_is_an_error():
    with pytest.raises(RuntimeError, match="not supported"):
        torch.cuda._sleep(1)


def collectives(then_skip):
    rank = dist.get_rank()
    mine = torch.arange(4, device="cuda") + 10 * rank
    found = {name: torch.zeros_like(mine) for name in ("all-to-all", "passed on")}
    dist.all_to_all_single(found["all-to-all"], mine)
    found["uneven"] = mine.new_zeros([2, 6][rank])
    dist.all_to_all_single(found["uneven"], mine, [[1, 1], [3, 3]][rank], [1, 3])
    passing = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, found["passed on"], 1 - rank)]
    for work in dist.batch_isend_irecv(passing):
        work.wait()
    found["largest"] = mine.clone()
    dist.all_reduce(found["largest"], dist.ReduceOp.MAX)
    large = torch.full((2**22,), rank + 1.5, dtype=torch.bfloat16, device="cuda")  # More than a socket holds.
    dist.all_reduce(large, dist.ReduceOp.AVG)
    found["mean"] = large[[0, -1]]
    found = {name: tensor.tolist() for name, tensor in found.items()}
    try:
        if then_skip:
            if rank == 0:
                dist.all_reduce(mine)
            dist.broadcast(mine, 0)
    except dist.DistBackendError as error:
        found["error"] = str(error)
    return found


@pytest.fixture(scope="module")
def two_ranks():
    return on_ranks(2, collectives, is_simulated())


def test_collectives_move_the_right_numbers(two_ranks):
    assert [found["all-to-all"] for found in two_ranks] == [[0, 1, 10, 11], [2, 3, 12, 13]]
    assert [found["uneven"] for found in two_ranks] == [[0, 10], [1, 2, 3, 11, 12, 13]]
    assert [found["passed on"] for found in two_ranks] == [[10, 11, 12, 13], [0, 1, 2, 3]]
    assert all(found["largest"] == [10, 11, 12, 13] and found["mean"] == [2, 2] for found in two_ranks)


@pytest.mark.simulation("real ranks hang")
def test_a_collective_that_one_rank_skips_is_caught(two_ranks):
    first, second = (found["error"] for found in two_ranks)
    assert "this rank is in all-reduce" in first and "rank 1 in broadcast" in first
    assert "this rank is in broadcast" in second


PLACEMENT = """
from harness.cluster import prepare_environment
prepare_environment(is_private=True)
import ray
from harness.cluster.start import staying_local

@ray.remote(num_cpus=0)
class Holder:
    def cards(self):
        import torch
        return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]

with staying_local():
    ray.init("local", include_dashboard=False, object_store_memory=2**27)
holders = [Holder.options(num_gpus=count).remote() for count in (2, 1)]
two, one = ray.get([holder.cards.remote() for holder in holders])
print(len(two), len(one), len({*two, *one}))
"""


@pytest.mark.gpus(3)
def test_ray_gives_each_actor_cards_of_its_own():
    done = subprocess.run([sys.executable, "-c", PLACEMENT], capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines()[-1:] == ["2 1 3"], done.stderr
