"""One rank of each recipe takes two steps at full size. Its peers are torch's fake process group.

On simulated cards nothing is computed, but torch's allocator, FSDP and Inductor's buffers are real.
"""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from harness.hardware.devices import Hardware, takes_turns
from harness.models.files import model_config
from harness.state import ROUTED_EXPERTS
from harness.trainer.memory_plan import plan_memory
from harness.trainer.memory_room import HEADROOM
from harness.trainer.memory_trace import as_the_busiest_rank
from tests.helpers.gpu import WeightlessTrainer, group, on_ranks
from tests.helpers.passes import share
from tests.helpers.shapes import H100, H200, RECIPES, recipe_with_shapes

pytestmark = [pytest.mark.gpus(1), pytest.mark.spread]

CUDA = Hardware("cuda", "bfloat16")


def batches(args, tokens, ranks):
    """Each gives every rank one pass, and their sizes differ, so that freed blocks do not simply fit again."""
    context = min(tokens, args.engine.context_length)
    model = model_config(args.model)
    for shared, own, size in (
        (1, context * 3 // 4, 1),
        (tokens // 20, tokens // 9, 8),
        (1, context, tokens // context),
    ):
        rows = [row for seed in range(ranks) for row in group(shared, own, size, seed)]
        for row in rows if args.trainer.routing_replay else ():
            shape = (len(row.branch.tokens), model["num_hidden_layers"], model["num_experts_per_tok"])
            row.streams[ROUTED_EXPERTS] = np.zeros(shape, np.uint8)
        yield rows


def memory_of_two_steps(args):
    """The most bytes allocated, the most reserved, and those that stay reserved between two steps."""
    ranks = args.cluster.trainer_ranks if args.cluster else 1
    if ranks > 1:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    with mock.patch("torch.zeros_like", torch.empty_like):  # Offloaded moments would fill a small machine.
        trainer = WeightlessTrainer(args, CUDA)
    first, *later = batches(args, trainer.budget, trainer.mesh.degrees.data)
    with ExitStack() as stack:
        stack.enter_context(mock.patch("harness.trainer.tally.Tally.over_ranks", lambda tally, _: tally))
        if trainer.mesh.experts:
            stack.enter_context(as_the_busiest_rank())
        for step in ([first], later):
            for rows in step:
                trainer.backward(share(trainer, rows), 0)
            trainer.clip_gradient()
            trainer.update()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved()


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_step_stays_within_its_plan(recipe, tmp_path, record_property):
    args = recipe_with_shapes(recipe, tmp_path)
    plan = plan_memory(args, CUDA, H200 if args.cluster else H100)
    if plan.reserved > (1 - HEADROOM) * torch.cuda.mem_get_info()[1]:
        pytest.skip(f"{recipe.name} needs a card with room for {plan.reserved / 1e9:.0f} GB")
    [(allocated, reserved, kept)] = on_ranks(1, memory_of_two_steps, args, kernels="shapes")
    record_property("GB", [round(size / 1e9, 1) for size in (plan.peak, allocated, plan.reserved, reserved, kept)])
    assert allocated == pytest.approx(plan.peak, rel=0.01)
    assert reserved <= plan.reserved <= plan.room
    if takes_turns(args):  # The server must be able to take its memory back.
        assert kept + 2 * HEADROOM * plan.gpu.total <= (1 - plan.server_share) * plan.gpu.free
