"""What the GPU suite's tests share."""

import multiprocessing
import os
import random
import tempfile
from unittest import mock

import torch
import torch.distributed as dist

from harness.hardware.devices import Hardware
from harness.models.loading import empty_model, replace_parameters, shard_of
from harness.trainer.packing import Packing
from harness.trainer.sharding import MAIN
from harness.trainer.trainer import Trainer
from tests.helpers.families import make_family
from tests.helpers.passes import share
from tests.helpers.support import config
from tests.helpers.trainer import row


def make_gpu_family(folder, family, **shape):
    """GPU kernels want wider heads."""
    return make_family(folder, family, **{"head_dim": 64, "max_position_embeddings": 65_536} | shape)


def group(shared, own, size=4, seed=0):
    rng = random.Random(seed)
    prompt = rng.choices(range(256), k=shared)
    mask = [0] * shared + [1] * own
    return [row(prompt + rng.choices(range(256), k=own), mask, advantage=i - 3.5) for i in range(size)]


class WeightlessTrainer(Trainer):
    """It needs only the model's config, and no number that a pass computes."""

    def _choose_packing(self):
        return Packing.TREES

    def _load(self, name, dtype, overrides):
        model = empty_model(name, self.args.vision)
        replace_parameters(
            model, lambda p: shard_of(torch.zeros(p.shape, dtype=dtype, device="cuda"), self.mesh.weights)
        )
        return model.cuda()


def make_trainer(model, device, dtype, args=None, **settings):
    """Nothing is clipped, so that every token has a gradient."""
    settings = {"clip_low": 1, "clip_high": 1e9, **settings}
    return Trainer(config(model=model, trainer=settings, **args or {}), Hardware(device, dtype))


def gradient(trainer, rows):
    """It is whole, and on the CPU. A parameter with none has zeros."""
    trainer.backward(share(trainer, rows), 0)
    parts = [MAIN.whole(p * 0 if p.grad is None else p.grad).flatten().cpu() for p in trainer.trainable.values()]
    trainer.optimizer.zero_grad()
    return torch.cat(parts).numpy()


def error(found, exact):
    return float(((found - exact) ** 2).sum() ** 0.5 / (exact**2).sum() ** 0.5)


def _as_rank(rank, ranks, store, function, args):
    cards = torch.cuda.device_count()
    torch.cuda.set_device(rank % cards)
    if ranks > cards:  # NCCL refuses two ranks on one card, unless it takes them to be on two hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    if ranks > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{store}", rank=rank, world_size=ranks)
    return function(*args)


def on_ranks(ranks, function, *args, kernels="plain"):
    """Returns each rank's `function(*args)`. Each is a new process with no way to the hub.

    Each has a card of its own if there are enough. Otherwise they share, and NCCL goes over loopback.
    """
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with mock.patch.dict(os.environ, variables, SIMULATED_KERNELS=kernels):
        pool = multiprocessing.get_context("spawn").Pool(ranks)
    with pool, tempfile.TemporaryDirectory() as folder:
        calls = [(rank, ranks, f"{folder}/store", function, args) for rank in range(ranks)]
        return pool.starmap_async(_as_rank, calls, chunksize=1).get(1800)
