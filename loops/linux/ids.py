"""Finds the host's ids that stand for the users of boxes and images. None of them is the host's root."""

import functools
import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HOW_TO_GET_IDS = (
    "this host gives you one user id: install newuidmap (apt install uidmap), and have root run "
    "`usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER` with a range that is free"
)
_FOR_ROOT = range(0x7000_0000, 0x7800_0000)
"""These lie above all that shadow and systemd hand out."""


class Ids(NamedTuple):
    """A box's root is `root` on the host, and its other users and groups follow from 1 in these ranges."""

    root: tuple[int, int]
    users: range = range(0)
    groups: range = range(0)

    @property
    def has_several(self) -> bool:
        return bool(self.users and self.groups)

    @property
    def maps(self) -> tuple[str, str]:
        """These are the `uid_map` and `gid_map` of a box, as written from `owner_namespace`."""
        if self.has_several and os.geteuid():
            return f"0 0 1\n1 1 {len(self.users)}", f"0 0 1\n1 1 {len(self.groups)}"
        return _map(self.root[0], self.users), _map(self.root[1], self.groups)


def _map(root: int, others: range) -> str:
    return f"0 {root} 1" + f"\n1 {others.start} {len(others)}" * bool(others)


def own_id() -> Ids:
    return Ids((os.geteuid(), os.getegid()))


@functools.cache
def host_ids() -> Ids:
    if os.geteuid() == 0:
        users, groups = _spare("uid_map"), _spare("gid_map")
        ids = Ids((users.start, groups.start), users[1:], groups[1:])
        return ids if ids.has_several else own_id()
    ids = Ids(own_id().root, _subordinate("/etc/subuid"), _subordinate("/etc/subgid"))
    if ids.has_several and shutil.which("newuidmap"):
        with suppress(subprocess.CalledProcessError):  # A container may lack the ids that its files name.
            _open_owner_namespace(ids, os.getpid())
            return ids
    return own_id()


def _spare(file: str) -> range:
    """In a container, root has only what is mapped for it."""
    extents = [list(map(int, line.split())) for line in Path("/proc/self", file).read_text().splitlines()]
    widest = max((range(max(start, 1), start + count) for start, _, count in extents), key=len)
    return _FOR_ROOT if _FOR_ROOT[0] in widest and _FOR_ROOT[-1] in widest else widest


def _subordinate(file: str) -> range:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    lines = Path(file).read_text().split() if os.path.exists(file) else []
    own = [fields for line in lines if len(fields := line.split(":")) == 3 and fields[0] in names]
    return max((range(int(start), int(start) + int(count)) for _, start, count in own), key=len, default=range(0))


@functools.cache
def _open_owner_namespace(ids: Ids, _process: int) -> int:
    words = ["unshare", "--user", "sh", "-c", "echo; read _"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.readline()
        for program, root, others in (("newuidmap", ids.root[0], ids.users), ("newgidmap", ids.root[1], ids.groups)):
            subprocess.run([program, str(holder.pid), *_map(root, others).split()], check=True, capture_output=True)
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)


def owner_namespace() -> str | None:
    """Returns the path of a user namespace in which an ordinary user is root over all their ids, if one is needed."""
    if os.geteuid() == 0 or not host_ids().has_several:
        return None
    return f"/proc/{os.getpid()}/fd/{_open_owner_namespace(host_ids(), os.getpid())}"


def as_owner() -> list[str]:
    """Returns the words to put before a command that must reach the files of every user of a box."""
    namespace = owner_namespace()
    return ["nsenter", f"--user={namespace}", "--preserve-credentials"] if namespace else []
