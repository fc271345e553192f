"""What a job's processes write to stderr: their logs, and no secret, whoever writes it."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO, cast

from harness.redaction import scrub

_LOG_LEVELS = {"harness": logging.INFO, "loops": logging.INFO, "verifiers.v1.taskset": logging.WARNING}


class _Scrubbing:
    """A text stream that passes everything on but secrets."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(scrub(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _LogLines(logging.Handler):
    """Looks `sys.stderr` up each time, and scrubs by itself, because the live display replaces that stream."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + scrub(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    for name, level in _LOG_LEVELS.items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        if not any(isinstance(handler, _LogLines) for handler in logger.handlers):
            logger.addHandler(_LogLines())
    logging.getLogger("verifiers").setLevel(logging.CRITICAL)  # Its errors reach the samples, as causes.
    with redirect_stderr(cast(TextIO, _Scrubbing(sys.stderr))):
        yield


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """For what every rollout would say again."""
    logging.getLogger(__name__).warning("%s", message)
