"""Notes what a grader meets in the boxes that hold the model's work, on any runtime.

`failures` reads these notes, to tell grading that broke on the model's work from a grader's own fault.
"""

import asyncio
import functools
import re
import traceback
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from typing import TypeVar

import verifiers.v1 as vf
from verifiers.v1.utils import artifacts

from harness.errors import causes_of

T = TypeVar("T")

_MISSING_PROGRAM = re.compile(
    r": command not found$|(: (line )?\d+|\bsh): [^\s:]+: not found$"  # As bash says it, and as the smaller shells do.
    r"|^\S*env: \S+: No such file or directory$|^\S*python[\d.]*: No module named \S+$",
    re.M,
)


@dataclass
class BoxUse:
    """These are the notes on one reward, or on all of an episode's other grading, such as `finalize`."""

    is_reward: bool = False
    """A reward may take the work to a fresh box. Other code is watched only in those where an agent has acted."""
    has_failed: bool = False
    """Whether its latest use of a living box raised, exited with an error or never ended."""
    error: BaseException | None = None
    """What that use raised."""
    earlier_errors: list[BaseException] = field(default_factory=list)
    """What any use of a living box has raised. Clean-up may come between such a use and the error's report."""
    took_s: float = 0.0
    """How long that use lasted, if it never ended."""
    reader: asyncio.Task[object] | None = None
    """The task that has just heard from a box, and has waited for nothing since."""
    lacks: str | None = None
    """What its output suggests that it needed and did not have."""
    lack_was_fatal: bool = False

    @property
    def never_ended(self) -> bool:
        return isinstance(self.error, asyncio.CancelledError)

    def explains(self, error: BaseException) -> bool:
        """Says whether `error` follows from a failed use, from parsing what the box just gave, or from an artifact."""
        causes = list(causes_of(error))
        if any(isinstance(cause, vf.SandboxError) and cause not in self.earlier_errors for cause in causes):
            return False
        is_parsing = self.reader is asyncio.current_task()
        if self.has_failed or (is_parsing and any(isinstance(cause, ValueError | LookupError) for cause in causes)):
            return True
        frames = (frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__))
        return any(frame.f_globals is vars(artifacts) for frame in frames)

    def lacked_for(self, reward: object) -> str | None:
        """Returns what it lacked, unless `reward` shows that it did without."""
        given = reward.values() if isinstance(reward, Mapping) else [reward]
        scores = [float(each) for each in given if isinstance(each, Real)]
        did_without = self.lacks and scores and min(scores) > 0 and (min(scores) >= 1 or not self.lack_was_fatal)
        return None if did_without else self.lacks

    def forget(self) -> None:
        """Whatever goes wrong next has another reason."""
        self.has_failed, self.error, self.reader = False, None, None


_current: ContextVar[BoxUse | None] = ContextVar("box_use", default=None)


@contextmanager
def noting(use: BoxUse | None) -> Iterator[None]:
    token = _current.set(use)
    try:
        yield
    finally:
        _current.reset(token)


def forget_box_use() -> None:
    if use := _current.get():
        use.forget()


def note_lack(need: str, sign: re.Pattern[str] | str, result: vf.ProgramResult) -> None:
    """Notes that a grader lacks `need`, if its output matches `sign`, or for the reason that `sign` gives as text."""
    if (use := _current.get()) is None or use.lacks:
        return
    if isinstance(sign, re.Pattern):
        output = f"{result.stdout[-100_000:]}\n{result.stderr[-100_000:]}"
        if not (found := sign.search(output)):
            return
        sign = output[: found.end()].rpartition("\n")[2][-200:]
    use.lacks = f"{need}: {sign}"
    use.lack_was_fatal = result.exit_code != 0


class WatchedRuntime(vf.Runtime):
    """This is mixed into every runtime of our episodes."""

    agents_at_work = 0
    was_acted_in = False

    async def run(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        async def run_and_look() -> vf.ProgramResult:
            try:
                result = await super(WatchedRuntime, self).run(argv, env)
            except FileNotFoundError as error:  # On the host, no shell says so.
                if error.filename == argv[0]:
                    note_lack("a program", argv[0], vf.ProgramResult(127, "", ""))
                raise
            note_lack("a program", _MISSING_PROGRAM, result)
            return result

        return await self._watch(run_and_look())

    async def read(self, path: str, max_bytes: int | None = None) -> bytes:
        return await self._watch(super().read(path, max_bytes))

    async def write(self, path: str, data: bytes) -> None:
        await self._watch(super().write(path, data))

    async def _watch(self, work: Awaitable[T]) -> T:
        use = _current.get()
        if use is None or not (use.is_reward or (self.was_acted_in and not self.agents_at_work)):
            with noting(None):
                return await work
        began = asyncio.get_running_loop().time()
        try:
            result = await work
        except asyncio.CancelledError as error:
            use.has_failed, use.error, use.took_s = True, error, asyncio.get_running_loop().time() - began
            raise
        except Exception as error:
            with noting(None):
                is_alive = await self.alive()
            use.has_failed, use.error = is_alive, error if is_alive else None
            use.earlier_errors += [error] * is_alive
            raise
        use.has_failed, use.error = isinstance(result, vf.ProgramResult) and result.exit_code != 0, None
        use.reader = asyncio.current_task()
        asyncio.get_running_loop().call_soon(setattr, use, "reader", None)
        return result


@functools.cache
def watched(runtime: type[vf.Runtime]) -> type[vf.Runtime]:
    return type(runtime.__name__, (WatchedRuntime, runtime), {})


@contextmanager
def acting_in(runtime: vf.Runtime) -> Iterator[None]:
    """An agent's own use of a box is no grading."""
    if not isinstance(runtime, WatchedRuntime):  # The environment has made it outside the episode.
        yield
        return
    runtime.was_acted_in = True
    runtime.agents_at_work += 1
    try:
        yield
    finally:
        runtime.agents_at_work -= 1
        forget_box_use()
