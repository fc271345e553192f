"""Trains the same rows on one rank and on several, which divide them by context, by expert, or both."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from harness.hardware.devices import Hardware
from harness.state import ROUTED_EXPERTS
from harness.trainer.degrees import Degrees, why_not_divisible
from harness.trainer.rank import Rank
from harness.trainer.sharding import MAIN
from tests.helpers.families import FAMILIES
from tests.helpers.forking import Forked
from tests.helpers.passes import share
from tests.helpers.support import config

ALL_FAMILIES = [*FAMILIES, "qwen3_5_moe", "qwen3_vl_moe", "qwen2_5_vl", "idefics3", "smolvlm"]
LAYOUTS = {
    2: [Degrees(2, 2, 1), Degrees(2, 1, 2), Degrees(2, 2, 2)],
    4: [Degrees(4, 2, 1), Degrees(4, 4, 1), Degrees(4, 1, 2), Degrees(4, 1, 4), Degrees(4, 2, 4), Degrees(4, 4, 2)],
}
STEADY = {"lr": 1e-3, "eps": 1e-4, "max_grad_norm": 0.1, "clip_low": 1, "clip_high": 1e9}
"""Every token has a gradient, which is clipped. With the usual eps, Adam makes a full step of a rounding error."""


@dataclass(frozen=True)
class Case:
    model: str
    rows: list
    tokens: int
    """A pass holds so many, on all its ranks together."""
    trainer: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)

    def args(self, degrees):
        divided = {"context_parallel": degrees.context, "expert_parallel": degrees.expert}
        divided["micro_batch_tokens"] = self.tokens // degrees.context
        return config(model=self.model, trainer=STEADY | divided | self.trainer, **self.settings)

    def allows(self, degrees):
        return not why_not_divisible(self.args(degrees), degrees)

    def rank(self, degrees, device="cpu"):
        return Rank(self.args(degrees), Hardware(device, "float32"))


def routed_to(rows, experts):
    """Every token goes to the same two experts."""
    routes = (np.broadcast_to(np.uint8(experts) + 1, (len(each.branch.tokens), 2, 2)) for each in rows)
    return [replace(one, streams=one.streams | {ROUTED_EXPERTS: own}) for one, own in zip(rows, routes, strict=True)]


def whole(tensors):
    return {name: MAIN.whole(tensor).cpu().numpy().copy() for name, tensor in tensors.items()}


def step(trainer, rows):
    """Returns its figures and its gradient."""
    figures = trainer.backward(share(trainer, rows), 0)
    gradient = whole({name: each.grad for name, each in trainer.trainable.items() if each.grad is not None})
    figures["norm"] = trainer.clip_gradient()
    trainer.update()
    return figures, gradient


def two_steps(case, degrees=Degrees(), device="cpu"):  # noqa: B008
    trainer = case.rank(degrees, device).trainer
    start = whole(trainer.trainable)
    return {"start": start, "steps": [step(trainer, case.rows) for _ in range(2)], "end": whole(trainer.trainable)}


def each_two_steps(pairs, device="cpu"):
    return [two_steps(case, degrees, device) for case, degrees in pairs]


def _norm(arrays):
    return sum(float((array.astype("float64") ** 2).sum()) for array in arrays) ** 0.5


def check_same(found, expected, tolerance=1e-5):
    """Returns the worst error: of a figure, of a gradient over its norm, or of a weight."""
    errors = {}
    for number, (ours, theirs) in enumerate(zip(found["steps"], expected["steps"], strict=True)):
        assert ours[0].keys() == theirs[0].keys() and ours[1].keys() == theirs[1].keys()
        for name, value in theirs[0].items():
            errors[number, name] = abs(ours[0][name] - value) / max(1, abs(value))
        errors[number] = _norm(ours[1][name] - each for name, each in theirs[1].items()) / _norm(theirs[1].values())
    errors |= {name: abs(found["end"][name] - each).max() for name, each in expected["end"].items()}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}
    assert max(abs(expected["start"][name] - each).max() for name, each in expected["end"].items()) > 1e-3
    return float(max(errors.values()))


def _as_rank(number, ranks, folder, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=number, world_size=ranks)
    torch.save(function(*args), Path(folder, str(number)))
    dist.barrier()
    dist.destroy_process_group()


def on_cpu_ranks(ranks, function, *args):
    """Returns the last rank's `function(*args)`."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        started = [stack.enter_context(Forked(_as_rank, n, ranks, folder, function, args)) for n in range(ranks)]
        assert [each.wait(1200) for each in started] == [0] * ranks, "".join(each.stderr for each in started)
        return torch.load(Path(folder, str(ranks - 1)), weights_only=False)
