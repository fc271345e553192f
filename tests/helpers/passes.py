"""Plans rows as a job's learner does, for tests that drive a trainer by hand."""

from harness.algorithms.updates import token_weights
from harness.trainer.degrees import Degrees
from harness.trainer.packing import Packing
from harness.trainer.planner import Planner


def share(trainer, rows):
    return trainer.planner.shares(rows, token_weights(trainer.args, rows))[trainer.mesh.rank]


def plan(rows, budget, ranks, packing=Packing.TREES):
    """Returns each rank's micro-batches, by tokens."""
    shares = Planner(budget, Degrees(ranks), packing).shares(rows)
    return [[each.rows for each in passes if not each.is_filler] for passes in shares]
