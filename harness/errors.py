"""Errors that a user reads as a line or two, with no traceback."""

from collections.abc import Iterator


class UsageError(ValueError):
    """Bad input: a key, path, model, environment or URL. Exit code 2."""


class TaskRefused(UsageError):
    """One task cannot be played here, though the others may."""

    def __str__(self) -> str:
        return f"{self.args[0]}. To leave it out, use env.select or env.exclude_file"


class DamagedCheckpoint(UsageError):
    """A file that a resume needs is missing or cut short."""


class RunError(RuntimeError):
    """The run cannot go on. Exit code 1."""


class EngineError(RunError):
    """An engine could not serve a request, within its retries."""


class BadImage(ValueError):
    """One that is broken, beyond a limit, or for a model that cannot see it. It fails its rollout."""


class ModelMistake(Exception):
    """Your own agent or reward raises this when the model leaves it no way on. The rollout is scored, not dropped."""

    def __init__(self, reason: object = "") -> None:
        super().__init__(reason)


def first_error(error: BaseException) -> BaseException:
    """Returns the error that ended a TaskGroup."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """Yields `error`, and all that its traceback would show to have led to it."""
    seen = set()
    waiting = [error]
    while waiting:
        if id(cause := waiting.pop()) not in seen:
            seen.add(id(cause))
            yield cause
            earlier = cause.__cause__ if cause.__suppress_context__ else cause.__context__
            waiting += [earlier] if earlier else []
            waiting += cause.exceptions if isinstance(cause, BaseExceptionGroup) else []
