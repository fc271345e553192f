"""How the command says why it ended."""

import sys
import traceback

from harness.errors import RunError, UsageError, first_error
from harness.signals import EXIT_STOPPED, Stopped


def report(raised: Exception) -> int:
    """Say why the command ended, and return its exit code. Only an error that nobody foresaw gets a traceback."""
    error = first_error(raised)
    if isinstance(error, Stopped):
        print(error, file=sys.stderr)
        return EXIT_STOPPED
    if isinstance(error, UsageError | RunError | OSError):
        print(f"error: {error}", file=sys.stderr)
    else:
        sys.stderr.write("".join(traceback.format_exception(raised)))  # In one piece, so that no secret is split.
    return 2 if isinstance(error, UsageError) else 1
