"""The retry policy, apart from Ray. `e2e/cpu/test_cluster.py` has it on real workers."""

import asyncio

from harness.rollout.tasks import Draw
from harness.rollout.workers import Assignment
from harness.workers.supervisor import Supervisor, WorkerDied
from tests.support import sample


class Mortal:
    """Task 0 kills it, with all that it is running."""

    def __init__(self):
        self.dead = False

    async def start(self):
        pass

    async def run(self, assignment):
        self.dead |= assignment.draw.task == 0
        await asyncio.sleep(0.01)
        if self.dead:
            raise WorkerDied
        return [sample(1, metadata={"worker": self})]


def assigned(task):
    return Assignment(draw=Draw(None, task, task), mode="train", step=1, n=2)


async def test_a_task_that_keeps_killing_workers_is_given_up_and_each_death_is_replaced_once():
    spawned = []
    supervisor = Supervisor(lambda: spawned.append(Mortal()) or spawned[-1], 1)
    groups = await asyncio.gather(supervisor.run(assigned(0)), supervisor.run(assigned(0)))
    assert [each.cause for group in groups for each in group] == ["worker"] * 4 and len(spawned) == 4
    assert (await supervisor.run(assigned(1)))[0].reward == 1


async def test_tasks_go_to_the_least_busy_worker():
    supervisor = Supervisor(Mortal, 3)
    groups = await asyncio.gather(*(supervisor.run(assigned(task)) for task in (1, 2, 3)))
    assert len({group[0].metadata["worker"] for group in groups}) == 3
