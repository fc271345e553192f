"""The system calls that a box's commands may not make, compiled by libseccomp. They are much as in Docker."""

import ctypes
import errno
import functools
import json
import os
import platform
import socket
import termios

from harness.errors import UsageError
from loops.linux import kernel
from loops.linux.ids import host_ids

_DENIED = """
    acct add_key bpf clock_adjtime clock_settime delete_module finit_module init_module io_uring_enter io_uring_register
    io_uring_setup ioperm iopl kexec_file_load kexec_load keyctl lookup_dcookie move_pages nfsservctl open_by_handle_at
    perf_event_open quotactl quotactl_fd reboot request_key settimeofday swapoff swapon syslog uselib userfaultfd
    vhangup vm86 vm86old
"""
_MOUNTING = """
    fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree pivot_root setns umount umount2 unshare
"""
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16)  # The last is netlink.
_SOCK_PACKET = 10
_ALSO_RUNS = {"x86_64": b"x86", "aarch64": b"arm"}

_ALLOW = 0x7FFF0000
_RETURN_ERRNO = 0x00050000
_OPTIMIZE = 8
_AS_A_TREE = 2
_GREATER = 6
_MASKED_EQUAL = 7
_LOW_32_BITS = 2**32 - 1


class _Condition(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("test", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def run_line_profile() -> str:
    """Returns, in Docker's format, what takes back from a `RUN` line all that only buildah is allowed."""
    names = _MOUNTING.split() + ["setgroups"] * (not host_ids().has_several)
    architectures = [{"architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X86"]}]
    architectures += [{"architecture": "SCMP_ARCH_AARCH64", "subArchitectures": ["SCMP_ARCH_ARM"]}]
    refusal = {"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": errno.EPERM}  # By default it would be 0.
    return json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "archMap": architectures, "syscalls": [refusal]})


@functools.cache
def program(*, for_buildah: bool) -> bytes:
    """buildah must mount, and adds `run_line_profile` to this for what it runs."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise UsageError("the sandbox needs libseccomp (apt install libseccomp2), or sandbox.seccomp = false") from None
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))

    def refuse(name: str, error: int, *conditions: _Condition) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        array = (_Condition * len(conditions))(*conditions)
        # An old libseccomp lacks the newest names.
        if number != -1 and library.seccomp_rule_add_array(rules, _RETURN_ERRNO | error, number, len(array), array):
            raise UsageError(f"libseccomp refuses the rule for {name}")

    # As a tree it is quicker to install, which each command does. An old libseccomp declines.
    library.seccomp_attr_set(rules, _OPTIMIZE, _AS_A_TREE)
    if other := _ALSO_RUNS.get(platform.machine()):
        library.seccomp_arch_add(rules, library.seccomp_arch_resolve_name(other))
    for name in (_DENIED + ("" if for_buildah else _MOUNTING)).split():
        refuse(name, errno.EPERM)
    if for_buildah and not host_ids().has_several:
        refuse("setgroups", 0)  # It insists on giving root the group that root has.
    refuse("clone", errno.EPERM, _Condition(0, _MASKED_EQUAL, kernel.NEW_USERS, kernel.NEW_USERS))
    refuse("clone3", errno.ENOSYS)  # A filter cannot read its flags. The C library falls back to `clone`.
    refuse("ioctl", errno.EPERM, _Condition(1, _MASKED_EQUAL, _LOW_32_BITS, termios.TIOCSTI))
    for family in set(range(max(_SOCKET_FAMILIES))) - set(_SOCKET_FAMILIES):
        refuse("socket", errno.EAFNOSUPPORT, _Condition(0, _MASKED_EQUAL, _LOW_32_BITS, family))
    refuse("socket", errno.EAFNOSUPPORT, _Condition(0, _GREATER, max(_SOCKET_FAMILIES), 0))
    # These three let a program write a packet's address itself, and so reach the host's loopback by the way out.
    inet = _Condition(0, _MASKED_EQUAL, _LOW_32_BITS, socket.AF_INET)
    refuse("socket", errno.EPERM, inet, _Condition(1, _MASKED_EQUAL, 0xF, _SOCK_PACKET))
    refuse("socket", errno.EPERM, inet, _Condition(2, _MASKED_EQUAL, _LOW_32_BITS, socket.IPPROTO_RAW))
    level = _Condition(1, _MASKED_EQUAL, _LOW_32_BITS, socket.IPPROTO_IP)
    refuse("setsockopt", errno.EPERM, level, _Condition(2, _MASKED_EQUAL, _LOW_32_BITS, socket.IP_HDRINCL))

    with open(kernel.memory_file("seccomp"), "rb") as exported:
        failed = library.seccomp_export_bpf(rules, exported.fileno())
        library.seccomp_release(rules)
        if failed:
            raise UsageError(f"libseccomp cannot compile the filter: {os.strerror(-failed)}")
        exported.seek(0)
        return exported.read()
