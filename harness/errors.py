"""Errors that a user reads as a line or two, with no traceback."""

from harness.redaction import scrub


class UsageError(ValueError):
    """Bad input: a key, path, model, environment or URL. Exit code 2."""


class RunError(RuntimeError):
    """The run cannot go on. Exit code 1."""


class EngineError(RunError):
    """An engine could not serve a request, within its retries."""


def describe(error: BaseException) -> str:
    """`error` on one line, without secrets."""
    text = " ".join(scrub(str(error)).split())
    if isinstance(error, UsageError | RunError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def first_error(error: BaseException) -> BaseException:
    """Of a TaskGroup's errors, the one that ended it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
