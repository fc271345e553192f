"""The system calls that Python's `os` lacks, or lacks in conda's builds."""

import _socket
import ctypes
import errno
import fcntl
import os
import signal
import struct
import sys

NEW_MOUNTS = 0x20000
NEW_USERS = 0x10000000
O_PATH = 0o10000000
NS_GET_USERNS = 0xB701
F_OFD_GETLK = 36
F_OFD_SETLK = 37
F_ADD_SEALS = 1033
ALL_SEALS = 15

_CLONE_VM = 0x100
_STACK_BYTES = 2**14
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION = 0x20080522
_NOSUID = 2
_NODEV = 4
_REMOUNT = 32
_BIND = 0x1000
_RECURSIVE = 0x4000
_PRIVATE = 0x40000
# These calls have the same numbers on every architecture.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_MOUNT_SETATTR = 442
_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_MOUNT_ATTR_IDMAP = 0x100000
_SIOCADDRT = 0x890B
_RTF_UP = 1
_RTF_REJECT = 0x200
_CLOSE_ON_EXEC_AND_SEALABLE = 1 | 2

_libc = ctypes.CDLL(None, use_errno=True)
if sys.platform == "linux":  # Looked up once, and not in every fork.
    _unshare = _libc.unshare
    _clone = _libc.clone
    _sleep = _libc.sleep
    _setns = _libc.setns
    _mount = _libc.mount
    _capset = _libc.capset
    _prlimit = _libc.prlimit
    _syscall = _libc.syscall
    _prctl = _libc.prctl
    _prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]


def _check(name: str, result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def unshare(kinds: int) -> None:
    _check("unshare", _unshare(kinds))


def sleep_in_new_user_namespace() -> tuple[int, object]:
    """Returns a child, and its stack, which must outlive it. It shares this process's memory, as a fork costs more."""
    stack = ctypes.create_string_buffer(_STACK_BYTES)
    top = ctypes.c_void_p((ctypes.addressof(stack) + _STACK_BYTES) & ~15)
    child = _clone(_sleep, top, _CLONE_VM | NEW_USERS | signal.SIGCHLD.value, 60)
    _check("making a user namespace", child < 0)
    return child, stack


def join(namespace: int) -> None:
    _check("setns", _setns(namespace, 0))


def memory_file(name: str) -> int:
    fd = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC_AND_SEALABLE)
    _check("memfd_create", fd < 0)
    return fd


def _mount_at(folder: str, source: str, flags: int, options: str = "") -> None:
    """A file system that is no path has its kind as `source`."""
    mounted = _mount(source.encode(), os.fsencode(folder), source.encode(), ctypes.c_ulong(flags), options.encode())
    _check(f"mounting {source}", mounted)


def mount_memory(folder: str, size: int, *, again: bool = False) -> None:
    options = f"size={size},nr_inodes={max(size // 2048, 4096)}"
    _mount_at(folder, "tmpfs", _NOSUID | _NODEV | (_REMOUNT if again else 0), options)


def mount_overlay(layers: list[int], upper: str, work: str, folder: str) -> None:
    """`layers` are open folders, from the top. Their numbers are short enough for the kernel's page of options."""
    os.chdir("/proc/self/fd")
    lower = ":".join(map(str, layers))
    try:
        _mount_at(folder, "overlay", _NODEV, f"lowerdir={lower},upperdir={upper},workdir={work},userxattr")
    finally:
        os.chdir("/")


def bind(source: int, target: str) -> None:
    _mount_at(target, f"/proc/self/fd/{source}", _BIND | _RECURSIVE)


def allow_setuid(mount: str) -> None:
    _mount_at(mount, "none", _REMOUNT | _BIND | _NODEV)


def clone_for_users(path: str, users: int) -> int | None:
    """Returns a tree to `attach`, whose files have in that user namespace the ids that they have on the host.

    It returns None for an ordinary user, and for a file system that cannot do so.
    """
    tree = _syscall(_OPEN_TREE, _AT_FDCWD, os.fsencode(path), _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC)
    if tree < 0:
        return None
    attributes = struct.pack("4Q", _MOUNT_ATTR_IDMAP, 0, _PRIVATE, users)
    size = ctypes.c_size_t(len(attributes))
    if _syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, size):
        os.close(tree)
        return None
    return tree


def attach(tree: int, target: str) -> None:
    _check("move_mount", _syscall(_MOVE_MOUNT, tree, b"", _AT_FDCWD, target.encode(), _MOVE_MOUNT_F_EMPTY_PATH))


def reject_route(network: bytes, mask: bytes) -> None:
    """Adds an unreachable IPv4 route to this process's network."""
    addresses = b"".join(struct.pack("HH4s8x", _socket.AF_INET, 0, each) for each in (network, bytes(4), mask))
    route = bytes(8) + addresses + struct.pack("H", _RTF_UP | _RTF_REJECT)
    anyone = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        fcntl.ioctl(anyone.fileno(), _SIOCADDRT, route.ljust(128, b"\0"))
    finally:
        anyone.close()


def set_limit(pid: int, kind: int, value: int) -> None:
    _check("prlimit", _prlimit(pid, kind, struct.pack("2Q", value, value), None))


def signal_when_parent_ends(number: int) -> None:
    _check("prctl", _prctl(_PR_SET_PDEATHSIG, number, None, 0, 0))


def forbid_tracing() -> None:
    _check("prctl", _prctl(_PR_SET_DUMPABLE, 0, None, 0, 0))


def forbid_new_privileges() -> None:
    _check("prctl", _prctl(_PR_SET_NO_NEW_PRIVS, 1, None, 0, 0))


def bound_capabilities(capabilities: int) -> None:
    """No program that this process or a descendant runs gains any other, even if it is setuid."""
    for number in range(64):
        if not capabilities >> number & 1 and _prctl(_PR_CAPBSET_DROP, number, None, 0, 0):
            return _check("prctl", ctypes.get_errno() != errno.EINVAL)  # That is past the last.


def keep_only(capabilities: int) -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    high, low = divmod(capabilities, 2**32)
    _check("capset", _capset(header, struct.pack("6I", low, low, 0, high, high, 0)))


def filter_system_calls(program: bytes) -> None:
    code = ctypes.create_string_buffer(program)
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    _check("seccomp", _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, description, 0, 0))
