"""Looks up a user in the files of the box that this process is in, as Docker does."""

import errno
import os

_MAX_BYTES = 2**24


def _table(path: bytes) -> list[list[bytes]]:
    """The model may have put anything there, such as a pipe."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        text = os.read(fd, min(os.fstat(fd).st_size, _MAX_BYTES))
    except OSError:
        return []
    os.close(fd)
    rows = (line.split(b":") for line in text.splitlines())
    return [row for row in rows if len(row) >= 4 and row[2].isdigit()]


def _find(table: list[list[bytes]], name: bytes, kind: str) -> tuple[int, list[bytes] | None]:
    """A number needs no entry."""
    name = b"0" if name == b"root" else name
    row = next((row for row in table if name == row[2 if name.isdigit() else 0]), None)
    if not (row or name.isdigit()):
        raise OSError(errno.ENOENT, f"the box has no {kind} {name.decode(errors='replace')}")
    return int(row[2] if row else name), row


def look_up(account: bytes) -> tuple[int, int, list[int], bytes]:
    """Returns the user, group, other groups and home of `USER[:GROUP]`."""
    name, _, group_name = account.partition(b":")
    user, row = _find([row for row in _table(b"/etc/passwd") if len(row) > 5 and row[3].isdigit()], name, "user")
    groups = _table(b"/etc/group")
    home = row[5] if row else b"/" if user else b"/root"
    if group_name:
        group = _find(groups, group_name, "group")[0]
        return user, group, [group], home
    group = int(row[3]) if row else 0
    return user, group, [group, *(int(each[2]) for each in groups if row and row[0] in each[3].split(b","))], home
