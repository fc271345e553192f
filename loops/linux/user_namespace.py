"""Takes a process of one thread into a user namespace of its own."""

import os
import signal

from loops.linux import kernel


def make(uid_map: str, gid_map: str) -> int:
    """Returns the descriptor of a new one. Only a process outside it may map several ids, so a child holds it."""
    child, _stack = kernel.sleep_in_new_user_namespace()
    try:
        if "\n" not in gid_map:
            write_file(f"/proc/{child}/setgroups", b"deny")
        write_file(f"/proc/{child}/uid_map", uid_map.encode())
        write_file(f"/proc/{child}/gid_map", gid_map.encode())
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def become(user: int, group: int, groups: list[int] | None) -> None:
    """With one id, the kernel lets nobody set `groups`: give None."""
    if groups is not None:
        os.setgroups(groups)
    os.setresgid(group, group, group)
    os.setresuid(user, user, user)


def write_file(path: str, content: bytes, flags: int = 0) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | flags, 0o644)
        os.write(fd, content)
        os.close(fd)
    except OSError as error:
        raise OSError(error.errno, f"{path}: {error.strerror}") from None
