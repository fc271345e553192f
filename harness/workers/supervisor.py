"""Plays assignments in a pool of worker processes, again and again if a neighbour kills the worker."""

import itertools
import logging
import pickle
from dataclasses import dataclass
from functools import cached_property

from harness import activity
from harness.rollout.workers import Assignment, Workers, stand_ins
from harness.state import RolloutState, Status
from harness.workers import parcels
from harness.workers.blame import KILLS_PER_TASK, KillCounts, Play, TaskKey
from harness.workers.death import Death, WorkerDied
from harness.workers.own_tasks import DifferentTasks, UnknownTask
from harness.workers.pool import Berth, Pool
from harness.workers.service import WorkerService

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Group:
    """What the episodes of one draw share. They share a worker too, which then renders and routes their prompt once."""

    first: Assignment
    berth: Berth | None = None

    @cached_property
    def task(self) -> TaskKey:
        return self.first.draw.env, self.first.draw.key

    @cached_property
    def named(self) -> bytes:
        return parcels.with_named_task(self.first)

    @cached_property
    def whole(self) -> bytes:
        return parcels.with_whole_task(self.first)


class Supervisor:
    """`Workers`. `here` plays tasks that no worker can be given."""

    def __init__(self, pool: Pool, here: Workers) -> None:
        self._pool = pool
        self._here = here
        self._numbers = itertools.count(1)
        self._latest: _Group | None = None
        self._kills = KillCounts()
        self._differing: set[str] = set()
        """The environments whose tasks are not the same in each process."""
        self._played_here: set[str | None] = set()

    async def run(self, assignment: Assignment) -> list[RolloutState]:
        group = self._group_of(assignment)
        play = Play(number=next(self._numbers), is_one_episode=assignment.episode is not None)
        berth: Berth | None = None
        try:
            while not (self._kills and self._kills.is_given_up(group.task)):
                berth = berth or self._berth_for(group)
                berth.plays[play] = None
                try:
                    return await self._play(berth, play, group, assignment)
                except WorkerDied:
                    await berth.settled.wait()
                fate = berth.fates.get(play)
                if isinstance(fate, Death):
                    return self._convict(group, assignment, fate)
                berth = fate
        except UnknownTask as error:
            self._note_played_here(assignment.draw.env, error)
        else:
            return _failed(assignment, "given_up", f"its task has killed {KILLS_PER_TASK} workers in a row")
        finally:
            if berth:
                for each in (berth, berth.fates.get(play)):  # It may be cancelled between the two.
                    if isinstance(each, Berth):
                        each.release(play)
        return await self._here.run(assignment)

    def _group_of(self, assignment: Assignment) -> _Group:
        """A group's episodes come one after another."""
        if not (assignment.episode and self._latest and self._latest.first.draw is assignment.draw):
            self._latest = _Group(assignment)
        return self._latest

    def _berth_for(self, group: _Group) -> Berth:
        if group.berth is None or group.berth not in self._pool.berths:
            group.berth = min(self._pool.berths, key=lambda berth: len(berth.plays))
        return group.berth

    async def _play(self, berth: Berth, play: Play, group: _Group, assignment: Assignment) -> list[RolloutState]:
        if not berth.ready.is_set():
            with activity.tracked("a worker to start"):
                await berth.ready.wait()
        if berth.error:
            if not berth.is_apart:
                raise berth.error
            return _failed(assignment, "worker", f"it may have killed a worker, and {berth.error}")
        call = berth.supervised.worker.call
        env = assignment.draw.env
        packed = None
        if env and self._pool.briefing.read_tasks and env not in self._differing:
            try:
                packed = await call(WorkerService.run, play.number, group.named, assignment.episode)
            except DifferentTasks:
                self._note_differing(env)
            except UnknownTask:
                pass
        if packed is None:
            packed = await call(WorkerService.run, play.number, group.whole, assignment.episode)
        if self._kills:
            self._kills.forgive(group.task)
        return pickle.loads(packed)

    def _convict(self, group: _Group, assignment: Assignment, death: Death) -> list[RolloutState]:
        self._kills.add_kill(group.task)
        if self._kills.is_given_up(group.task):
            log.warning("the task %s keeps killing workers, and is played no more", assignment.draw.key)
        return _failed(assignment, death.cause, f"its worker {death.how}\n{death.stack}".rstrip())

    def _note_differing(self, env: str) -> None:
        if env not in self._differing:
            self._differing.add(env)
            log.warning(
                "a worker read other tasks of %s than the job did, and is sent the job's. If its `load` keeps "
                "anything outside its tasks, such as their answers, make it repeatable or set rollout_workers = 0",
                env,
            )

    def _note_played_here(self, env: str | None, error: UnknownTask) -> None:
        if env not in self._played_here:
            self._played_here.add(env)
            log.warning(
                "tasks of %s cannot be sent to a worker (%s), so they play unguarded in this process", env, error
            )


def _failed(assignment: Assignment, cause: str, error: str) -> list[RolloutState]:
    samples = stand_ins(assignment.n, Status.FAILED, cause, error)
    if assignment.episode is not None:
        samples[0].episode = assignment.episode
    return samples
