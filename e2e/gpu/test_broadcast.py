"""The trainer's end of a broadcast over NCCL's own transport. A plain process group stands in for a server."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness.errors import RunError
from harness.trainer import broadcast
from tests.helpers.gpu import on_ranks

pytestmark = [pytest.mark.gpus(1), pytest.mark.silicon("a simulated card has no transport, and so no deadline")]

SIZE = 2**26


def contents():
    return (torch.arange(SIZE, device="cuda") % 251).to(torch.uint8)


def trainers_end():
    sender = broadcast.Broadcaster(torch.device("cuda"))
    dist.broadcast_object_list([sender.host("http://127.0.0.1:1", "cuda")], device=torch.device("cpu"))
    sender.join("weights", 2)
    error = None
    try:
        sender.send(contents())
    except RunError as raised:
        error = str(raised)
    sender.leave()
    return error, torch.ones(2, device="cuda").sum().item()


def servers_end(takes_part):
    dist.broadcast_object_list(address := [None], device=torch.device("cpu"))
    store = dist.TCPStore(*address[0][:2])
    for prefix in ("weights", "weights/", "cuda/"):
        store = dist.PrefixStore(prefix, store)
    group = dist.ProcessGroupNCCL(store, 1, 2)
    received = torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
    if takes_part:
        group.broadcast(received, 0).wait()
    return torch.equal(received, contents())


def both_ends(takes_part):
    with mock.patch.object(broadcast, "TIMEOUT", timedelta(seconds=60 if takes_part else 10)):
        return servers_end(takes_part) if dist.get_rank() else trainers_end()


def test_the_bytes_arrive():
    assert on_ranks(2, both_ends, True) == [(None, 2), True]


def test_a_server_that_takes_no_part_is_given_up_and_the_card_still_works():
    assert on_ranks(2, both_ends, False) == [("a server took no part in the broadcast for 10 s", 2), False]
