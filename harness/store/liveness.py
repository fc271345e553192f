"""Tells a reader whether a job is at work in a run folder."""

import fcntl
from pathlib import Path


def is_running(run: Path) -> bool | None:
    """Returns None where the file system cannot tell. It writes nothing, and shares the job's lock for an instant."""
    try:
        with (run / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False
